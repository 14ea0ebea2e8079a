"""Puts ninetooth's operators into a model of transformers."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from . import torch as ours

__all__ = ["patch"]

Model = TypeVar("Model", bound=nn.Module)

#: The architectures whose layers are Llama's.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
#: The parameters of a causal model's `forward` that come before `labels`.
LEADING_PARAMETERS = 5


def patch(model: Model, fused_loss: bool = True) -> Model:
    """Replaces the norms, rope, MLP activation and loss of this one model, and gives it back.

    Its parameters and its state dict stay as they are. With `fused_loss`, a model in training mode
    that is given `labels` never holds all its logits, and gives `None` for them.
    """
    config = getattr(model, "config", None)
    model_type = getattr(config, "model_type", None)
    if model_type not in MODEL_TYPES:
        raise ValueError(f"patch: `model` is of the type {model_type!r}, not one of {MODEL_TYPES}")
    for module in model.modules():
        name, original = type(module).__name__, type(module).forward
        if not type(module).__module__.startswith(f"transformers.models.{model_type}."):
            continue
        if name.endswith("RMSNorm"):
            _replace_forward(module, _rms_norm)
        elif name.endswith("MLP") and getattr(config, "hidden_act", None) in ("silu", "swish"):
            _replace_forward(module, _mlp)
        elif name.endswith("Attention"):
            _replace_forward(module, _with_our_rope(original))
        elif name.endswith("ForCausalLM"):
            module.loss_function = _loss  # type: ignore[assignment]
            _replace_forward(module, _causal_model if fused_loss else original)
    return model


def _replace_forward(module: nn.Module, forward: Callable[..., object]) -> None:
    # The Trainer reads the signature, to choose the columns of a data set.
    @functools.wraps(type(module).forward)
    def wrapper(self: nn.Module, *arguments: object, **named: object) -> object:
        return forward(self, *arguments, **named)

    # accelerate's hooks, as for a `device_map`, wrap the method that they found.
    slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    setattr(module, slot, types.MethodType(wrapper, module))


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
    return ours.rms_norm(hidden_states.to(dtype), self.weight.to(dtype), self.variance_epsilon)


def _mlp(self: Any, x: Tensor) -> object:
    return self.down_proj(ours.swiglu(self.gate_proj(x), self.up_proj(x)))


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`q` and `k` are `[batch, heads, seq, dim]`, with the heads of a token together in memory."""
    # transformers repeats each table for the second half of a head.
    cos, sin = (table[:, :, None, : table.shape[-1] // 2] for table in (cos, sin))
    q, k = (ours.rotate(x.transpose(1, 2), sin, cos).transpose(1, 2) for x in (q, k))
    return q, k


@functools.cache
def _with_our_rope(forward: Any) -> Callable[..., object]:
    """The same code with another value for one global name, so that other models keep theirs."""
    if "apply_rotary_pos_emb" not in forward.__code__.co_names:
        raise RuntimeError(
            f"patch: {forward.__qualname__} of this transformers has no rope to replace"
        )
    names = {**forward.__globals__, "apply_rotary_pos_emb": _rope}
    copy = types.FunctionType(
        forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _mean_loss(
    total: Callable[[Tensor], Tensor],
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """`total` sums the losses for each token's target, which is negative if it has none."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    counts = shift_labels != ignore_index
    loss = total(torch.where(counts, shift_labels, -1).flatten())
    count = counts.sum() if num_items_in_batch is None else num_items_in_batch
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _loss(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
    rows = logits.float().reshape(-1, vocab_size)
    return _mean_loss(
        lambda targets: ours.cross_entropy(rows, targets.to(rows.device)).sum(), labels, **options
    )


def _causal_model(self: Any, *arguments: object, **named: Any) -> object:
    head = self.lm_head
    is_plain = type(head) is nn.Linear and head.bias is None
    is_usual = len(arguments) <= LEADING_PARAMETERS and isinstance(
        named.get("logits_to_keep", 0), int
    )
    if not (
        self.training and named.get("labels") is not None and is_plain and is_usual
    ) or named.get("logits_to_keep"):
        return type(self).forward(self, *arguments, **named)
    labels = named.pop("labels")
    named.pop("logits_to_keep", None)
    as_dict = named.pop("return_dict", None)
    outputs = self.model(*arguments, **named, return_dict=True)
    x, weight = outputs.last_hidden_state.flatten(0, -2).to(head.weight.device), head.weight
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype

    def total(targets: Tensor) -> Tensor:
        return ours.linear_cross_entropy_sum(x.to(dtype), weight.to(dtype), targets.to(x.device))

    result = CausalLMOutputWithPast(
        loss=_mean_loss(total, labels, **named),  # type: ignore[arg-type]
        past_key_values=outputs.past_key_values,
        hidden_states=outputs.hidden_states,
        attentions=outputs.attentions,
    )
    return (
        result if (self.config.return_dict if as_dict is None else as_dict) else result.to_tuple()
    )
