"""Experts, fp8, quantised weights, sampling and linear attention."""

import itertools
import weakref
from typing import Any

from .._launch import Array, Layout, Shape, T, Target, ensure_count, fill, fill_pair, with_last
from .._native import empty, kernels

BLOCK = 128


class Quantised:
    """Weights of `[n, k]` or `[experts, n, k]`, as a repacked copy on their device."""

    #: PyTorch's operators cannot take objects, and get these numbers.
    _by_handle: "weakref.WeakValueDictionary[int, Quantised]" = weakref.WeakValueDictionary()
    _handles = itertools.count()

    def __init__(self, repacked: Any, source: Array) -> None:
        self._repacked = repacked
        self._like = empty(source, (0,))
        self._handle = next(Quantised._handles)
        self.shape: tuple[int, ...] = tuple(repacked.shape)
        Quantised._by_handle[self._handle] = self

    @staticmethod
    def from_gguf(blocks: Array, kind: str) -> "Quantised":
        """From the bytes of a GGUF tensor of a `kind` such as "Q4_K", with a row for each row."""
        return Quantised(kernels.from_gguf(blocks, kind), blocks)

    @staticmethod
    def from_mxfp4(codes: Array, scales: Array) -> "Quantised":
        """From gpt-oss's blocks and scales."""
        return Quantised(kernels.from_mxfp4(codes, scales), codes)

    @staticmethod
    def from_int4(codes: Array, scales: Array, zero_points: Array | None = None) -> "Quantised":
        """From what `linear_int4` takes, with 16-bit scales."""
        return Quantised(kernels.from_int4(codes, scales, zero_points), codes)

    def dequantise(self, dtype: str = "float32") -> Any:
        """The weights, as a tensor of the source's framework."""
        return fill(
            kernels.dequantise, (self._repacked,), None, self._like, lambda: self.shape, dtype
        )


def _repacked(weight: Quantised) -> object:
    """Anything else is left for the kernel to refuse."""
    return getattr(weight, "_repacked", weight)


def _product(x: Array, weight: Array | Quantised) -> Shape:
    return with_last(x, weight.shape[-2])


def linear_quantised(x: T, weight: Quantised, *, out: T | None = None) -> T:
    """`x weight^T`."""
    return fill(
        kernels.linear_quantised, (x, _repacked(weight)), out, x, lambda: _product(x, weight)
    )


def route(
    logits: T,
    top: int,
    bias: Array | None = None,
    sigmoid: bool = False,
    renormalise: bool = False,
    *,
    out: tuple[T, T] | None = None,
) -> tuple[T, T]:
    """Each token's `top` experts and their weights. `bias` changes only the choice."""
    ensure_count("route", "top", top)
    return fill_pair(
        kernels.route,
        (logits, bias, sigmoid, renormalise),
        out,
        logits,
        lambda: [(with_last(logits, top), dtype) for dtype in ("int32", "float32")],
    )


def grouped_mm(x: T, weight: Array, offsets: Array, *, out: T | None = None) -> T:
    """`x weight[g]^T`, for the rows from `offsets[g]` to `offsets[g + 1]`."""
    return fill(kernels.grouped_mm, (x, weight, offsets), out, x, lambda: _product(x, weight))


def grouped_mm_quantised(x: T, weight: Quantised, offsets: Array, *, out: T | None = None) -> T:
    """`grouped_mm` with quantised weights."""
    inputs = (x, _repacked(weight), offsets)
    return fill(kernels.grouped_mm_quantised, inputs, out, x, lambda: _product(x, weight))


def moe(
    x: T,
    ids: Array,
    weights: Array,
    gate_and_up: Array,
    down: Array,
    gate_and_up_scales: Array | None = None,
    down_scales: Array | None = None,
    *,
    out: T | None = None,
) -> T:
    """The routed SwiGLU layer. Experts that have scales are in fp8."""
    return fill(
        kernels.moe, (x, ids, weights, gate_and_up, down, gate_and_up_scales, down_scales), out, x
    )


def moe_quantised(
    x: T,
    ids: Array,
    weights: Array,
    gate_and_up: Quantised,
    down: Quantised,
    *,
    out: T | None = None,
) -> T:
    """`moe` with quantised experts."""
    return fill(
        kernels.moe_quantised, (x, ids, weights, _repacked(gate_and_up), _repacked(down)), out, x
    )


def quantise_fp8(x: T, scaling: str = "group", *, out: tuple[T, T] | None = None) -> tuple[T, T]:
    """Values in fp8, and a scale for each "row", each "group" of 128, or each 128 x 128 "block"."""
    if scaling not in ("row", "group", "block"):
        raise ValueError(f'quantise_fp8: `scaling` is {scaling!r}, not "row", "group" or "block"')

    def layouts() -> list[Layout]:
        *batch, n, k = x.shape
        down, across = ((size + BLOCK - 1) // BLOCK for size in (n, k))
        scales = {"row": (n, 1), "group": (n, across), "block": (down, across)}[scaling]
        return [(x.shape, "float8_e4m3fn"), ((*batch, *scales), "float32")]

    return fill_pair(kernels.quantise_fp8, (x,), out, x, layouts)


def linear_fp8(
    x: T,
    x_scales: Array,
    weight: Array,
    weight_scales: Array,
    dtype: str = "bfloat16",
    *,
    out: T | None = None,
) -> T:
    """`x weight^T`. The scales of groups load fastest if they are column-major."""
    inputs = (x, x_scales, weight, weight_scales)
    return fill(kernels.linear_fp8, inputs, out, x, lambda: _product(x, weight), dtype)


def grouped_mm_fp8(
    x: T,
    x_scales: Array,
    weight: Array,
    weight_scales: Array,
    offsets: Array,
    dtype: str = "bfloat16",
    *,
    out: T | None = None,
) -> T:
    """`grouped_mm` in fp8."""
    inputs = (x, x_scales, weight, weight_scales, offsets)
    return fill(kernels.grouped_mm_fp8, inputs, out, x, lambda: _product(x, weight), dtype)


def sample(
    logits: T,
    seeds: Array,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    *,
    out: T | None = None,
) -> T:
    """Draws a token for each row, from that row's seed."""
    inputs = (logits, seeds, temperature, top_k, top_p, min_p)
    return fill(kernels.sample, inputs, out, logits, lambda: seeds.shape, "int64")


def gated_delta_rule(
    q: Array,
    k: Array,
    v: T,
    log_decay: Array,
    beta: Array,
    offsets: Array,
    state: Target,
    *,
    out: T | None = None,
) -> T:
    """The gated delta rule on packed sequences of `[rows, heads, dim]`."""
    return fill(kernels.gated_delta_rule, (q, k, v, log_decay, beta, offsets, state), out, v)


def gated_delta_step(
    q: Array, k: Array, v: T, log_decay: Array, beta: Array, state: Target, *, out: T | None = None
) -> T:
    """The gated delta rule for one token of each sequence."""
    return fill(kernels.gated_delta_step, (q, k, v, log_decay, beta, state), out, v)


def causal_conv1d(
    x: T,
    weight: Array,
    offsets: Array,
    state: Target,
    bias: Array | None = None,
    silu: bool = False,
    *,
    out: T | None = None,
) -> T:
    """A causal convolution of each channel of packed sequences of `[rows, channels]`."""
    return fill(kernels.causal_conv1d, (x, weight, bias, offsets, silu, state), out, x)
