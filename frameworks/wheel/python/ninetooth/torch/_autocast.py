"""Under `torch.autocast`, an operator converts its tensors to one type, as PyTorch's own do."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ._library import library_of

#: Those that take the type of the autocast.
NARROWED = """mm mm_split_k bmm addmm linear gated_mlp conv1d conv2d attention attention_with_lse
    jagged_attention jagged_attention_with_lse""".split()
#: Those that take the widest type among their tensors.
PROMOTED = """rms_norm layer_norm group_norm instance_norm batch_norm add sub mul div pow minimum
    maximum select""".split()


def _converting(name: str, device: str) -> Callable[..., object]:
    operator = getattr(torch.ops.ninetooth, name).default

    def call(*arguments: object) -> object:
        floats = {
            place: x
            for place, x in enumerate(arguments)
            if isinstance(x, Tensor) and x.is_floating_point()
        }
        types = [x.dtype for x in floats.values()]
        dtype = functools.reduce(torch.promote_types, types, torch.bool)
        if name in NARROWED and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return operator(
                *(
                    floats[place].to(dtype) if place in floats else x
                    for place, x in enumerate(arguments)
                )
            )

    return call


def register() -> None:
    for name in NARROWED + PROMOTED:
        for device in ("cpu", "cuda"):
            library_of("ninetooth").impl(
                name, _converting(name, device), f"Autocast{device.upper()}"
            )
