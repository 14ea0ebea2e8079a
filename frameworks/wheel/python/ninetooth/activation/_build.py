"""Where the kernels are, and the name of their `torch.ops`. A build for `kernels` has its own."""

from .._native import activation as kernels

__all__ = ["NAMESPACE", "kernels"]

NAMESPACE = "ninetooth_activation"
