"""Reductions, sorts and indexing. A `dim` of `None` covers all elements."""

from typing import Protocol

from .._launch import (
    Array,
    Shape,
    T,
    Target,
    ensure_count,
    fill,
    fill_pair,
    launch,
    named,
    with_size,
)
from .._native import kernels


class Reduction(Protocol):
    def __call__(self, x: T, dim: int | None = None, *, out: T | None = None) -> T: ...


def _reduced(x: Array, dim: int | None) -> Shape:
    return () if dim is None else with_size(x, dim)


def _reduction(name: str, about: str, dtype: str | None = None) -> Reduction:
    kernel = getattr(kernels, name)

    def operator(x: T, dim: int | None = None, *, out: T | None = None) -> T:
        return fill(kernel, (x, dim), out, x, lambda: _reduced(x, dim), dtype)

    return named(operator, name, f"{about} along a dimension, or of all elements.")


sum = _reduction("sum", "The sum")
prod = _reduction("prod", "The product")
mean = _reduction("mean", "The mean")
max = _reduction("max", "The largest value")
min = _reduction("min", "The smallest value")
argmax = _reduction("argmax", "The index of the first largest value", "int64")
argmin = _reduction("argmin", "The index of the first smallest value", "int64")
logsumexp = _reduction("logsumexp", "`log(sum(exp(x)))`")


def var(x: T, dim: int | None = None, correction: int = 1, *, out: T | None = None) -> T:
    """The variance, divided by the count minus `correction`."""
    return fill(kernels.var, (x, dim, correction), out, x, lambda: _reduced(x, dim))


def cumsum(x: T, dim: int = -1, *, out: T | None = None) -> T:
    """The running sums."""
    return fill(kernels.cumsum, (x, dim), out, x)


def sort(x: T, dim: int = -1, descending: bool = False, *, out: T | None = None) -> T:
    """A stable sort, with NaN as the largest value."""
    return fill(kernels.sort, (x, dim, descending), out, x)


def argsort(x: T, dim: int = -1, descending: bool = False, *, out: T | None = None) -> T:
    """The indices that `sort` takes its values from."""
    return fill(kernels.argsort, (x, dim, descending), out, x, None, "int64")


def topk(
    x: T, k: int, dim: int = -1, largest: bool = True, *, out: tuple[T, T] | None = None
) -> tuple[T, T]:
    """The first `k` values and indices of a sort."""
    return fill_pair(
        kernels.topk,
        (x, k, dim, largest),
        out,
        x,
        lambda: [(with_size(x, dim, k), dtype) for dtype in (None, "int64")],
    )


def embedding(weight: T, ids: Array, *, out: T | None = None) -> T:
    """The rows of `weight` that `ids` names. An id that is out of range gives zeros."""
    return fill(
        kernels.embedding, (weight, ids), out, weight, lambda: (*ids.shape, weight.shape[-1])
    )


def gather(x: T, indices: Array, dim: int = -1, *, out: T | None = None) -> T:
    """`out[i][j] = x[i][indices[i][j]]`, for a `dim` of 1. An index out of range gives 0."""
    return fill(kernels.gather, (x, indices, dim), out, x, lambda: indices.shape)


def scatter(source: Array, indices: Array, dim: int, target: Target) -> None:
    """`target[i][indices[i][j]] = source[i][j]`, for a `dim` of 1."""
    launch(kernels.scatter, source, indices, dim, target)


def index_add(source: Array, indices: Array, dim: int, target: Target) -> None:
    """`target[i][indices[j]] += source[i][j]`, for a `dim` of 1."""
    launch(kernels.index_add, source, indices, dim, target)


def bincount(ids: T, bins: int, weights: Array | None = None, *, out: T | None = None) -> T:
    """The count of each id below `bins`, or the sum of its weights."""
    ensure_count("bincount", "bins", bins)
    dtype = getattr(weights, "dtype", "int64")
    return fill(kernels.bincount, (ids, weights), out, ids, lambda: (bins,), dtype)
