#!/usr/bin/env python3
"""Checks the fusions of frameworks/graphs against PyTorch, and times them beside torch.compile.

    python3 graphs.py [--only NAME,NAME] [--check] [--explain]

It needs the packages ninetooth and model-graphs. A row has the kernels of the forward pass and of
the gradients, and then torch.compile's time over ours for the forward pass, for both passes, and
for the first call of both. The method is that of peers.py. With --check, or without a GPU, it
only checks, at small sizes.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import model_graphs
import ninetooth.torch
import torch
import torch.nn.functional as F
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Function = Callable[..., Any]


@dataclass
class Graph:
    shapes: list[tuple[int, ...]]
    eager: Function
    #: How many of the inputs are trained, if not all.
    trained: int | None = None


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


def standardised(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def sandwich_norm(
    x: Tensor, residual: Tensor, first: Tensor, second: Tensor
) -> tuple[Tensor, Tensor]:
    total = rms(x) * (first + 1) + residual
    return total, rms(total) * (second + 1)


def capped_causal_softmax(scores: Tensor) -> Tensor:
    is_later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return ((scores / 50).tanh() * 50).masked_fill(is_later, -math.inf).softmax(-1)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight.flatten(), bias.flatten(), training=True).relu()


def kl_loss(student: Tensor, teacher: Tensor) -> Tensor:
    student, teacher = (logits.float().log_softmax(-1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def adam_step(values: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
    mean, square = mean * 0.9 + gradient * 0.1, square.abs() * 0.99 + gradient * gradient * 0.01
    return values * 0.999 - mean / (square.sqrt() + 1e-8) * 1e-3, mean, square


def graphs(is_small: bool) -> dict[str, Graph]:
    batch, seq, width, heads, dim, words, channels, side = (
        (2, 9, 40, 3, 16, 70, 64, 5) if is_small else (8, 1024, 4096, 32, 128, 32000, 256, 56)
    )
    rows, row, logits = (batch * seq, width), (width,), (batch * seq, words)
    scores, table = (batch, heads, seq, seq), (seq, 1, dim // 2)
    queries, keys = (batch, seq, heads, dim), (batch, seq, max(heads // 4, 2), dim)
    images, channel = (4 * batch, channels, side, side), (channels, 1, 1)
    sequences, condition = (batch, seq, width), (batch, 1, width)
    return {
        "rms_norm": Graph([rows, row], lambda x, w: rms(x) * w),
        "layer_norm": Graph([rows, row, row], lambda x, w, b: F.layer_norm(x, row, w, b)),
        "softmax": Graph([rows], lambda x: x.softmax(-1)),
        "silu_and_mul": Graph(
            [(batch * seq, 6 * width)], lambda x: F.silu(x[:, : 3 * width]) * x[:, 3 * width :]
        ),
        "swiglu": Graph([rows, rows], lambda gate, up: F.silu(gate) * up),
        "add_rms_norm": Graph([rows, rows, row], lambda x, r, w: (x + r, rms(x + r) * w)),
        "sandwich_norm": Graph([rows, rows, row, row], sandwich_norm),
        "gated_rms_norm": Graph([rows, rows, row], lambda x, gate, w: rms(x * F.silu(gate)) * w),
        "dropout_add_layer_norm": Graph(
            [rows, row, rows, row, row],
            lambda x, c, r, w, b, p: F.layer_norm(F.dropout(x + c, p) + r, row, w, b),
        ),
        "bias_gelu": Graph([rows, row], lambda x, b: F.gelu(x + b)),
        "linear_gelu": Graph([rows, (width, width), row], lambda *all: F.gelu(F.linear(*all))),
        "masked_softmax": Graph(
            [scores, (batch, 1, seq, seq)], lambda x, mask: (x * 0.125 + mask).softmax(-1), 1
        ),
        "capped_causal_softmax": Graph([scores], capped_causal_softmax),
        "rope": Graph([queries, table, table], rotated, 1),
        "qk_norm_rope": Graph(
            [queries, keys, (dim,), (dim,), table, table],
            lambda q, k, wq, wk, *both: (rotated(rms(q) * wq, *both), rotated(rms(k) * wk, *both)),
            4,
        ),
        "group_norm_silu": Graph(
            [images, channel, channel],
            lambda x, w, b: F.silu(F.group_norm(x, 32, w.flatten(), b.flatten())),
        ),
        "batch_norm_channels_first": Graph([images, channel, channel], batch_norm),
        "batch_norm_channels_last": Graph(
            [(4 * batch, side, side, channels), (channels,), (channels,)],
            lambda x, w, b: batch_norm(x.movedim(3, 1), w, b).movedim(1, 3),
        ),
        "adaptive_layer_norm": Graph(
            [sequences, condition, condition], lambda x, a, b: standardised(x) * (a + 1) + b
        ),
        "gated_residual": Graph([sequences, sequences, condition], lambda x, y, gate: x + y * gate),
        "squeeze_and_excite": Graph(
            [images, channel], lambda x, w: x * (x.mean((2, 3), True) * w).sigmoid()
        ),
        "cross_entropy": Graph(
            [logits, (batch * seq, 1)], lambda x, at: F.cross_entropy(x.float(), at[:, 0]), 1
        ),
        "kl_loss": Graph([logits, logits], kl_loss, 1),
        "cosine_similarity": Graph([rows, rows], F.cosine_similarity),
        "adam_step": Graph([rows] * 4, adam_step, 0),
    }


def inputs_of(name: str, graph: Graph, dtype: torch.dtype, p: float) -> list[Any]:
    inputs: list[Any] = [torch.randn(shape, device=DEVICE, dtype=dtype) for shape in graph.shapes]
    for x in inputs[: graph.trained]:
        x.requires_grad_()
    if name == "cross_entropy":
        inputs[1] = torch.randint(graph.shapes[0][1], graph.shapes[1], device=DEVICE)
    return inputs + [p] * name.startswith("dropout")


def outputs_of(function: Function, inputs: Sequence[Any]) -> list[Tensor]:
    outputs = function(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def both_passes(function: Function, graph: Graph, seeds: Sequence[Tensor]) -> Function:
    def run(*inputs: Tensor | float) -> list[Tensor]:
        outputs = outputs_of(function, inputs)
        trained = [x for x in inputs[: graph.trained] if isinstance(x, Tensor)]
        own = [seed.view_as(y).to(y.dtype) for seed, y in zip(seeds, outputs, strict=True)]
        return [*outputs, *(torch.autograd.grad(outputs, trained, own) if trained else [])]

    return run


def seeds_for(graph: Graph, inputs: Sequence[Any]) -> list[Tensor]:
    return [torch.randn_like(y) for y in outputs_of(graph.eager, inputs)]


def check(name: str, graph: Graph, ours: Function) -> None:
    inputs = inputs_of(name, graph, torch.float32, 0.0)
    seeds = seeds_for(graph, inputs)
    got, expected = (both_passes(own, graph, seeds)(*inputs) for own in (ours, graph.eager))
    for a, b in zip(got, expected, strict=True):
        torch.testing.assert_close(a.view_as(b), b, rtol=1e-3, atol=1e-4, msg=f"{name} is wrong")


def explained(name: str, graph: Graph) -> list[str]:
    """The segments of the forward pass, and of the gradients if there are any."""
    fusion, inputs = getattr(model_graphs, name), inputs_of(name, graph, torch.bfloat16, 0.1)
    with torch.no_grad():
        if graph.trained == 0:
            return [fusion.explain(*inputs)]
        forward, backward = fusion.passes([getattr(x, "requires_grad", False) for x in inputs])
        return [forward.explain(*inputs), backward.explain(*inputs, outputs_of(forward, inputs))]


def ratios(name: str, graph: Graph, ours: Function) -> list[float]:
    from peers import ROUNDS, microseconds

    sets = [inputs_of(name, graph, torch.bfloat16, 0.1) for _ in range(2)]
    seeds = seeds_for(graph, sets[0])
    contenders = [torch.compile(graph.eager, dynamic=False), ours]
    trained = [both_passes(own, graph, seeds) for own in contenders]
    first_calls = []
    for run in trained:
        start = time.perf_counter()
        run(*sets[0])
        torch.cuda.synchronize()
        first_calls.append(time.perf_counter() - start)

    def ratio(runs: list[Function]) -> float:
        rounds = [[microseconds(run, sets) for run in runs] for _ in range(ROUNDS)]
        theirs, own = (statistics.median(times) for times in zip(*rounds, strict=True))
        return float(theirs / own)

    with torch.no_grad():
        forward = ratio(contenders)
    return [forward, ratio(trained), first_calls[0] / first_calls[1]]


def over_operator(name: str, graph: Graph) -> float:
    """A fusion's time over that of the operator of its name."""
    from peers import ROUNDS, microseconds

    sets = [inputs_of(name, graph, torch.bfloat16, 0.1) for _ in range(2)]
    runs = [getattr(module, name) for module in (model_graphs, ninetooth.ops)]
    with torch.no_grad():
        rounds = [[microseconds(run, sets) for run in runs] for _ in range(ROUNDS)]
    return float(statistics.median(fused / own for fused, own in rounds))


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--only", type=lambda names: names.split(","))
    parser.add_argument("--explain", action="store_true", help="print each segment")
    parser.add_argument("--check", action="store_true", help="time nothing")
    options = parser.parse_args()
    is_timed = DEVICE == "cuda" and not options.check
    torch.manual_seed(0)
    small, rows = graphs(is_small=True), []
    for name in options.only or small:
        ours = ninetooth.torch.register(getattr(model_graphs, name), "graphs")
        check(name, small[name], ours)
        texts = explained(name, small[name])
        rows.append(ratios(name, graphs(is_small=False)[name], ours) if is_timed else [])
        kernels = " + ".join(str(text.count("\nsegment ")) for text in texts)
        print(f"{name:26} {kernels:7}", *(f"{ratio:6.2f}" for ratio in rows[-1]), flush=True)
        if options.explain:
            print(*texts, sep="\n")
    if is_timed:
        means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
        print(f"{'geometric mean':34}", *(f"{mean:6.2f}" for mean in means))
        for name in ("rms_norm", "layer_norm", "softmax", "silu_and_mul"):
            ratio = over_operator(name, graphs(is_small=False)[name])
            print(f"{name} as a fusion takes {ratio:.3f} times the operator's time")


if __name__ == "__main__":
    main()
