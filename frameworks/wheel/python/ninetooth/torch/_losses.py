"""A loss whose gradients come with its forward pass."""

from typing import Any

import torch
from torch import Tensor

from .._native import kernels


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        d_weight = weight.new_zeros(weight.shape)
        losses, dx = torch.ops.ninetooth.linear_cross_entropy(x, weight, targets, d_weight)
        ctx.save_for_backward(dx, d_weight)
        return torch.sum(losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor, Tensor, None]:
        dx, d_weight = ctx.saved_tensors
        if torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph():
            return dx * seed, d_weight * seed, None
        # A copy would be as large as the weight.
        for gradient in (dx, d_weight):
            kernels.rescale(seed, gradient)
        return dx, d_weight, None


def linear_cross_entropy_sum(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `x weight^T`, for an `x` of `[tokens, hidden]`.

    It never holds all the logits. A target that is out of range, such as -100, adds nothing.
    """
    loss: Tensor = _LinearCrossEntropy.apply(x, weight, targets)  # type: ignore[no-untyped-call]
    return loss
