#!/usr/bin/env python3
"""Times ninetooth's Python package: the host's share of a call, and its kernels beside Rust's.

    python3 from_python.py [workloads.json --ninetooth COMMAND]

The host's time is the least of 7 batches of calls on 8 elements. Without a GPU that includes the
kernel. The kernels' times are by the method of peers.py, with the same cache on both sides,
and with graphs of a millisecond or more.
"""

import argparse
import functools
import json
import math
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import ninetooth.torch
import torch
from ninetooth import ops
from turns import ask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# A replay's time includes its start, which takes microseconds longer from Python.
GRAPH_MICROSECONDS = 1000


def host_microseconds(call: Callable[[], object]) -> float:
    def batch() -> float:
        # A batch fits in the driver's queue, so that no launch waits for the GPU.
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(500):
            call()
        return (time.perf_counter() - start) / 500 * 1e6

    return min(batch() for _ in range(7))


def host_times() -> None:
    x, out = torch.randn(8, device=DEVICE), torch.empty(8, device=DEVICE)
    calls: dict[str, Callable[[], object]] = {
        "ninetooth.ops, filling out": lambda: ops.sigmoid(x, out=out),
        "torch.ops, filling out": functools.partial(torch.ops.ninetooth.sigmoid.out, x, out=out),
        "eager PyTorch, filling out": lambda: torch.sigmoid(x, out=out),
        "ninetooth.ops, allocating": lambda: ops.sigmoid(x),
        "ninetooth.torch, allocating": lambda: ninetooth.torch.sigmoid(x),
        "eager PyTorch, allocating": lambda: torch.sigmoid(x),
    }
    for name, call in calls.items():
        print(f"{name:28} {host_microseconds(call):5.1f} us on the {DEVICE}", flush=True)


def kernel_times(workloads: Path, command: str) -> None:
    from peers import DTYPES, ROTATION_BYTES, ROUNDS, describe, microseconds

    special: dict[str, Callable[..., torch.Tensor]] = {
        "causal_attention": functools.partial(ops.attention, causal=True),
        "fatrelu_and_mul": functools.partial(ops.fatrelu_and_mul, threshold=0.5),
    }
    for number, workload in enumerate(json.loads(workloads.read_bytes())):
        op, dtype = workload["op"], DTYPES[workload["dtype"]]
        shapes, _, _ = describe(op, workload["shape"])
        run = special.get(op) or getattr(ops, op)
        sets = [[torch.randn(shape, device=DEVICE, dtype=dtype) for shape in shapes]]
        size = run(*sets[0]).nbytes + sum(x.nbytes for x in sets[0])
        count = min(32, max(2, math.ceil(ROTATION_BYTES / size)))
        sets += [[torch.randn_like(x) for x in sets[0]] for _ in range(count - 1)]
        launches = max(32, math.ceil(GRAPH_MICROSECONDS / microseconds(run, sets)))
        turns = [command, "bench", str(workloads), "--turns", "--launches", str(launches)]
        with subprocess.Popen(
            turns, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as rust:
            rounds = [(microseconds(run, sets, launches), ask(rust, number)) for _ in range(ROUNDS)]
        in_python, in_rust = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(*workload.values(), f"PyTorch {in_python:.3f} us, Rust {in_rust:.3f} us", flush=True)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("workloads", type=Path, nargs="?")
    parser.add_argument("--ninetooth", metavar="COMMAND", default="ninetooth")
    options = parser.parse_args()
    host_times()
    if options.workloads:
        kernel_times(options.workloads, options.ninetooth)


if __name__ == "__main__":
    main()
