#!/usr/bin/env python3
"""Times a sweep of everyday calls beside NumPy or eager PyTorch, and checks each result.

    python3 sweep.py sweep.json --peer numpy|torch --ninetooth COMMAND [--only OP,OP] [--json OUT]

With `numpy`, both sides run the small form of each workload on one thread of the CPU. Each makes
ordinary calls on one set of arrays, and the fastest batch of all rounds counts. With `torch`, both
run the full form on the GPU, by the method of peers.py.

`COMMAND bench` saves the inputs that it made and the outputs that it got, so a new operator needs
only a line in the tables of sweep_numpy.py and sweep_torch.py. Each row ends with the peer's time
over ninetooth's. The exit code is 1 if any result is wrong.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

# BLAS reads this when NumPy is imported.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from turns import ask

Row = dict[str, Any]
Array = Any

# An element may differ from the peer's by this much of its own size plus the median size, or
# that of its row if it is larger, as for the first queries of causal attention.
TOLERANCES = {"f16": 1e-2, "bf16": 4e-2, "f32": 2e-4, "f64": 1e-9}
FP8_TOLERANCE = 7e-2


class Peer(Protocol):
    """What sweep_numpy.py and sweep_torch.py provide."""

    NAME: str
    ROUNDS: int
    # The flags and the device of `ninetooth bench`.
    FLAGS: list[str]
    DEVICE: str

    def expected(self, workload: Row, inputs: list[Array]) -> list[Array]:
        """The outputs, computed in a wider type."""

    def timer(self, workload: Row, inputs: list[Array]) -> Callable[[], float]:
        """A function that measures the time of one call, in microseconds."""

    def summarise(self, times: Iterable[float]) -> float:
        """One time from those of all rounds."""


def take_saved(folder: Path, name: str) -> list[Array]:
    """Reads and removes the arrays that `ninetooth bench --save` wrote."""
    paths = sorted(folder.glob(f"{name}*.npy"))
    arrays = [np.load(path) for path in paths]
    for path in paths:
        path.unlink()
    return arrays


def memory_order(layout: str, rank: int) -> list[int]:
    """The dimensions that a layout steps along, from the outermost. It broadcasts the others."""
    dims = list(range(rank))
    return {
        "row_major": dims,
        "transposed": dims[:-2] + dims[:-3:-1],
        "channels_last": dims[:1] + dims[2:] + dims[1:2],
        "one_row": dims[-1:],
        "one_column": dims[:-1],
        "per_channel": dims[1:2],
        "one_element": [],
    }[layout]


def laid_out(array: Array, layout: str) -> Array:
    """The array with the strides of a layout, and a size of 1 where that broadcasts."""
    order = memory_order(layout, array.ndim)
    distinct = array[tuple(slice(None if dim in order else 1) for dim in range(array.ndim))]
    order = [dim for dim in range(array.ndim) if dim not in order] + order
    return distinct.transpose(order).copy().transpose(np.argsort(order))


def is_close(ours: Array, expected: Array, tolerance: float) -> bool:
    if ours.shape != expected.shape:
        return False
    if ours.dtype.kind != "f":
        return bool(np.array_equal(ours, expected))
    sizes = np.abs(np.atleast_1d(expected))
    usual = np.maximum(np.median(sizes), np.median(sizes, axis=-1, keepdims=True))
    return bool(np.all(np.isclose(ours, expected, rtol=tolerance, atol=tolerance * usual)))


def is_right(peer: Peer, workload: Row, inputs: list[Array], outputs: list[Array]) -> bool:
    settings = workload.get("set", {})
    types = (workload["dtype"], settings.get("dtype"))
    tolerance = max(TOLERANCES.get(dtype, 0.0) for dtype in types)
    if workload["op"].endswith("dropout"):
        # The generators differ, so only the scale and the share of zeros can be compared.
        p = settings.get("p", 0.5)
        kept = outputs[0] != 0
        is_fair = abs(kept.mean() - (1 - p)) < 3 / np.sqrt(kept.size)
        return bool(is_fair) and is_close(outputs[0], inputs[0] * kept / (1 - p), tolerance)
    if workload["op"].endswith("_fp8"):
        tolerance = FP8_TOLERANCE
    pairs = zip(outputs, peer.expected(workload, inputs), strict=True)
    return all(is_close(ours, expected, tolerance) for ours, expected in pairs)


def measure(
    peer: Peer, workload: Row, ninetooth: "subprocess.Popen[str]", number: int, folder: Path
) -> Row:
    ours = [ask(ninetooth, number)]
    inputs = take_saved(folder, "input")
    for index, layout in enumerate(workload.get("layouts", [])):
        inputs[index] = laid_out(inputs[index], layout)
    right = is_right(peer, workload, inputs, take_saved(folder, "output"))
    time_peer = peer.timer(workload, inputs)
    theirs = [time_peer()]
    for _ in range(peer.ROUNDS - 1):
        ours.append(ask(ninetooth, number))
        theirs.append(time_peer())
    times = {"peer": round(peer.summarise(theirs), 2), "ninetooth": peer.summarise(ours)}
    return workload | {"right": right, "us": times, "ratio": times["peer"] / times["ninetooth"]}


def show(row: Row) -> None:
    settings = [f"{name}={value}" for name, value in row.get("set", {}).items()]
    form = [row["op"], row["dtype"], row["shape"], *row.get("layouts", []), *settings]
    verdict = "" if row["right"] else " WRONG"
    print(*form, row["us"], f"{row['ratio']:.2f}{verdict}", flush=True)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--peer", choices=["numpy", "torch"], required=True)
    parser.add_argument("--ninetooth", metavar="COMMAND", required=True)
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    peer: Peer = importlib.import_module(f"sweep_{options.peer}")
    workloads = json.loads(options.workloads.read_bytes())
    workloads = [w for w in workloads if not options.only or w["op"] in options.only]
    only = ["--only", ",".join(options.only)] if options.only else []
    command = [options.ninetooth, "bench", str(options.workloads), "--turns", *peer.FLAGS, *only]

    print(peer.NAME)
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*command, "--save", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"NINETOOTH_DEVICE": peer.DEVICE},
        ) as ninetooth,
    ):
        for number, workload in enumerate(workloads):
            small = workload.pop("small", {})
            form = workload | small if "--small" in peer.FLAGS else workload
            rows.append(measure(peer, form, ninetooth, number, Path(folder)))
            show(rows[-1])

    mean = statistics.geometric_mean(row["ratio"] for row in rows)
    print(f"\n{len(rows)} calls, with a geometric mean of {mean:.2f}. The slowest:")
    for row in sorted(rows, key=lambda row: row["ratio"])[:10]:
        show(row)
    if options.json:
        options.json.write_text(json.dumps({"peer": peer.NAME, "rows": rows}, indent=1))
    if wrong := sum(not row["right"] for row in rows):
        raise SystemExit(f"{wrong} result(s) are wrong")


if __name__ == "__main__":
    main()
