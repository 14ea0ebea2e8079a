"""The gradients that are left to PyTorch, which computes the forward pass again for them."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as functional
from torch import Tensor

from ._library import Backward, Rule


def gradients(
    formula: Callable[..., Tensor], backward: Backward, *inputs: object
) -> tuple[Tensor | None, ...]:
    """Those of a formula for the operator's first output."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a view of its own, since one tensor may be several inputs.
        varied = {
            place: x.view_as(x) if is_recorded else x.detach().requires_grad_()
            for place, (x, needed) in enumerate(zip(inputs, backward.needs, strict=False))
            if needed and isinstance(x, Tensor)
        }
        result = formula(*(varied.get(place, x) for place, x in enumerate(inputs)))
    found = torch.autograd.grad(
        result, list(varied.values()), backward.seed, create_graph=is_recorded
    )
    by_place = dict(zip(varied, found, strict=True))
    return tuple(by_place.get(place) for place in range(len(inputs)))


def rotate(x: Tensor, sin: Tensor, cos: Tensor, interleaved: bool, inverse: bool) -> Tensor:
    dim, sizes = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = torch.unflatten(x, -1, sizes).unbind(dim)
    sin = -sin if inverse else sin
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim).flatten(-2).to(x.dtype)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, causal: bool, scale: float | None
) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if causal:
        is_seen = q.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
        mask = torch.where(is_seen, mask, -torch.inf)
    mask = mask.expand(*q.shape[:3], keys)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def _fatrelu_and_mul(x: Tensor, threshold: float) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.threshold(gate, threshold, 0.0) * up


def _gated_mlp(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gate) * up


def _batch_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if mean is None or variance is None:
        return functional.batch_norm(x, None, None, weight, bias, training=True, eps=eps)
    # PyTorch's own gives no gradients for the statistics.
    normalised = (x.movedim(1, -1) - mean) * (variance + eps).rsqrt()
    scaled = normalised if weight is None else normalised * weight
    return (scaled if bias is None else scaled + bias).movedim(-1, 1)


def _gather(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    is_inside = (indices >= 0) & (indices < x.shape[dim])
    return torch.where(is_inside, x.gather(dim, indices.long() * is_inside), 0)


def _sort(x: Tensor, dim: int, descending: bool) -> Tensor:
    return x.sort(dim=dim, descending=descending, stable=True).values


def _of_all(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim: reduce(x.flatten(), 0) if dim is None else reduce(x, dim)


def _concat(backward: Backward, parts: list[Tensor], dim: int) -> tuple[list[Tensor]]:
    return (list(torch.split(backward.seed, [part.shape[dim] for part in parts], dim)),)


_SAME_NAMES = """neg abs sign relu floor ceil round sqrt rsqrt exp expm1 log log1p erf sigmoid sin
    cos tan asin acos atan sinh cosh tanh asinh acosh atanh add sub mul div pow atan2 minimum
    maximum cumsum conv1d conv2d""".split()

FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAMES},
    **{name: _of_all(getattr(torch, name)) for name in ("sum", "prod", "mean", "logsumexp")},
    "max": _of_all(torch.amax),
    "min": _of_all(torch.amin),
    "var": lambda x, dim, correction: torch.var(x, dim, correction=correction),
    "recip": torch.reciprocal,
    "rem": torch.fmod,
    "clamp": lambda x, low, high: x.clone() if low is None and high is None else x.clamp(low, high),
    "select": torch.where,
    "fatrelu_and_mul": _fatrelu_and_mul,
    "gated_mlp": _gated_mlp,
    "addmm": lambda input, a, b, beta, alpha: beta * input + alpha * (a @ b),
    "group_norm": functional.group_norm,
    "instance_norm": lambda x, weight, bias, eps: functional.group_norm(
        x, x.shape[1], weight, bias, eps
    ),
    "batch_norm": _batch_norm,
    "max_pool2d": functional.max_pool2d,
    "avg_pool2d": functional.avg_pool2d,
    "adaptive_max_pool2d": functional.adaptive_max_pool2d,
    "adaptive_avg_pool2d": functional.adaptive_avg_pool2d,
    "gather": _gather,
    "sort": _sort,
    "topk": lambda x, k, dim, largest: _sort(x, dim, largest).narrow(dim, 0, k),
}

RULES = {name: Rule(functools.partial(gradients, formula)) for name, formula in FORMULAS.items()}
RULES["concat"] = Rule(_concat)
RULES["transpose"] = Rule(lambda backward: (backward.seed.mT,), saves_inputs=False)
RULES["copy"] = Rule(lambda backward, x, _: (backward.seed.to(x.dtype),))
