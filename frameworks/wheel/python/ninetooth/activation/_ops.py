"""The kernels as `torch.ops`. This folder also stands alone, so it uses nothing else of ours."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._build import NAMESPACE, kernels

NAMES = """silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul fatrelu_and_mul gelu_fast
    gelu_new gelu_quick gelu_tanh gelu silu""".split()

_library = torch.library.Library(NAMESPACE, "DEF")


def _without_gradient(kernel: Callable[..., object]) -> Callable[..., None]:
    """The original takes tensors that need a gradient, and gives them none."""

    def launch(out: Tensor, x: Tensor, *settings: float) -> None:
        if x.requires_grad or out.requires_grad:
            out, x = out.detach(), x.detach()
        kernel(out, x, *settings)

    return launch


for _name in NAMES:
    _threshold = ", float threshold" if _name == "fatrelu_and_mul" else ""
    _library.define(
        f"{_name}(Tensor(a!) out, Tensor input{_threshold}) -> ()",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    _library.impl(_name, _without_gradient(getattr(kernels, _name)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{_name}", lambda *_: None, lib=_library)

ops = getattr(torch.ops, NAMESPACE)
