"""How an operator allocates its outputs and launches its kernel.

PyTorch's fake kernels run the same Python functions with the launch left out, so each rule about
shapes is written once. Sizes may therefore be symbols, which have arithmetic but no value.
"""

import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Annotated, Any, Protocol, SupportsIndex, TypeAlias, TypeVar

from ._native import empty


class Array(Protocol):
    """A tensor of any framework that speaks DLPack."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __dlpack_device__(self) -> tuple[Any, int]: ...


T = TypeVar("T", bound=Array)
F = TypeVar("F", bound=Callable[..., object])

#: A tensor that is updated in place.
Target: TypeAlias = Annotated[Array, "written"]
#: A size for each of two dimensions, or one for both.
Pair: TypeAlias = int | tuple[int, int]
Shape: TypeAlias = Sequence[int]
#: The shape of an output, and its type if that is not the first input's.
Layout: TypeAlias = tuple[Shape, object]

MOST_ELEMENTS = 1 << 48


class _Thread(threading.local):
    launches = True


_thread = _Thread()


@contextmanager
def shapes_only() -> Iterator[None]:
    """Makes this thread's operators only allocate their outputs."""
    before, _thread.launches = _thread.launches, False
    try:
        yield
    finally:
        _thread.launches = before


def launch(kernel: Callable[..., object], *arguments: object) -> None:
    if _thread.launches:
        kernel(*arguments)


def fill(
    kernel: Callable[..., object],
    inputs: tuple[object, ...],
    out: T | None,
    like: T,
    shape: Callable[[], Shape] | None = None,
    dtype: object = None,
) -> T:
    """Launches a kernel whose last parameter is its output, which by default is like `like`."""
    if out is None:
        (out,) = _allocate(
            kernel, inputs, like, 1, lambda: [(shape() if shape else like.shape, dtype)]
        )
    if _thread.launches:
        kernel(*inputs, out)
    return out


def fill_several(
    kernel: Callable[..., object],
    inputs: tuple[object, ...],
    out: Sequence[T] | None,
    like: T,
    count: int,
    layouts: Callable[[], Sequence[Layout]],
) -> Sequence[T]:
    """Likewise for `count` outputs."""
    if out is None:
        out = _allocate(kernel, inputs, like, count, layouts)
    elif not isinstance(out, tuple | list) or len(out) != count:
        raise TypeError(f"{kernel.__name__}: `out` must be a tuple of {count} tensors")
    launch(kernel, *inputs, *out)
    return out


def fill_pair(
    kernel: Callable[..., object],
    inputs: tuple[object, ...],
    out: Sequence[T] | None,
    like: T,
    layouts: Callable[[], Sequence[Layout]],
) -> tuple[T, T]:
    first, second = fill_several(kernel, inputs, out, like, 2, layouts)
    return first, second


def _allocate(
    kernel: Callable[..., object],
    inputs: tuple[object, ...],
    like: T,
    count: int,
    layouts: Callable[[], Sequence[Layout]],
) -> list[T]:
    name = kernel.__name__
    try:
        wanted = layouts()
        if _thread.launches:
            for shape, _ in wanted:
                _ensure_possible(shape)
    except Exception as error:
        if not _thread.launches:
            raise
        # The kernel checks the same arguments, and its error names the one that is wrong.
        try:
            launch(kernel, *inputs, *(empty(like, ()) for _ in range(count)))
        except (TypeError, ValueError) as refusal:
            if "`out`" not in str(refusal):
                raise refusal from None
        raise ValueError(f"{name}: the arguments give the output no shape: {error}") from None
    try:
        return [empty(like, shape, dtype) for shape, dtype in wanted]
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def _ensure_possible(shape: Shape) -> None:
    sizes = [operator.index(size) for size in shape]
    if min(sizes, default=0) < 0 or math.prod(size or 1 for size in sizes) > MOST_ELEMENTS:
        raise ValueError(f"it would be {sizes}")


def ensure_count(function: str, name: str, value: object) -> None:
    """Checks an argument that only decides the shape of an output, and so reaches no kernel."""
    if (
        not isinstance(value, SupportsIndex)
        or isinstance(value, Sized)
        or operator.index(value) < 0
    ):
        raise ValueError(f"{function}: `{name}` is {value!r}, and must be a count")


def named(function: F, name: str, about: str) -> F:
    """Names and documents an operator that a factory has made."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = about
    return function


def with_last(x: Array, size: int) -> Shape:
    """The shape of `x` with another last size."""
    return (*x.shape[:-1], size)


def with_size(x: Array, dim: int, *sizes: int) -> Shape:
    """The shape of `x` with these sizes, or none, in place of a dimension."""
    axis = range(len(x.shape))[dim]
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def accumulator(x: Array) -> str:
    """The type in which the sums of a tensor of floats are kept."""
    return "float64" if str(getattr(x, "dtype", "")).endswith("float64") else "float32"
