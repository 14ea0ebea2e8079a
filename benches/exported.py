#!/usr/bin/env python3
"""Runs exported activations from PyTorch, on its tensors and its stream, beside the same in Rust.

    python3 exported.py workloads.json --ninetooth COMMAND [--early-release]

For each activation workload, `COMMAND bench` tunes and times it, and `COMMAND export` then finds
that config in the cache. The method is that of peers.py. It needs `cc`.
"""

import argparse
import ctypes
import json
import math
import subprocess
import tempfile
from pathlib import Path

import torch
from peers import DTYPES, GATED, ROTATION_BYTES, Row, Run, describe, microseconds
from torch import Tensor

ACTIVATIONS = [*GATED, "gelu_new", "gelu_fast", "gelu_quick"]


class CTensor(ctypes.Structure):
    """A `ninetooth_tensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def described(tensor: Tensor) -> CTensor:
    sizes = ctypes.c_int64 * tensor.dim()
    return CTensor(tensor.data_ptr(), tensor.dim(), sizes(*tensor.shape), sizes(*tensor.stride()))


def output_of(*command: str | Path, given: str = "") -> str:
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def load(ninetooth: str, workload: Row, folder: Path, early_release: bool) -> Run:
    """Exports and compiles a workload's operator, and wraps it."""
    op, shape = workload["op"], workload["shape"]
    sample = ["--dtype", workload["dtype"], "--shape", ",".join(map(str, shape))]
    symbol = output_of(ninetooth, "export", op, *sample, "--out", folder).split()[0]
    library = folder / f"{symbol}.so"
    flags = ["-O2", "-shared", "-fPIC", f"-DNINETOOTH_EARLY_RELEASE={int(early_release)}"]
    output_of("cc", *flags, folder / f"{op}.c", "-o", library, "-l:libcuda.so.1")
    launch = ctypes.CDLL(str(library))[symbol]
    scalars = [ctypes.c_float(0.5)] if op == "fatrelu_and_mul" else []

    def run(x: Tensor) -> Tensor:
        out, stream = x.new_empty(shape), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        status = launch(stream, described(x), *scalars, described(out))
        if status != 0:
            raise SystemExit(f"{symbol} gave the status {status}")
        return out

    return run


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--ninetooth", metavar="COMMAND", required=True)
    parser.add_argument("--early-release", action="store_true", help="as the Rust side does")
    options = parser.parse_args()
    for workload in json.loads(options.workloads.read_bytes()):
        if workload["op"] not in ACTIVATIONS:
            continue
        with tempfile.TemporaryDirectory() as name:
            alone = Path(name, "workload.json")
            alone.write_text(json.dumps([workload]))
            in_rust = float(output_of(options.ninetooth, "bench", alone, "--turns", given="0\n"))
            run = load(options.ninetooth, workload, Path(name), options.early_release)
        [shape], _, peers = describe(workload["op"], workload["shape"])
        x = torch.randn(shape, device="cuda", dtype=DTYPES[workload["dtype"]])
        out = run(x)
        torch.testing.assert_close(out, peers["torch"](x.float()).to(x.dtype))
        count = min(32, max(2, math.ceil(ROTATION_BYTES / (x.nbytes + out.nbytes))))
        time = microseconds(run, [[torch.randn_like(x)] for _ in range(count)])
        print(*workload.values(), f"PyTorch {time:.2f} us, Rust {in_rust:.2f} us", flush=True)


if __name__ == "__main__":
    main()
