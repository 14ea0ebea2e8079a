"""The operators, on any DLPack tensors with any strides.

Each gives a new tensor of its inputs' framework, or fills `out`. They have no gradients, and
refuse a PyTorch tensor that needs one: see `ninetooth.torch`.
"""

# fmt: off
# ruff: noqa: I001
from ._attention import (
    attention, decode_attention, jagged_attention, kv_cache_append, mla_decode, paged_attention,
    rope, rope_at, rope_interleaved, rope_interleaved_at, rotate,
)
from ._elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitand, bitor, bitxor, ceil, clamp,
    concat, copy, cos, cosh, div, dropout, eq, erf, exp, expm1, fast_dropout, fatrelu_and_mul,
    floor, ge, gelu, gelu_and_mul, gelu_fast, gelu_new, gelu_quick, gelu_tanh_and_mul, gt, is_nan,
    le, log, log1p, log_softmax, lt, maximum, minimum, mul, mul_and_silu, ne, neg, pow, recip, relu,
    rem, round, rsqrt, select, sigmoid, sign, silu, silu_and_mul, silu_and_mul_fp8, sin, sinh,
    softmax, sqrt, sub, tan, tanh, transpose,
)
from ._layers import (
    adaptive_avg_pool2d, adaptive_max_pool2d, addmm, avg_pool2d, batch_norm, bmm, conv1d, conv2d,
    cross_entropy, fused_add_rms_norm, gated_mlp, group_norm, instance_norm, layer_norm, linear,
    linear_int4, max_pool2d, mm, mm_split_k, rms_norm,
)
from ._models import (
    Quantised, causal_conv1d, gated_delta_rule, gated_delta_step, grouped_mm, grouped_mm_fp8,
    grouped_mm_quantised, linear_fp8, linear_quantised, moe, moe_quantised, quantise_fp8, route,
    sample,
)
from ._reductions import (
    argmax, argmin, argsort, bincount, cumsum, embedding, gather, index_add, logsumexp, max, mean,
    min, prod, scatter, sort, sum, topk, var,
)
from ._training import (
    adamw, attention_backward, attention_with_lse, embedding_backward, jagged_attention_backward,
    jagged_attention_with_lse, linear_cross_entropy,
)

__all__ = [
    "Quantised", "abs", "acos", "acosh", "adamw", "adaptive_avg_pool2d", "adaptive_max_pool2d",
    "add", "addmm", "argmax", "argmin", "argsort", "asin", "asinh", "atan", "atan2", "atanh",
    "attention", "attention_backward", "attention_with_lse", "avg_pool2d", "batch_norm", "bincount",
    "bitand", "bitor", "bitxor", "bmm", "causal_conv1d", "ceil", "clamp", "concat", "conv1d",
    "conv2d", "copy", "cos", "cosh", "cross_entropy", "cumsum", "decode_attention", "div",
    "dropout", "embedding", "embedding_backward", "eq", "erf", "exp", "expm1", "fast_dropout",
    "fatrelu_and_mul", "floor", "fused_add_rms_norm", "gated_delta_rule", "gated_delta_step",
    "gated_mlp", "gather", "ge", "gelu", "gelu_and_mul", "gelu_fast", "gelu_new", "gelu_quick",
    "gelu_tanh_and_mul", "group_norm", "grouped_mm", "grouped_mm_fp8", "grouped_mm_quantised", "gt",
    "index_add", "instance_norm", "is_nan", "jagged_attention", "jagged_attention_backward",
    "jagged_attention_with_lse", "kv_cache_append", "layer_norm", "le", "linear",
    "linear_cross_entropy", "linear_fp8", "linear_int4", "linear_quantised", "log", "log1p",
    "log_softmax", "logsumexp", "lt", "max", "max_pool2d", "maximum", "mean", "min", "minimum",
    "mla_decode", "mm", "mm_split_k", "moe", "moe_quantised", "mul", "mul_and_silu", "ne", "neg",
    "paged_attention", "pow", "prod", "quantise_fp8", "recip", "relu", "rem", "rms_norm", "rope",
    "rope_at", "rope_interleaved", "rope_interleaved_at", "rotate", "round", "route", "rsqrt",
    "sample", "scatter", "select", "sigmoid", "sign", "silu", "silu_and_mul", "silu_and_mul_fp8",
    "sin", "sinh", "softmax", "sort", "sqrt", "sub", "sum", "tan", "tanh", "topk", "transpose",
    "var",
]
