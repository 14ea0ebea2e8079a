"""The functions as layers. `kernelize` borrows only a `forward`, so that calls no other method."""

from collections.abc import Callable

from torch import Tensor, nn

from ._ops import ops


class _Layer(nn.Module):
    can_torch_compile = True
    has_backward = False


def _gated(operator: Callable[..., None], x: Tensor, *settings: float) -> Tensor:
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    operator(out, x, *settings)
    return out


def _plain(operator: Callable[..., None], x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    operator(out, x)
    return out


class SiluAndMul(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _gated(ops.silu_and_mul, x)


class MulAndSilu(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _gated(ops.mul_and_silu, x)


class GeluAndMul(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _gated(ops.gelu_and_mul, x)


class GeluTanhAndMul(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _gated(ops.gelu_tanh_and_mul, x)


class FastGELU(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _plain(ops.gelu_fast, x)


class NewGELU(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _plain(ops.gelu_new, x)


class QuickGELU(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _plain(ops.gelu_quick, x)


class GeluTanh(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _plain(ops.gelu_tanh, x)


class Gelu(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _plain(ops.gelu, x)


class Silu(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _plain(ops.silu, x)


class FatreluAndMul(_Layer):
    def __init__(self, threshold: float = 0.0) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, x: Tensor) -> Tensor:
        return _gated(ops.fatrelu_and_mul, x, self.threshold)
