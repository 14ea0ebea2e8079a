"""The operators for training. `ninetooth.torch` calls most of them for you."""

from .._launch import (
    Array,
    Layout,
    T,
    Target,
    accumulator,
    fill_pair,
    fill_several,
    launch,
    with_last,
)
from .._native import Kernel, kernels


def _with_lse(
    kernel: Kernel, q: T, k: Array, v: Array, rest: tuple[object, ...], out: tuple[T, T] | None
) -> tuple[T, T]:
    def layouts() -> list[Layout]:
        return [(with_last(q, v.shape[-1]), None), (q.shape[:-1], accumulator(q))]

    return fill_pair(kernel, (q, k, v, *rest), out, q, layouts)


def _gradients(
    kernel: Kernel, q: T, k: Array, v: Array, rest: tuple[object, ...], out: tuple[T, T, T] | None
) -> tuple[T, T, T]:
    dq, dk, dv = fill_several(
        kernel, (q, k, v, *rest), out, q, 3, lambda: [(x.shape, None) for x in (q, k, v)]
    )
    return dq, dk, dv


def attention_with_lse(
    q: T,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: tuple[T, T] | None = None,
) -> tuple[T, T]:
    """`attention` with no mask, and each query's log-sum-exp."""
    return _with_lse(kernels.attention_with_lse, q, k, v, (causal, scale), out)


def attention_backward(
    q: T,
    k: Array,
    v: Array,
    result: Array,
    lse: Array,
    d_result: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: tuple[T, T, T] | None = None,
) -> tuple[T, T, T]:
    """The gradients of `q`, `k` and `v`, from what `attention_with_lse` gave."""
    return _gradients(
        kernels.attention_backward, q, k, v, (result, lse, d_result, causal, scale), out
    )


def jagged_attention_with_lse(
    q: T,
    k: Array,
    v: Array,
    query_offsets: Array,
    key_offsets: Array,
    most_queries: int,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: tuple[T, T] | None = None,
) -> tuple[T, T]:
    """`jagged_attention`, and each query's log-sum-exp."""
    rest = (query_offsets, key_offsets, most_queries, causal, scale)
    return _with_lse(kernels.jagged_attention_with_lse, q, k, v, rest, out)


def jagged_attention_backward(
    q: T,
    k: Array,
    v: Array,
    result: Array,
    lse: Array,
    d_result: Array,
    query_offsets: Array,
    key_offsets: Array,
    most_queries: int,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: tuple[T, T, T] | None = None,
) -> tuple[T, T, T]:
    """Likewise for `jagged_attention_with_lse`. Rows of no sequence are not written."""
    rest = (result, lse, d_result, query_offsets, key_offsets, most_queries, causal, scale)
    return _gradients(kernels.jagged_attention_backward, q, k, v, rest, out)


def linear_cross_entropy(
    x: T,
    weight: Array,
    targets: Array,
    d_weight: Target,
    scale: float = 1.0,
    *,
    out: tuple[T, T] | None = None,
) -> tuple[T, T]:
    """The losses of the logits `x weight^T`, which it never holds all of, and the gradient of `x`.

    The gradients are those of the sum of the losses times `scale`. That of `weight` is added to
    `d_weight`.
    """
    return fill_pair(
        kernels.linear_cross_entropy,
        (x, weight, targets, scale, d_weight),
        out,
        x,
        lambda: [(targets.shape, accumulator(x)), (x.shape, None)],
    )


def embedding_backward(ids: Array, d_out: Array, d_weight: Target) -> None:
    """Adds each token's gradient to its row of `d_weight`."""
    launch(kernels.embedding_backward, ids, d_out, d_weight)


def adamw(
    values: Target,
    gradient: Array,
    mean: Target,
    mean_square: Target,
    step: int,
    rate: float = 1e-3,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> None:
    """One step of AdamW, counted from 1. The two running means are `float32`."""
    launch(
        kernels.adamw,
        values,
        gradient,
        mean,
        mean_square,
        step,
        rate,
        beta_1,
        beta_2,
        eps,
        weight_decay,
    )
