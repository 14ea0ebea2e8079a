"""Norms, losses, products, convolutions and pooling."""

from collections.abc import Iterator

from .._launch import Array, Pair, Shape, T, Target, fill, launch, with_last
from .._native import kernels


def rms_norm(x: T, weight: Array, eps: float = 1e-6, *, out: T | None = None) -> T:
    """`x / sqrt(mean(x^2) + eps) * weight`, along the last dimension."""
    return fill(kernels.rms_norm, (x, weight, eps), out, x)


def fused_add_rms_norm(x: Target, residual: Target, weight: Array, eps: float = 1e-6) -> None:
    """In place: `residual += x`, and then `x = rms_norm(residual)`."""
    launch(kernels.fused_add_rms_norm, x, residual, weight, eps)


def layer_norm(
    x: T,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: T | None = None,
) -> T:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, along the last dimension."""
    return fill(kernels.layer_norm, (x, weight, bias, eps), out, x)


def group_norm(
    x: T,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: T | None = None,
) -> T:
    """Normalises each group of channels of each image of `[n, c, ...]`."""
    return fill(kernels.group_norm, (x, weight, bias, groups, eps), out, x)


def instance_norm(
    x: T,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: T | None = None,
) -> T:
    """Normalises each channel of each image of `[n, c, ...]`."""
    return fill(kernels.instance_norm, (x, weight, bias, eps), out, x)


def batch_norm(
    x: T,
    mean: Array | None = None,
    variance: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: T | None = None,
) -> T:
    """Normalises each channel of `[n, c, ...]`, by these statistics or by those of the batch."""
    return fill(kernels.batch_norm, (x, weight, bias, mean, variance, eps), out, x)


def cross_entropy(logits: T, targets: Array, *, out: T | None = None) -> T:
    """The loss of each row. A target that is out of range, such as -100, gives 0."""
    return fill(kernels.cross_entropy, (logits, targets), out, logits, lambda: targets.shape)


def mm(a: T, b: Array, *, out: T | None = None) -> T:
    """The product of `[..., k]` and `[k, n]`."""
    return fill(kernels.mm, (a, b), out, a, lambda: with_last(a, b.shape[-1]))


def mm_split_k(a: T, b: Array, *, out: T | None = None) -> T:
    """`mm`, with each program taking a range of K."""
    return fill(kernels.mm_split_k, (a, b), out, a, lambda: with_last(a, b.shape[-1]))


def bmm(a: T, b: Array, *, out: T | None = None) -> T:
    """The products of `[..., m, k]` and `[..., k, n]`."""
    return fill(kernels.bmm, (a, b), out, a, lambda: with_last(a, b.shape[-1]))


def addmm(
    input: Array, a: T, b: Array, beta: float = 1.0, alpha: float = 1.0, *, out: T | None = None
) -> T:
    """`beta input + alpha a b`."""
    return fill(
        kernels.addmm, (input, a, b, beta, alpha), out, a, lambda: with_last(a, b.shape[-1])
    )


def linear(x: T, weight: Array, bias: Array | None = None, *, out: T | None = None) -> T:
    """`x weight^T + bias`."""
    return fill(kernels.linear, (x, weight, bias), out, x, lambda: with_last(x, weight.shape[0]))


def gated_mlp(x: T, weight: Array, *, out: T | None = None) -> T:
    """`silu(x g^T) * (x u^T)`, for a `weight` of `[2 n, k]` with `g` first."""
    return fill(kernels.gated_mlp, (x, weight), out, x, lambda: with_last(x, weight.shape[0] // 2))


def linear_int4(
    x: T, weight: Array, scales: Array, zero_points: Array | None = None, *, out: T | None = None
) -> T:
    """`x w^T`, with `w = (code - zero) * scale` and two codes in each byte of `weight`."""
    inputs = (x, weight, scales, zero_points)
    return fill(kernels.linear_int4, inputs, out, x, lambda: with_last(x, weight.shape[0]))


def _each_axis(lengths: Shape, *settings: Pair | Shape) -> Iterator[tuple[int, ...]]:
    spread = ([own] * len(lengths) if isinstance(own, int) else own for own in settings)
    return zip(lengths, *spread, strict=True)


def _windows(axis: tuple[int, ...], ceil_mode: bool = False) -> int:
    length, size, stride, padding, dilation = axis
    slack = length + 2 * padding - (size - 1) * dilation - 1
    if not ceil_mode:
        return slack // stride + 1
    # No window may start in the padding at the end.
    return min((slack + stride - 1) // stride + 1, (length + padding + stride - 1) // stride)


def _convolved(x: Array, weight: Array, *settings: Pair) -> Shape:
    axes = _each_axis(x.shape[2:], weight.shape[2:], *settings)
    return (x.shape[0], weight.shape[0], *(_windows(axis) for axis in axes))


def _pooled(
    x: Array, size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> Shape:
    axes = _each_axis(x.shape[-2:], size, size if stride is None else stride, padding, dilation)
    return (*x.shape[:-2], *(_windows(axis, ceil_mode) for axis in axes))


def conv1d(
    x: T,
    weight: Array,
    bias: Array | None = None,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    *,
    out: T | None = None,
) -> T:
    """As in PyTorch."""
    inputs = (x, weight, bias, stride, padding, dilation, groups)
    return fill(
        kernels.conv1d, inputs, out, x, lambda: _convolved(x, weight, stride, padding, dilation)
    )


def conv2d(
    x: T,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    out: T | None = None,
) -> T:
    """As in PyTorch. It is fastest for tensors that are channels-last in memory."""
    inputs = (x, weight, bias, stride, padding, dilation, groups)
    return fill(
        kernels.conv2d, inputs, out, x, lambda: _convolved(x, weight, stride, padding, dilation)
    )


def max_pool2d(
    x: T,
    size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    *,
    out: T | None = None,
) -> T:
    """The largest value of each window of the last two dimensions."""
    inputs = (x, size, stride, padding, dilation, ceil_mode)
    return fill(kernels.max_pool2d, inputs, out, x, lambda: _pooled(*inputs))


def avg_pool2d(
    x: T,
    size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    *,
    out: T | None = None,
) -> T:
    """The mean of each window of the last two dimensions, in which padding counts."""
    inputs = (x, size, stride, padding, 1, ceil_mode)
    return fill(kernels.avg_pool2d, inputs, out, x, lambda: _pooled(*inputs))


def _resized(x: Array, size: Pair) -> Shape:
    return (*x.shape[:-2], *(own for _, own in _each_axis(x.shape[-2:], size)))


def adaptive_max_pool2d(x: T, size: Pair, *, out: T | None = None) -> T:
    """`max_pool2d` to any size, with PyTorch's windows."""
    return fill(kernels.adaptive_max_pool2d, (x, size), out, x, lambda: _resized(x, size))


def adaptive_avg_pool2d(x: T, size: Pair, *, out: T | None = None) -> T:
    """`avg_pool2d` to any size, with PyTorch's windows."""
    return fill(kernels.adaptive_avg_pool2d, (x, size), out, x, lambda: _resized(x, size))
