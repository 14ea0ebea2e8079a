"""Functions of each element, and activations."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Protocol

from .._launch import Array, Shape, T, fill, fill_pair, named, with_last, with_size
from .._native import kernels


class Unary(Protocol):
    def __call__(self, x: T, *, out: T | None = None) -> T: ...


class Binary(Protocol):
    def __call__(self, a: T, b: Array, *, out: T | None = None) -> T: ...


def _halved(x: Array) -> Shape:
    return with_last(x, x.shape[-1] // 2)


def _broadcast(*arrays: Array) -> Shape:
    columns = zip_longest(*(reversed(array.shape) for array in arrays), fillvalue=1)
    return [next((size for size in sizes if size != 1), 1) for sizes in columns][::-1]


def _unary(name: str, about: str, dtype: str | None = None) -> Unary:
    kernel = getattr(kernels, name)

    def operator(x: T, *, out: T | None = None) -> T:
        return fill(kernel, (x,), out, x, None, dtype)

    return named(operator, name, about)


def _gated(name: str, about: str) -> Unary:
    kernel = getattr(kernels, name)

    def operator(x: T, *, out: T | None = None) -> T:
        return fill(kernel, (x,), out, x, lambda: _halved(x))

    return named(operator, name, f"{about}, for the halves `g` and `u` of the last dimension.")


def _binary(name: str, about: str, dtype: str | None = None) -> Binary:
    kernel = getattr(kernels, name)

    def operator(a: T, b: Array, *, out: T | None = None) -> T:
        return fill(kernel, (a, b), out, a, lambda: _broadcast(a, b), dtype)

    return named(operator, name, f"{about} The operands broadcast, and are of one type.")


silu_and_mul = _gated("silu_and_mul", "`silu(g) u`")
mul_and_silu = _gated("mul_and_silu", "`g silu(u)`")
gelu_and_mul = _gated("gelu_and_mul", "`gelu(g) u`")
gelu_tanh_and_mul = _gated("gelu_tanh_and_mul", "`gelu_new(g) u`")

gelu_new = _unary("gelu_new", "GELU with `tanh`.")
gelu_fast = _unary("gelu_fast", "`gelu_new`, with a constant of ten digits.")
gelu_quick = _unary("gelu_quick", "`x sigmoid(1.702 x)`.")
gelu = _unary("gelu", "GELU with `erf`.")
silu = _unary("silu", "`x sigmoid(x)`.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
relu = _unary("relu", "`max(x, 0)`.")
softmax = _unary("softmax", "The softmax along the last dimension.")
log_softmax = _unary("log_softmax", "The logarithm of the softmax.")
neg = _unary("neg", "`-x`.")
abs = _unary("abs", "`|x|`.")
sign = _unary("sign", "-1, 0 or 1.")
floor = _unary("floor", "`x`, rounded down.")
ceil = _unary("ceil", "`x`, rounded up.")
round = _unary("round", "`x`, rounded to an integer, with ties to even.")
recip = _unary("recip", "`1 / x`.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
exp = _unary("exp", "`e^x`.")
expm1 = _unary("expm1", "`e^x - 1`.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + x)`.")
erf = _unary("erf", "The error function.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tan = _unary("tan", "The tangent.")
asin = _unary("asin", "The arcsine.")
acos = _unary("acos", "The arccosine.")
atan = _unary("atan", "The arctangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
is_nan = _unary("is_nan", "Whether each element is NaN.", "bool")

add = _binary("add", "`a + b`.")
sub = _binary("sub", "`a - b`.")
mul = _binary("mul", "`a * b`.")
div = _binary("div", "`a / b`, which cuts integers toward zero.")
rem = _binary("rem", "The remainder, with the sign of `a`.")
pow = _binary("pow", "`a^b`.")
atan2 = _binary("atan2", "The angle of the point `(b, a)`.")
minimum = _binary("minimum", "The smaller, or NaN.")
maximum = _binary("maximum", "The larger, or NaN.")
bitand = _binary("bitand", "`a & b`.")
bitor = _binary("bitor", "`a | b`.")
bitxor = _binary("bitxor", "`a ^ b`.")
eq = _binary("eq", "`a == b`.", "bool")
ne = _binary("ne", "`a != b`.", "bool")
lt = _binary("lt", "`a < b`.", "bool")
le = _binary("le", "`a <= b`.", "bool")
gt = _binary("gt", "`a > b`.", "bool")
ge = _binary("ge", "`a >= b`.", "bool")


def fatrelu_and_mul(x: T, threshold: float = 0.0, *, out: T | None = None) -> T:
    """`g u` where `g > threshold`, and else 0, for the halves of the last dimension."""
    return fill(kernels.fatrelu_and_mul, (x, threshold), out, x, lambda: _halved(x))


def silu_and_mul_fp8(x: T, *, out: tuple[T, T] | None = None) -> tuple[T, T]:
    """`silu_and_mul` in fp8, and a scale for each row."""
    return fill_pair(
        kernels.silu_and_mul_fp8,
        (x,),
        out,
        x,
        lambda: [(_halved(x), "float8_e4m3fn"), (x.shape[:-1], "float32")],
    )


def clamp(x: T, low: float | None = None, high: float | None = None, *, out: T | None = None) -> T:
    """`min(max(x, low), high)`."""
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    return fill(kernels.clamp, (x, *bounds), out, x)


def dropout(x: T, p: float, seed: int, *, out: T | None = None) -> T:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`."""
    return fill(kernels.dropout, (x, p, seed), out, x)


def fast_dropout(x: T, p: float, seed: int, *, out: T | None = None) -> T:
    """`dropout` with a cheaper generator, which drops other elements."""
    return fill(kernels.fast_dropout, (x, p, seed), out, x)


def select(condition: Array, a: T, b: Array, *, out: T | None = None) -> T:
    """NumPy's `where`."""
    return fill(kernels.select, (condition, a, b), out, a, lambda: _broadcast(condition, a, b))


def copy(x: T, dtype: str | None = None, *, out: T | None = None) -> T:
    """A row-major copy, of a type such as "float16". Floats round to the nearest integer."""
    return fill(kernels.copy, (x,), out, x, None, dtype)


def transpose(x: T, *, out: T | None = None) -> T:
    """A copy with the last two dimensions swapped."""
    return fill(kernels.transpose, (x,), out, x, lambda: (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def concat(parts: Sequence[T], dim: int = 0, *, out: T | None = None) -> T:
    """The parts, one after another along a dimension."""
    if not isinstance(parts, Sequence) or not parts:
        raise TypeError("concat: `parts` must be a list of at least one tensor")
    return fill(
        kernels.concat,
        (parts, dim),
        out,
        parts[0],
        lambda: with_size(parts[0], dim, sum(part.shape[dim] for part in parts)),
    )
