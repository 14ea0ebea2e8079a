"""The operators of `ninetooth.ops` as `torch.ops.ninetooth`, with gradients and fake kernels.

They work under `torch.compile` and in CUDA graphs. With `out` they have no gradient.
"""

import torch as _torch
from torch import Tensor as _Tensor

from .. import ops as _ops
from .._launch import F as _F
from .._native import fusions as _fusions
from . import _autocast, _eager, _library, _rules
from ._extensions import register as register
from ._losses import linear_cross_entropy_sum as linear_cross_entropy_sum


def _operator(function: _F) -> _F:
    name = function.__name__
    return _library.operator(function, _rules.RULES.get(name) or _eager.RULES.get(name))


abs = _operator(_ops.abs)
acos = _operator(_ops.acos)
acosh = _operator(_ops.acosh)
add = _operator(_ops.add)
asin = _operator(_ops.asin)
asinh = _operator(_ops.asinh)
atan = _operator(_ops.atan)
atan2 = _operator(_ops.atan2)
atanh = _operator(_ops.atanh)
bitand = _operator(_ops.bitand)
bitor = _operator(_ops.bitor)
bitxor = _operator(_ops.bitxor)
ceil = _operator(_ops.ceil)
clamp = _operator(_ops.clamp)
concat = _operator(_ops.concat)
copy = _operator(_ops.copy)
cos = _operator(_ops.cos)
cosh = _operator(_ops.cosh)
div = _operator(_ops.div)
dropout = _operator(_ops.dropout)
eq = _operator(_ops.eq)
erf = _operator(_ops.erf)
exp = _operator(_ops.exp)
expm1 = _operator(_ops.expm1)
fast_dropout = _operator(_ops.fast_dropout)
fatrelu_and_mul = _operator(_ops.fatrelu_and_mul)
floor = _operator(_ops.floor)
ge = _operator(_ops.ge)
gelu = _operator(_ops.gelu)
gelu_and_mul = _operator(_ops.gelu_and_mul)
gelu_fast = _operator(_ops.gelu_fast)
gelu_new = _operator(_ops.gelu_new)
gelu_quick = _operator(_ops.gelu_quick)
gelu_tanh_and_mul = _operator(_ops.gelu_tanh_and_mul)
gt = _operator(_ops.gt)
is_nan = _operator(_ops.is_nan)
le = _operator(_ops.le)
log = _operator(_ops.log)
log1p = _operator(_ops.log1p)
log_softmax = _operator(_ops.log_softmax)
lt = _operator(_ops.lt)
maximum = _operator(_ops.maximum)
minimum = _operator(_ops.minimum)
mul = _operator(_ops.mul)
mul_and_silu = _operator(_ops.mul_and_silu)
ne = _operator(_ops.ne)
neg = _operator(_ops.neg)
pow = _operator(_ops.pow)
recip = _operator(_ops.recip)
relu = _operator(_ops.relu)
rem = _operator(_ops.rem)
round = _operator(_ops.round)
rsqrt = _operator(_ops.rsqrt)
select = _operator(_ops.select)
sigmoid = _operator(_ops.sigmoid)
sign = _operator(_ops.sign)
silu = _operator(_ops.silu)
silu_and_mul = _operator(_ops.silu_and_mul)
silu_and_mul_fp8 = _operator(_ops.silu_and_mul_fp8)
sin = _operator(_ops.sin)
sinh = _operator(_ops.sinh)
softmax = _operator(_ops.softmax)
sqrt = _operator(_ops.sqrt)
sub = _operator(_ops.sub)
tan = _operator(_ops.tan)
tanh = _operator(_ops.tanh)
transpose = _operator(_ops.transpose)
argmax = _operator(_ops.argmax)
argmin = _operator(_ops.argmin)
argsort = _operator(_ops.argsort)
bincount = _operator(_ops.bincount)
cumsum = _operator(_ops.cumsum)
embedding = _operator(_ops.embedding)
gather = _operator(_ops.gather)
index_add = _operator(_ops.index_add)
logsumexp = _operator(_ops.logsumexp)
max = _operator(_ops.max)
mean = _operator(_ops.mean)
min = _operator(_ops.min)
prod = _operator(_ops.prod)
scatter = _operator(_ops.scatter)
sort = _operator(_ops.sort)
sum = _operator(_ops.sum)
topk = _operator(_ops.topk)
var = _operator(_ops.var)
adaptive_avg_pool2d = _operator(_ops.adaptive_avg_pool2d)
adaptive_max_pool2d = _operator(_ops.adaptive_max_pool2d)
addmm = _operator(_ops.addmm)
avg_pool2d = _operator(_ops.avg_pool2d)
batch_norm = _operator(_ops.batch_norm)
bmm = _operator(_ops.bmm)
conv1d = _operator(_ops.conv1d)
conv2d = _operator(_ops.conv2d)
cross_entropy = _operator(_ops.cross_entropy)
fused_add_rms_norm = _operator(_ops.fused_add_rms_norm)
gated_mlp = _operator(_ops.gated_mlp)
group_norm = _operator(_ops.group_norm)
instance_norm = _operator(_ops.instance_norm)
layer_norm = _operator(_ops.layer_norm)
linear = _operator(_ops.linear)
linear_int4 = _operator(_ops.linear_int4)
max_pool2d = _operator(_ops.max_pool2d)
mm = _operator(_ops.mm)
mm_split_k = _operator(_ops.mm_split_k)
rms_norm = _operator(_ops.rms_norm)
decode_attention = _operator(_ops.decode_attention)
kv_cache_append = _operator(_ops.kv_cache_append)
mla_decode = _operator(_ops.mla_decode)
paged_attention = _operator(_ops.paged_attention)
rope = _operator(_ops.rope)
rope_at = _operator(_ops.rope_at)
rope_interleaved = _operator(_ops.rope_interleaved)
rope_interleaved_at = _operator(_ops.rope_interleaved_at)
rotate = _operator(_ops.rotate)
causal_conv1d = _operator(_ops.causal_conv1d)
gated_delta_rule = _operator(_ops.gated_delta_rule)
gated_delta_step = _operator(_ops.gated_delta_step)
grouped_mm = _operator(_ops.grouped_mm)
grouped_mm_fp8 = _operator(_ops.grouped_mm_fp8)
grouped_mm_quantised = _operator(_ops.grouped_mm_quantised)
linear_fp8 = _operator(_ops.linear_fp8)
linear_quantised = _operator(_ops.linear_quantised)
moe = _operator(_ops.moe)
moe_quantised = _operator(_ops.moe_quantised)
quantise_fp8 = _operator(_ops.quantise_fp8)
route = _operator(_ops.route)
sample = _operator(_ops.sample)
adamw = _operator(_ops.adamw)
attention_backward = _operator(_ops.attention_backward)
attention_with_lse = _operator(_ops.attention_with_lse)
embedding_backward = _operator(_ops.embedding_backward)
jagged_attention_backward = _operator(_ops.jagged_attention_backward)
jagged_attention_with_lse = _operator(_ops.jagged_attention_with_lse)
linear_cross_entropy = _operator(_ops.linear_cross_entropy)

_attention = _operator(_ops.attention)
_jagged_attention = _operator(_ops.jagged_attention)
_swiglu = register(_fusions.swiglu, "ninetooth")
_autocast.register()


def swiglu(gate: _Tensor, up: _Tensor) -> _Tensor:
    """`silu(gate) * up`."""
    result: _Tensor = _swiglu(gate, up)
    return result


def _is_trained(*tensors: object) -> bool:
    return _torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


def attention(
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    mask: _Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: _Tensor | None = None,
) -> _Tensor:
    """As `ops.attention`. In training it keeps the log-sum-exp, which saves a forward pass."""
    if mask is None and out is None and _is_trained(q, k, v):
        return attention_with_lse(q, k, v, causal, scale)[0]
    return _attention(q, k, v, mask, causal, scale, out=out)


def jagged_attention(
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    query_offsets: _Tensor,
    key_offsets: _Tensor,
    most_queries: int,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: _Tensor | None = None,
) -> _Tensor:
    """As `ops.jagged_attention`, likewise."""
    inputs = (q, k, v, query_offsets, key_offsets, most_queries, causal, scale)
    if out is None and _is_trained(q, k, v):
        return jagged_attention_with_lse(*inputs)[0]
    return _jagged_attention(*inputs, out=out)
