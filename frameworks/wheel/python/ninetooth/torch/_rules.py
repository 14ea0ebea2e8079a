"""The gradients that ninetooth's own kernels compute."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from .._launch import Array, T, launch
from .._native import empty, fusions
from . import _eager
from ._extensions import gradient_operator, vjp_rule
from ._library import Backward, Rule, operator

Gradients = tuple[Tensor | None, ...]

#: The operators, which are all there by the time that a rule runs.
ours = torch.ops.ninetooth

RULES: dict[str, Rule] = {}

_GATED = {
    name: getattr(fusions, name).vjp([True, True]) for name in ("swiglu", "geglu", "geglu_tanh")
}
_softmax_backward = gradient_operator(fusions.softmax_backward, "ninetooth")
_log_softmax_backward = gradient_operator(fusions.log_softmax_backward, "ninetooth")
_cross_entropy_backward = gradient_operator(fusions.cross_entropy_backward, "ninetooth")
_layer_norm = vjp_rule(fusions.layer_norm, "ninetooth")

for _name in ("rms_norm", "silu", "gelu", "gelu_quick"):
    RULES[_name] = vjp_rule(getattr(fusions, _name), "ninetooth")
RULES["gelu_new"] = RULES["gelu_fast"] = vjp_rule(fusions.gelu_tanh, "ninetooth")


def rule(
    *names: str, **saves: Any
) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
    def add(gradients: Callable[..., Gradients]) -> Callable[..., Gradients]:
        RULES.update(dict.fromkeys(names, Rule(gradients, **saves)))
        return gradients

    return add


@rule("softmax", saves_inputs=False, saves_outputs=True)
def _softmax(backward: Backward) -> Gradients:
    return tuple(_softmax_backward(backward.saved[0], backward.seed))


@rule("log_softmax")
def _log_softmax(backward: Backward, x: Tensor) -> Gradients:
    return tuple(_log_softmax_backward(x, backward.seed))


@rule("cross_entropy")
def _cross_entropy(backward: Backward, logits: Tensor, targets: Tensor) -> Gradients:
    return tuple(_cross_entropy_backward(logits, targets, backward.seed))


@rule("layer_norm")
def _layer_norm_with_options(
    backward: Backward, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Gradients:
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    # No gradient depends on the values of the bias.
    return cast(
        Gradients,
        tuple(_layer_norm.gradients(backward, x, weight, weight if bias is None else bias, eps)),
    )


@operator
def gated_backward(x: T, dy: Array, formula: str, gate: int) -> T:
    """The gradient of a gated activation, whose gate is half 0 or half 1 of `x`."""

    def halves(whole: Any) -> list[Tensor]:
        width = whole.shape[-1] // 2
        return [whole.narrow(-1, half * width, width) for half in (gate, 1 - gate)]

    dx = empty(x, x.shape)
    launch(lambda: _GATED[formula](*halves(x), [dy], out=halves(dx)))
    return dx


def _gated(formula: str, gate: int = 0) -> Rule:
    return Rule(lambda backward, x: (gated_backward(x, backward.seed, formula, gate),))


RULES["silu_and_mul"] = _gated("swiglu")
RULES["mul_and_silu"] = _gated("swiglu", gate=1)
RULES["gelu_and_mul"] = _gated("geglu")
RULES["gelu_tanh_and_mul"] = _gated("geglu_tanh")


@rule("mm", "mm_split_k")
def _mm(backward: Backward, a: Tensor, b: Tensor) -> Gradients:
    rows = math.prod(a.shape[:-1])
    a, dy = a.reshape(rows, b.shape[0]), backward.seed.reshape(rows, b.shape[1])
    return (
        ours.mm(backward.seed, b.T) if backward.needs[0] else None,
        ours.mm(a.T, dy) if backward.needs[1] else None,
    )


@rule("bmm")
def _bmm(backward: Backward, a: Tensor, b: Tensor) -> Gradients:
    return (
        ours.bmm(backward.seed, b.mT) if backward.needs[0] else None,
        ours.bmm(a.mT, backward.seed) if backward.needs[1] else None,
    )


@rule("linear")
def _linear(backward: Backward, x: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
    rows = math.prod(x.shape[:-1])
    x, dy = x.reshape(rows, weight.shape[1]), backward.seed.reshape(rows, weight.shape[0])
    return (
        ours.mm(backward.seed, weight) if backward.needs[0] else None,
        ours.mm(dy.T, x) if backward.needs[1] else None,
        ours.sum(dy, 0) if backward.needs[2] else None,
    )


@rule("embedding")
def _embedding(backward: Backward, weight: Tensor, ids: Tensor) -> Gradients:
    d_weight = weight.new_zeros(
        weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32)
    )
    ours.embedding_backward(ids, backward.seed, d_weight)
    return (d_weight.to(weight.dtype),)


RULES["dropout"] = Rule(lambda backward, _, *settings: (ours.dropout(backward.seed, *settings),))
RULES["fast_dropout"] = Rule(
    lambda backward, _, *settings: (ours.fast_dropout(backward.seed, *settings),)
)


@rule("rotate")
def _rotate(
    backward: Backward, x: Tensor, sin: Tensor, cos: Tensor, interleaved: bool, inverse: bool
) -> Gradients:
    if any(backward.needs[1:]):
        return _eager.gradients(_eager.rotate, backward, x, sin, cos, interleaved, inverse)
    return (ours.rotate(backward.seed, sin, cos, interleaved, not inverse),)


def _rope(interleaved: bool) -> Rule:
    def gradients(backward: Backward, x: Tensor, sin: Tensor, cos: Tensor) -> Gradients:
        with torch.enable_grad():
            sin, cos = sin.unsqueeze(1), cos.unsqueeze(1)
        dx, *tables = _rotate(backward, x, sin, cos, interleaved, False)
        return (dx, *(None if table is None else table.squeeze(1) for table in tables[:2]))

    return Rule(gradients)


RULES["rope"] = _rope(interleaved=False)
RULES["rope_interleaved"] = _rope(interleaved=True)


@rule("attention_with_lse", saves_outputs=True, differentiable=1)
def _attention_with_lse(
    backward: Backward, q: Tensor, k: Tensor, v: Tensor, *settings: object
) -> Gradients:
    return tuple(ours.attention_backward(q, k, v, *backward.saved, backward.seed, *settings))


@rule("attention")
def _attention(
    backward: Backward, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: object
) -> Gradients:
    if mask is not None:
        return _eager.gradients(_eager.attention, backward, q, k, v, mask, *settings)
    backward.saved = ours.attention_with_lse(q, k, v, *settings)
    return _attention_with_lse(backward, q, k, v, *settings)


@rule("jagged_attention_with_lse", saves_outputs=True, differentiable=1)
def _jagged_attention_with_lse(
    backward: Backward, q: Tensor, k: Tensor, v: Tensor, *rest: object
) -> Gradients:
    # The rows of no sequence keep these zeros.
    gradients = [x.new_zeros(x.shape) for x in (q, k, v)]
    ours.jagged_attention_backward.out(
        q, k, v, *backward.saved, backward.seed, *rest, out=gradients
    )
    return tuple(gradients)


@rule("jagged_attention")
def _jagged_attention(backward: Backward, *inputs: Any) -> Gradients:
    backward.saved = ours.jagged_attention_with_lse(*inputs)
    return _jagged_attention_with_lse(backward, *inputs)
