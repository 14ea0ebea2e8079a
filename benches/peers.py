#!/usr/bin/env python3
"""Times PyTorch, torch.compile, Triton and cuDNN on a list of workloads, beside ninetooth.

    python3 peers.py workloads.json [--only OP,OP] [--ninetooth COMMAND] [--json OUT]

With --ninetooth, `COMMAND bench` runs on the same workloads, and each row ends with the best peer's
time over ninetooth's.

Both sides use one method: random normal inputs; a CUDA graph of 32 or more launches that rotates
over sets of inputs and outputs (enough for 256 MB, from 2 to 32); three replays to warm up; and the
median of 15 more, for each launch. The card throttles on power, so the contenders take turns, and
each figure is the median of three rounds.

Shapes: a gated activation is [tokens, d], with an input of [tokens, 2d]; mm, linear and gated_mlp
are [m, n, k]; bmm is [b, m, n, k]; conv2d is [n, c, h, w, k, r, s]; rope is
[batch, seq, heads, dim]; attention is [batch, heads, seq, dim].
"""

import argparse
import functools
import json
import math
import statistics
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton_peers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from turns import ask

Run = Callable[..., Tensor]
Row = dict[str, Any]

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
ROTATION_BYTES = 256 << 20
ROUNDS = 3


def microseconds(run: Run, sets: Sequence[Sequence[Tensor]], launches: int = 32) -> float:
    """The median time of one launch, replayed from a graph of so many or more."""
    run(*sets[0])
    torch.cuda.synchronize()
    launches = len(sets) * math.ceil(launches / len(sets))
    graph, outputs = torch.cuda.CUDAGraph(), {}
    with torch.cuda.graph(graph):
        for index in range(launches):
            outputs[index % len(sets)] = run(*sets[index % len(sets)])
    times = []
    for _ in range(18):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / launches)
    return float(statistics.median(times[3:]))


def gated(activation: Run) -> Run:
    return lambda x: activation(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :]


def rope(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    sin, cos = sin[:, None], cos[:, None]
    return torch.cat((low * cos - high * sin, low * sin + high * cos), -1)


def attention(backend: SDPBackend, causal: bool) -> Run:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return run


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


GATED: dict[str, Run] = {
    "silu_and_mul": F.silu,
    "gelu_and_mul": F.gelu,
    "gelu_tanh_and_mul": gelu_tanh,
    "fatrelu_and_mul": lambda x: F.threshold(x, 0.5, 0.0),
}
UNARY: dict[str, Run] = {
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "softmax": lambda x: torch.softmax(x, -1),
    "transpose": lambda x: x.t().contiguous(),
}


def both(run: Run) -> dict[str, Run]:
    return {"torch": run, "torch.compile": torch.compile(run, dynamic=False)}


def describe(op: str, s: list[int]) -> tuple[list[list[int]], int, dict[str, Run]]:
    """The shapes of a workload's inputs, its operations (0 if it is memory-bound) and its peers."""
    if op in GATED:
        extra = {"triton": triton_peers.silu_and_mul} if op == "silu_and_mul" else {}
        return [[s[0], 2 * s[1]]], 0, {**both(gated(GATED[op])), **extra}
    if op == "softmax" and s[1] <= 16384:
        return [s], 0, {**both(UNARY[op]), "triton": triton_peers.softmax}
    if op in UNARY:
        return [s], 0, both(UNARY[op])
    if op == "add":
        return [s, s], 0, both(lambda a, b: a + b)
    if op == "rms_norm":
        return [s, s[1:]], 0, both(lambda x, w: F.rms_norm(x, s[1:], w, 1e-5))
    if op == "layer_norm":
        peers = both(lambda x, w, b: F.layer_norm(x, s[1:], w, b))
        return [s, s[1:], s[1:]], 0, {**peers, "triton": triton_peers.layer_norm}
    if op == "rope":
        return [s] + [[s[1], s[3] // 2]] * 2, 0, both(rope)
    if op == "mm":
        peers = {"cublas": torch.mm, "triton": triton_peers.mm}
        return [[s[0], s[2]], [s[2], s[1]]], 2 * math.prod(s), peers
    if op == "linear":
        peers = {"cublas": F.linear, "triton": lambda x, w: triton_peers.mm(x, w.t())}
        return [[s[0], s[2]], [s[1], s[2]]], 2 * math.prod(s), peers
    if op == "gated_mlp":
        peers = both(lambda x, w: gated(F.silu)(F.linear(x, w)))
        return [[s[0], s[2]], [2 * s[1], s[2]]], 4 * math.prod(s), peers
    if op == "bmm":
        return [[s[0], s[1], s[3]], [s[0], s[3], s[2]]], 2 * math.prod(s), {"cublas": torch.bmm}
    if op == "conv2d":
        n, c, h, w, k, r, q = s
        flops = 2 * n * k * c * r * q * (h - r + 1) * (w - q + 1)
        return [[n, c, h, w], [k, c, r, q]], flops, {"cudnn": F.conv2d}
    if op in ("attention", "causal_attention"):
        causal = op == "causal_attention"
        backends = {"flash2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
        peers = {name: attention(backend, causal) for name, backend in backends.items()}
        return [s] * 3, (2 if causal else 4) * math.prod(s) * s[2], peers
    raise SystemExit(f"there is no peer for {op!r}")


def measure(workload: Row, ours: Callable[[], float] | None) -> Row:
    torch.compiler.reset()
    shapes, flops, peers = describe(workload["op"], workload["shape"])

    def fresh() -> list[Tensor]:
        return [torch.randn(s, device="cuda", dtype=DTYPES[workload["dtype"]]) for s in shapes]

    first = fresh()
    expected = next(iter(peers.values()))(*first)
    moved = sum(tensor.nbytes for tensor in first) + expected.nbytes
    count = min(32, max(2, math.ceil(ROTATION_BYTES / moved)))
    sets = [first] + [fresh() for _ in range(count - 1)]
    contenders: dict[str, Callable[[], float]] = {}
    for name, run in peers.items():
        error = (run(*first).float() - expected.float()).norm() / expected.float().norm()
        if not error < 2e-2:
            raise SystemExit(f"{name} is wrong on {workload}: its relative error is {error}")
        contenders[name] = functools.partial(microseconds, run, sets)
    if ours:
        contenders["ninetooth"] = ours
    rounds = [{name: time() for name, time in contenders.items()} for _ in range(ROUNDS)]
    times = {name: round(statistics.median(r[name] for r in rounds), 2) for name in contenders}
    return workload | {"bytes": moved, "flops": flops, "us": times}


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--ninetooth", metavar="COMMAND")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    workloads = json.loads(options.workloads.read_bytes())
    workloads = [w for w in workloads if not options.only or w["op"] in options.only]
    ninetooth = None
    if options.ninetooth:
        only = ["--only", ",".join(options.only)] if options.only else []
        command = [options.ninetooth, "bench", str(options.workloads), "--turns", *only]
        pipe = subprocess.PIPE
        ninetooth = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    torch.backends.cudnn.benchmark = True
    source = torch.randn(1 << 28, device="cuda")
    copy = 2 * source.nbytes / microseconds(torch.neg, [[source]]) / 1e6
    device = torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}, copy {copy:.2f} TB/s")
    rows = []
    for number, workload in enumerate(workloads):
        row = measure(workload, functools.partial(ask, ninetooth, number) if ninetooth else None)
        best = min(time for name, time in row["us"].items() if name != "ninetooth")
        ratio = f"{best / row['us']['ninetooth']:.2f}" if ninetooth else ""
        print(row["op"], row["dtype"], row["shape"], row["us"], ratio, flush=True)
        rows.append(row)
    if options.json:
        report = {"device": device, "copy_tb_s": round(copy, 3), "rows": rows}
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
