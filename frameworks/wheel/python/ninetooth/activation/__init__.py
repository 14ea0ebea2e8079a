"""A drop-in for `kernels-community/activation`, with the roundings of eager PyTorch on a GPU.

Each function fills `out` and gives it back. A gated one takes `[..., 2 d]`, and fills `[..., d]`.
"""

from typing import Protocol

from torch import Tensor

from . import layers
from ._ops import ops

__all__ = [
    "fatrelu_and_mul",
    "gelu",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "layers",
    "mul_and_silu",
    "ops",
    "silu",
    "silu_and_mul",
]


class _Function(Protocol):
    def __call__(self, out: Tensor, x: Tensor) -> Tensor: ...


def _function(name: str) -> _Function:
    operator = getattr(ops, name).default

    def function(out: Tensor, x: Tensor) -> Tensor:
        operator(out, x)
        return out

    function.__name__ = function.__qualname__ = name
    return function


silu_and_mul = _function("silu_and_mul")
mul_and_silu = _function("mul_and_silu")
gelu_and_mul = _function("gelu_and_mul")
gelu_tanh_and_mul = _function("gelu_tanh_and_mul")
gelu_fast = _function("gelu_fast")
gelu_new = _function("gelu_new")
gelu_quick = _function("gelu_quick")
gelu_tanh = _function("gelu_tanh")
gelu = _function("gelu")
silu = _function("silu")


def fatrelu_and_mul(out: Tensor, x: Tensor, threshold: float = 0.0) -> Tensor:
    ops.fatrelu_and_mul(out, x, threshold)
    return out
