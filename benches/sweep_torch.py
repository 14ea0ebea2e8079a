"""Each operator in eager PyTorch, for sweep.py."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import peers
import torch
import torch.nn.functional as F
from torch import Tensor

Row = dict[str, Any]
Array = Any
Run = Callable[..., Any]

NAME = f"eager PyTorch {torch.__version__}"
ROUNDS = peers.ROUNDS
FLAGS: list[str] = []
DEVICE = "cuda"

EPS = 1e-5
DTYPES = peers.DTYPES | {
    "f64": torch.float64,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
}

torch.backends.cudnn.benchmark = True
# ninetooth keeps every bit of an f32.
torch.backends.cudnn.allow_tf32 = False


def gated(combine: Run) -> Run:
    return lambda x: combine(*x.chunk(2, -1))


def silu_and_mul_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    values = PEERS["silu_and_mul"](x)
    scales = values.abs().amax(-1).float().clamp(min=1 / 512) / 448
    scaled = values / scales[..., None]
    # Results are checked in f32, against values that have not been rounded.
    return scaled if x.dtype == torch.float32 else scaled.to(torch.float8_e4m3fn), scales


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    residual = x + residual
    return rms_norm(residual, weight), residual


def rope_interleaved(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    a, b = x[..., ::2], x[..., 1::2]
    sin, cos = sin[:, None], cos[:, None]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def linear_int4(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    levels = torch.stack((packed & 15, packed >> 4), -1).reshape(*scales.shape, -1)
    return F.linear(x, ((levels.to(x.dtype) - 8) * scales[..., None]).flatten(1))


def jagged_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, _: Tensor) -> Tensor:
    """For sequences of one length, since a graph cannot read the offsets."""
    batched = (x.unflatten(0, (len(offsets) - 1, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*batched).transpose(1, 2).flatten(0, 1)


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, _: Tensor) -> Tensor:
    """For sequences that fill their pages."""
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v).flatten(1, 2)


def kv_cache_append(
    keys: Tensor, values: Tensor, slots: Tensor, key_cache: Tensor, value_cache: Tensor
) -> tuple[Tensor, Tensor]:
    return key_cache.index_copy_(0, slots, keys), value_cache.index_copy_(0, slots, values)


def row_major_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


# The operators that are functions of `torch` or of `torch.nn.functional`, by the same name.
IN_TORCH = """neg abs sign relu floor ceil round sqrt rsqrt exp expm1 log log1p sin cos tanh erf
    sigmoid add sub mul div pow minimum maximum eq ne lt le gt ge argmax argmin mean prod var
    logsumexp tan asin acos atan atan2 sinh cosh asinh acosh atanh clamp topk mm bmm addmm"""
IN_FUNCTIONAL = "silu gelu dropout conv1d conv2d linear"

# Each takes the operator's inputs, and then the workload's settings by name.
PEERS: dict[str, Run] = {
    **{name: getattr(torch, name) for name in IN_TORCH.split()},
    **{name: getattr(F, name) for name in IN_FUNCTIONAL.split()},
    "fast_dropout": F.dropout,
    "recip": torch.reciprocal,
    "rem": torch.fmod,
    "bitand": torch.bitwise_and,
    "bitor": torch.bitwise_or,
    "bitxor": torch.bitwise_xor,
    "is_nan": torch.isnan,
    "select": torch.where,
    "copy": row_major_copy,
    "transpose": lambda x: row_major_copy(x.mT),
    "cast": lambda x, dtype: x.to(DTYPES[dtype]),
    "silu_and_mul": gated(lambda gate, up: F.silu(gate) * up),
    "mul_and_silu": gated(lambda gate, up: gate * F.silu(up)),
    "gelu_and_mul": gated(lambda gate, up: F.gelu(gate) * up),
    "gelu_tanh_and_mul": gated(lambda gate, up: peers.gelu_tanh(gate) * up),
    "fatrelu_and_mul": gated(lambda gate, up: F.threshold(gate, 0.5, 0.0) * up),
    "silu_and_mul_fp8": silu_and_mul_fp8,
    "gelu_new": peers.gelu_tanh,
    "gelu_fast": peers.gelu_tanh,
    "gelu_quick": peers.UNARY["gelu_quick"],
    "sum": lambda x, dim=None: x.sum(dim, dtype=x.dtype),
    "max": lambda x, dim=(): x.amax(dim),
    "min": lambda x, dim=(): x.amin(dim),
    "sort": lambda x: x.sort().values,
    "argsort": functools.partial(torch.argsort, stable=True),
    "cumsum": lambda x, dim=-1: x.cumsum(dim, dtype=x.dtype),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cross_entropy": functools.partial(F.cross_entropy, reduction="none"),
    "rms_norm": rms_norm,
    "fused_add_rms_norm": fused_add_rms_norm,
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
    "group_norm": lambda x, weight, bias, groups=1: F.group_norm(x, groups, weight, bias),
    "instance_norm": lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias),
    "batch_norm": lambda x, weight, bias, mean, var: F.batch_norm(x, mean, var, weight, bias),
    "max_pool2d": functools.partial(F.max_pool2d, kernel_size=2),
    "avg_pool2d": functools.partial(F.avg_pool2d, kernel_size=2),
    "adaptive_max_pool2d": lambda x, output_size=1: F.adaptive_max_pool2d(x, output_size),
    "adaptive_avg_pool2d": lambda x, output_size=1: F.adaptive_avg_pool2d(x, output_size),
    "rope": peers.rope,
    "rope_interleaved": rope_interleaved,
    "embedding": lambda weight, ids: F.embedding(ids, weight),
    "gather": lambda x, indices: x.gather(-1, indices),
    "scatter": lambda source, indices, target: target.scatter_(-1, indices, source),
    "index_add": lambda source, indices, target: target.index_add_(0, indices, source),
    # `torch.bincount` reads the largest id on the host, which a graph cannot do.
    "bincount": lambda ids, weights, bins: weights.new_zeros(bins).index_add_(0, ids, weights),
    "concat": lambda *parts, dim=0: torch.cat(parts, dim),
    "kv_cache_append": kv_cache_append,
    "mm_split_k": torch.mm,
    "gated_mlp": lambda x, weight: PEERS["silu_and_mul"](F.linear(x, weight)),
    "linear_int4": linear_int4,
    "attention": F.scaled_dot_product_attention,
    "causal_attention": functools.partial(F.scaled_dot_product_attention, is_causal=True),
    "jagged_attention": jagged_attention,
    "decode_attention": decode_attention,
}


def on_device(inputs: list[Array], float_type: torch.dtype) -> list[Tensor]:
    """Copies with the same strides."""
    tensors = map(torch.from_numpy, inputs)
    return [x.to(DEVICE, float_type if x.is_floating_point() else None, copy=True) for x in tensors]


def outputs_of(workload: Row, tensors: list[Tensor]) -> list[Tensor]:
    outputs = PEERS[workload["op"]](*tensors, **workload.get("set", {}))
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def expected(workload: Row, inputs: list[Array]) -> list[Array]:
    wide = torch.float64 if workload["dtype"] in ("f32", "f64") else torch.float32
    outputs = outputs_of(workload, on_device(inputs, wide))
    return [(x.to(wide) if x.is_floating_point() else x).cpu().numpy() for x in outputs]


def timer(workload: Row, inputs: list[Array]) -> Callable[[], float]:
    first = on_device(inputs, DTYPES[workload["dtype"]])
    moved = sum(tensor.nbytes for tensor in first + outputs_of(workload, first))
    count = min(32, max(2, math.ceil(peers.ROTATION_BYTES / moved)))
    sets = [[tensor.clone() for tensor in first] for _ in range(count)]
    run = functools.partial(PEERS[workload["op"]], **workload.get("set", {}))
    return functools.partial(peers.microseconds, run, sets)


def summarise(times: Iterable[float]) -> float:
    return statistics.median(times)
