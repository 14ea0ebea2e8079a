"""Each operator as a user of NumPy would write it, for sweep.py. `erf` is SciPy's."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf

Row = dict[str, Any]
Array = Any
Run = Callable[..., Any]

NAME = f"NumPy {np.__version__}, one thread"
ROUNDS = 5
FLAGS = ["--small", "--eager", "--threads", "1"]
DEVICE = "cpu"

# As in `ninetooth bench --eager`.
EAGER_SECONDS = 20e-3
BATCH_SECONDS = 200e-6
LEAST_BATCHES = 3

EPS = 1e-5
DTYPES = {"f16": np.float16, "f32": np.float32, "f64": np.float64, "i32": np.int32}
GENERATOR = np.random.default_rng(0)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def halves(x: Array) -> tuple[Array, Array]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def gated(combine: Run) -> Run:
    return lambda x: combine(*halves(x))


def silu_and_mul_fp8(x: Array) -> tuple[Array, Array]:
    """NumPy has no 8-bit floats, so the values are scaled but not rounded."""
    gate, up = halves(x)
    values = silu(gate) * up
    scales = np.maximum(np.abs(values).max(-1), 1 / 512) / 448
    return values / scales[..., None], scales


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def cross_entropy(logits: Array, targets: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(targets)), targets]


def rms_norm(x: Array, weight: Array) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight


def fused_add_rms_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    residual = x + residual
    return rms_norm(residual, weight), residual


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return rms_norm(x - x.mean(-1, keepdims=True), weight) + bias


def per_channel(x: Array, weight: Array, bias: Array) -> Array:
    return x * weight[:, None, None] + bias[:, None, None]


def group_norm(x: Array, weight: Array, bias: Array, groups: int = 1) -> Array:
    rows = x.reshape(len(x), groups, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    normal = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + EPS)
    return per_channel(normal.reshape(x.shape), weight, bias)


def batch_norm(x: Array, weight: Array, bias: Array, mean: Array, variance: Array) -> Array:
    scale = weight / np.sqrt(variance + EPS)
    return per_channel(x, scale, bias - mean * scale)


def logsumexp(x: Array, dim: int) -> Array:
    greatest = x.max(dim, keepdims=True)
    return np.log(np.exp(x - greatest).sum(dim)) + greatest.squeeze(dim)


def topk(x: Array, k: int) -> tuple[Array, Array]:
    best = np.sort(np.argpartition(x, -k)[..., -k:])
    order = np.argsort(-np.take_along_axis(x, best, -1), stable=True)
    indices = np.take_along_axis(best, order, -1)
    return np.take_along_axis(x, indices, -1), indices


def scatter(source: Array, indices: Array, target: Array) -> Array:
    np.put_along_axis(target, indices, source, -1)
    return target


def index_add(source: Array, indices: Array, target: Array) -> Array:
    np.add.at(target, indices, source)
    return target


def rotated(a: Array, b: Array, sin: Array, cos: Array) -> tuple[Array, Array]:
    return a * cos[:, None] - b * sin[:, None], a * sin[:, None] + b * cos[:, None]


def rope_interleaved(x: Array, sin: Array, cos: Array) -> Array:
    return np.stack(rotated(x[..., ::2], x[..., 1::2], sin, cos), -1).reshape(x.shape)


def windows(x: Array, size: tuple[int, int], stride: int, padding: int, fill: float) -> Array:
    """[n, c, h, w] as [n, c, windows down, windows across, window height, window width]."""
    if padding:
        x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    return sliding_window_view(x, size, (2, 3))[:, :, ::stride, ::stride]


def pool(combine: Run, fill: float, average: bool) -> Run:
    """One pass for each position of the window, which is far faster than reducing the windows."""

    def run(x: Array, kernel_size: int = 2, stride: int = 0, padding: int = 0) -> Array:
        view = windows(x, (kernel_size, kernel_size), stride or kernel_size, padding, fill)
        taps = [view[..., i, j] for i in range(kernel_size) for j in range(kernel_size)]
        combined = functools.reduce(combine, taps)
        return combined / len(taps) if average else combined

    return run


def adaptive_pool(reduce: Run) -> Run:
    """For an output size that divides the input's."""

    def run(x: Array, output_size: int = 1) -> Array:
        n, c, h, _ = x.shape
        return reduce(x.reshape(n, c, output_size, h // output_size, output_size, -1), (3, 5))

    return run


def conv2d(x: Array, weight: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array:
    """im2col, and one product for each group."""
    view = windows(x, weight.shape[2:], stride, padding, 0)
    n, _, h, w = view.shape[:4]
    columns = view.transpose(0, 1, 4, 5, 2, 3).reshape(n, groups, -1, h * w)
    return (weight.reshape(groups, len(weight) // groups, -1) @ columns).reshape(n, -1, h, w)


def conv1d(x: Array, weight: Array, padding: int = 0) -> Array:
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding)])
    return conv2d(padded[:, :, None], weight[:, :, None])[:, :, 0]


def linear_int4(x: Array, packed: Array, scales: Array) -> Array:
    levels = np.stack((packed & 15, packed >> 4), -1).reshape(*scales.shape, -1)
    weight = (levels.astype(x.dtype) - 8) * scales[..., None]
    return x @ weight.reshape(len(packed), -1).T


def attention(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT
    if causal:
        scores = np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    return softmax(scores) @ v


def jagged_attention(q: Array, k: Array, v: Array, offsets: Array, _: Array) -> Array:
    sequences = [np.split(x.swapaxes(0, 1), offsets[1:-1], 1) for x in (q, k, v)]
    return np.concatenate(list(map(attention, *sequences)), 1).swapaxes(0, 1)


def decode_attention(q: Array, keys: Array, values: Array, table: Array, lengths: Array) -> Array:
    """For sequences of one length."""
    batch, _, dim = q.shape
    heads = keys.shape[2]
    k, v = (
        cache[table].reshape(batch, -1, heads, dim)[:, : lengths[0]].swapaxes(1, 2)
        for cache in (keys, values)
    )
    return attention(q.reshape(batch, heads, -1, dim), k, v).reshape(q.shape)


def kv_cache_append(
    keys: Array, values: Array, slots: Array, key_cache: Array, value_cache: Array
) -> tuple[Array, Array]:
    key_cache[slots] = keys
    value_cache[slots] = values
    return key_cache, value_cache


def dropout(x: Array, p: float = 0.5) -> Array:
    return x * (GENERATOR.random(x.shape, np.float32) >= p) * (1 / (1 - p))


TRIGONOMETRIC = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"

# Each takes the operator's inputs, and then the workload's settings by name. A ufunc writes to a
# row-major output that is allocated once, as ninetooth does.
PEERS: dict[str, Run] = {
    "neg": np.negative,
    "abs": np.absolute,
    "sign": np.sign,
    "relu": lambda x: np.maximum(x, 0),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "recip": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    **{name: getattr(np, name) for name in TRIGONOMETRIC.split()},
    "is_nan": np.isnan,
    "clamp": np.clip,
    "select": np.where,
    "erf": erf,
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": gelu,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "pow": np.power,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "dropout": dropout,
    "fast_dropout": dropout,
    "copy": lambda x: x.copy(),
    "transpose": lambda x: x.mT.copy(),
    "cast": lambda x, dtype: x.astype(DTYPES[dtype], order="C"),
    "silu_and_mul": gated(lambda gate, up: silu(gate) * up),
    "mul_and_silu": gated(lambda gate, up: gate * silu(up)),
    "gelu_and_mul": gated(lambda gate, up: gelu(gate) * up),
    "gelu_tanh_and_mul": gated(lambda gate, up: gelu_tanh(gate) * up),
    "fatrelu_and_mul": gated(lambda gate, up: gate * (gate > 0.5) * up),
    "silu_and_mul_fp8": silu_and_mul_fp8,
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
    "sum": lambda x, dim=None: x.sum(dim, x.dtype),
    "mean": lambda x, dim=None: x.mean(dim),
    "max": lambda x, dim=None: x.max(dim),
    "argmax": lambda x, dim=None: x.argmax(dim),
    "min": lambda x, dim=None: x.min(dim),
    "argmin": lambda x, dim=None: x.argmin(dim),
    "prod": lambda x, dim=None: x.prod(dim),
    "var": lambda x, dim=None: x.var(dim, ddof=1),
    "logsumexp": logsumexp,
    "sort": np.sort,
    "argsort": lambda x, descending=False: np.argsort(-x if descending else x, stable=True),
    "topk": topk,
    "cumsum": lambda x, dim=-1: x.cumsum(dim, x.dtype),
    "softmax": softmax,
    "log_softmax": log_softmax,
    "cross_entropy": cross_entropy,
    "rms_norm": rms_norm,
    "fused_add_rms_norm": fused_add_rms_norm,
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "instance_norm": lambda x, weight, bias: group_norm(x, weight, bias, len(weight)),
    "batch_norm": batch_norm,
    "rope": lambda x, sin, cos: np.concatenate(rotated(*halves(x), sin, cos), -1),
    "rope_interleaved": rope_interleaved,
    "embedding": lambda weight, ids: weight.take(ids, 0),
    "gather": lambda x, indices: np.take_along_axis(x, indices, -1),
    "scatter": scatter,
    "index_add": index_add,
    "bincount": lambda ids, weights, bins: np.bincount(ids, weights, bins),
    "concat": lambda *parts, dim=0: np.concatenate(parts, dim),
    "kv_cache_append": kv_cache_append,
    "max_pool2d": pool(np.maximum, -math.inf, average=False),
    "avg_pool2d": pool(np.add, 0, average=True),
    "adaptive_max_pool2d": adaptive_pool(np.max),
    "adaptive_avg_pool2d": adaptive_pool(np.mean),
    "conv2d": conv2d,
    "conv1d": conv1d,
    "mm": np.matmul,
    "mm_split_k": np.matmul,
    "bmm": np.matmul,
    "addmm": lambda c, a, b: c + a @ b,
    "linear": lambda x, weight: x @ weight.T,
    "gated_mlp": lambda x, weight: PEERS["silu_and_mul"](x @ weight.T),
    "linear_int4": linear_int4,
    "attention": attention,
    "causal_attention": functools.partial(attention, causal=True),
    "jagged_attention": jagged_attention,
    "decode_attention": decode_attention,
}


def expected(workload: Row, inputs: list[Array]) -> list[Array]:
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
    outputs = PEERS[workload["op"]](*wide, **workload.get("set", {}))
    return [np.asarray(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]


def timer(workload: Row, inputs: list[Array]) -> Callable[[], float]:
    peer = PEERS[workload["op"]]
    call = functools.partial(peer, *map(aligned, inputs), **workload.get("set", {}))
    if isinstance(peer, np.ufunc):
        call = functools.partial(call, out=aligned(call().copy()))
    return functools.partial(microseconds, call)


def aligned(array: Array) -> Array:
    """A copy with the same strides that starts on a cache line, as ninetooth's tensors do."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    offset = -memory.ctypes.data % 64
    copy: Array = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    copy[...] = array
    return copy


def microseconds(call: Run) -> float:
    start = time.perf_counter()
    calls = 1
    times: list[float] = []
    while len(times) < LEAST_BATCHES or time.perf_counter() - start < EAGER_SECONDS:
        batch_start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = time.perf_counter() - batch_start
        times.append(seconds * 1e6 / calls)
        calls *= 2 if seconds < BATCH_SECONDS else 1
    return min(times)


def summarise(times: Iterable[float]) -> float:
    return min(times)
