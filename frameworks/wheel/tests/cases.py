"""A call of each operator, with the same maths in PyTorch."""

import math

import torch
import torch.nn.functional as F
from conftest import DEVICE
from ninetooth.ops import Quantised

#: The name of an operator, a function that gives its arguments, and its reference.
CASES = []
#: The operators whose gradient is an error.
INFERENCE = set()


def case(names, arguments, reference=None, inference=False):
    for name in names.split():
        CASES.append((name, arguments, reference or getattr(torch, name)))
        if inference:
            INFERENCE.add(name)


def normal(*shape):
    """It is not row-major."""
    return torch.randn(shape[::-1], device=DEVICE).permute(*reversed(range(len(shape))))


def fraction(*shape):
    return torch.rand(shape, device=DEVICE) * 0.8 + 0.1


def integers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def gated(function):
    return lambda x, *settings: function(*x.chunk(2, -1), *settings)


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def one():
    return (normal(3, 10),)


def two():
    return normal(3, 1, 5), normal(4, 5)


case(
    "neg abs sign relu floor ceil round exp expm1 erf sigmoid sin cos atan sinh cosh tanh asinh",
    one,
)
case("sqrt rsqrt log log1p tan asin acos atanh", lambda: (fraction(3, 10),))
case("acosh", lambda: (fraction(3, 10) + 1,))
case("recip", one, torch.reciprocal)
case("is_nan", one, torch.isnan)
case("silu", one, F.silu)
case("gelu", one, F.gelu)
case("gelu_new gelu_fast", one, gelu_tanh)
case("gelu_quick", one, lambda x: x * torch.sigmoid(1.702 * x))
case("silu_and_mul", one, gated(lambda g, u: F.silu(g) * u))
case("mul_and_silu", one, gated(lambda g, u: g * F.silu(u)))
case("gelu_and_mul", one, gated(lambda g, u: F.gelu(g) * u))
case("gelu_tanh_and_mul", one, gated(lambda g, u: gelu_tanh(g) * u))
case("fatrelu_and_mul", lambda: (*one(), 0.3), gated(lambda g, u, least: g * (g > least) * u))
case("add sub mul div atan2 minimum maximum eq ne lt le gt ge", two)
case("rem", two, torch.fmod)
case("pow", lambda: (fraction(3, 5), normal(5)))
for name in ("and", "or", "xor"):
    case(
        f"bit{name}",
        lambda: (integers([12, 5]), integers([[10], [3]])),
        getattr(torch, f"bitwise_{name}"),
    )
case("clamp", lambda: (*one(), -0.5, 0.7))
case("clamp", lambda: (integers([1, 9, -4]), None, 3.0), lambda x, *_: x.clamp(max=3))
case("select", lambda: (normal(4, 1) > 0, *two()), torch.where)
case("copy", lambda: (*one(), "float64"), lambda x, _: x.double())
case("transpose", lambda: (normal(2, 3, 5),), lambda x: x.mT)
case("concat", lambda: ([normal(3, 2), normal(3, 5)], -1))

for dim in (None, 0):

    def along(dim=dim):
        return normal(5, 7), dim

    def reduced(function):
        return lambda x, axis: function(x.reshape(-1), 0) if axis is None else function(x, axis)

    for name in ("sum", "prod", "mean", "logsumexp", "argmax", "argmin", "var"):
        case(name, along, reduced(getattr(torch, name)))
    case("max", along, reduced(lambda x, dim: x.max(dim).values))
    case("min", along, reduced(lambda x, dim: x.min(dim).values))
case("cumsum", lambda: (*one(), 1))
case("sort", lambda: (*one(), 0, True), lambda *arguments: torch.sort(*arguments).values)
case("argsort", lambda: (*one(), -1, True))
case("topk", lambda: (*one(), 3), lambda *arguments: tuple(torch.topk(*arguments)))
case(
    "embedding", lambda: (normal(6, 5), integers([[1, 4], [1, 0]])), lambda weight, ids: weight[ids]
)
case(
    "gather",
    lambda: (normal(2, 5), integers([[1, 1], [4, 0]]), 1),
    lambda x, at, dim: x.gather(dim, at),
)
case("bincount", lambda: (integers([1, 3, 1]), 5), lambda ids, bins: ids.bincount(minlength=bins))
case(
    "bincount",
    lambda: (integers([1, 3, 1]), 5, normal(3)),
    lambda ids, bins, weights: weights.new_zeros(bins).index_add(0, ids, weights),
    inference=True,
)

case("softmax", one, lambda x: x.softmax(-1))
case("log_softmax", one, lambda x: x.log_softmax(-1))
case(
    "cross_entropy",
    lambda: (*one(), integers([2, -100, 9])),
    lambda *both: F.cross_entropy(*both, reduction="none"),
)
case(
    "rms_norm",
    lambda: (normal(2, 3, 10), normal(10), 0.1),
    lambda x, w, eps: F.rms_norm(x, [10], w, eps),
)
case(
    "layer_norm",
    lambda: (*one(), normal(10), normal(10), 0.1),
    lambda x, *rest: F.layer_norm(x, [10], *rest),
)
case("layer_norm", one, lambda x: F.layer_norm(x, [10]))
case("group_norm", lambda: (normal(2, 6, 5), 3, normal(6), normal(6)), F.group_norm)
case(
    "instance_norm", lambda: (normal(2, 6, 5), normal(6)), lambda x, w: F.instance_norm(x, weight=w)
)
case("batch_norm", lambda: (normal(4, 3, 5),), lambda x: F.batch_norm(x, None, None, training=True))
case(
    "batch_norm",
    lambda: (normal(4, 3), normal(3), fraction(3), normal(3)),
    lambda x, mean, variance, weight: (x - mean) / (variance + 1e-5).sqrt() * weight,
)
case("mm mm_split_k", lambda: (normal(2, 3, 20), normal(20, 5)), torch.matmul)
case("bmm", lambda: (normal(2, 3, 20), normal(2, 20, 5)))
case(
    "addmm",
    lambda: (normal(5), normal(3, 7), normal(7, 5), 0.5, 2.0),
    lambda c, a, b, *_: 0.5 * c + 2 * a @ b,
)
case("linear", lambda: (normal(2, 3, 7), normal(5, 7), normal(5)), F.linear)
case("linear", lambda: (normal(7), normal(5, 7)), F.linear)
case(
    "gated_mlp",
    lambda: (normal(3, 7), normal(6, 7)),
    lambda x, w: F.silu(x @ w[:3].T) * (x @ w[3:].T),
)
case("conv1d", lambda: (normal(2, 4, 9), normal(6, 2, 3), normal(6), 2, 1, 1, 2), F.conv1d)
case("conv2d", lambda: (normal(2, 3, 9, 8), normal(4, 3, 3, 2), None, (2, 1), 1, (1, 2)), F.conv2d)
case("max_pool2d", lambda: (normal(2, 3, 8, 7), 3, 2, 1, 1, True), F.max_pool2d)
case("avg_pool2d", lambda: (normal(2, 3, 8, 7), (2, 3)), F.avg_pool2d)
case("adaptive_max_pool2d", lambda: (normal(2, 3, 8, 7), 3), F.adaptive_max_pool2d)
case("adaptive_avg_pool2d", lambda: (normal(2, 3, 8, 7), (3, 2)), F.adaptive_avg_pool2d)


def rotated(x, sin, cos, interleaved=False, inverse=False):
    half = x.shape[-1] // 2
    sides = (
        [slice(0, None, 2), slice(1, None, 2)] if interleaved else [slice(half), slice(half, None)]
    )
    pairs = torch.complex(*(x[..., side] for side in sides)) * torch.complex(
        cos, -sin if inverse else sin
    )
    out = torch.empty_like(x)
    out[..., sides[0]], out[..., sides[1]] = pairs.real, pairs.imag
    return out


def tables():
    return normal(5, 4), normal(5, 4)


case("rotate", lambda: (normal(2, 3, 5, 8), *tables(), True, True), rotated)
for name, pairing in (("rope", False), ("rope_interleaved", True)):
    case(
        name,
        lambda: (normal(2, 5, 3, 8), *tables()),
        lambda x, sin, cos, pairing=pairing: rotated(x, sin[:, None], cos[:, None], pairing),
    )
    case(
        f"{name}_at",
        lambda: (normal(2, 3, 8), integers([4, 1]), *tables()),
        lambda x, at, sin, cos, pairing=pairing: rotated(x, sin[at, None], cos[at, None], pairing),
        inference=True,
    )


def scores(q, k, mask=None, causal=False, scale=None):
    products = q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT
    scaled = products * (scale or q.shape[-1] ** -0.5) + (0 if mask is None else mask)
    queries, keys = scaled.shape[-2:]
    is_later = torch.arange(keys) > torch.arange(queries)[:, None] + keys - queries
    return scaled.masked_fill(is_later.to(q.device), -math.inf) if causal else scaled


def attention(q, k, v, *settings):
    return scores(q, k, *settings).softmax(-1) @ v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)


def with_lse(q, k, v, *settings):
    return attention(q, k, v, None, *settings), scores(q, k, None, *settings).logsumexp(-1).detach()


def jagged_with_lse(q, k, v, query_offsets, key_offsets, _, *settings):
    parts = [
        x.split(at.diff().tolist())
        for x, at in ((q, query_offsets), (k, key_offsets), (v, key_offsets))
    ]
    results = [
        with_lse(*(x.transpose(0, 1) for x in own), *settings) for own in zip(*parts, strict=True)
    ]
    return tuple(torch.cat(own, 1).transpose(0, 1) for own in zip(*results, strict=True))


def qkv():
    return normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 6)


def jagged():
    return (
        normal(5, 4, 8),
        normal(9, 2, 8),
        normal(9, 2, 6),
        integers([0, 2, 5]),
        integers([0, 4, 9]),
        3,
        True,
    )


def backward(forward):
    def reference(q, k, v, result, lse, d_result, *rest):
        _, gradients = torch.func.vjp(lambda *inputs: forward(*inputs, *rest)[0], q, k, v)
        return gradients(d_result)

    return reference


def after(forward, arguments):
    result, lse = forward(*arguments)
    return *arguments[:3], result, lse, torch.randn_like(result), *arguments[3:]


case("attention", lambda: (*qkv(), None, True, 0.3), attention)
case("attention", lambda: (*qkv(), normal(5, 7), True), attention)
case("attention_with_lse", lambda: (*qkv(), True), with_lse)
case("jagged_attention", jagged, lambda *arguments: jagged_with_lse(*arguments)[0])
case("jagged_attention_with_lse", jagged, jagged_with_lse)
case(
    "attention_backward",
    lambda: after(with_lse, (*qkv(), True)),
    backward(with_lse),
    inference=True,
)
case(
    "jagged_attention_backward",
    lambda: after(jagged_with_lse, jagged()),
    backward(jagged_with_lse),
    inference=True,
)


def pages():
    """One sequence, of 20 keys in the pages 2 and 0."""
    return normal(3, 16, 1, 16), normal(3, 16, 1, 16), integers([[2, 0]]), integers([20])


def paged(q, keys, values, table, lengths):
    k, v = (x[table[0]].flatten(0, 1)[: lengths[0]].transpose(0, 1) for x in (keys, values))
    return attention(q.transpose(0, 1), k, v, None, True).transpose(0, 1)


def latent(q, cache, table, lengths, width):
    return paged(q, cache[:, :, None], cache[:, :, None, :width], table, lengths)


case("decode_attention", lambda: (normal(1, 2, 16), *pages()), paged, inference=True)
case(
    "paged_attention",
    lambda: (normal(3, 2, 16), integers([0, 3]), *pages()),
    lambda q, _, *cache: paged(q, *cache),
    inference=True,
)
case(
    "mla_decode",
    lambda: (normal(1, 2, 24), normal(3, 16, 24), *pages()[2:], 16),
    latent,
    inference=True,
)


def grouped(x, weight, offsets):
    return torch.cat(
        [own @ w.T for own, w in zip(x.split(offsets.diff().tolist()), weight, strict=True)]
    )


def moe(x, ids, weights, gate_and_up, down):
    gate, up = torch.einsum("th,tenh->ten", x, gate_and_up[ids]).chunk(2, -1)
    return torch.einsum("ten,tehn,te->th", F.silu(gate) * up, down[ids], weights)


def routed():
    return normal(3, 32) / 4, integers([[0, 2], [1, 0], [2, 1]]), fraction(3, 2)


def route(logits, top):
    weights, ids = logits.softmax(-1).topk(top)
    return ids.int(), weights


def int4(*shape):
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=DEVICE)
    return codes, (fraction(*shape[:-1], 1) / 8).half()


def from_int4(codes, scales):
    return (torch.stack([codes % 16, codes // 16], -1).flatten(-2) - 8.0) * scales.float()


def quantised(*shape):
    parts = int4(*shape)
    weights = Quantised.from_int4(*parts)
    weights.expected = from_int4(*parts)
    return weights


def fp8(x):
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


def widened(x, x_scales, weight, weight_scales):
    return x.float() * x_scales, weight.float() * weight_scales


def silu_and_mul_fp8(x):
    values, scales = fp8(gated(lambda g, u: F.silu(g) * u)(x))
    return values, scales[:, 0]


OFFSETS = [0, 1, 4]
for name, arguments, reference in [
    ("route", lambda: (*one(), 2), route),
    ("grouped_mm", lambda: (normal(4, 7), normal(2, 5, 7), integers(OFFSETS)), grouped),
    ("moe", lambda: (*routed(), normal(3, 64, 32), normal(3, 32, 32)), moe),
    (
        "moe_quantised",
        lambda: (*routed(), quantised(3, 64, 32), quantised(3, 32, 32)),
        lambda x, ids, weights, first, second: moe(
            x, ids, weights, first.expected, second.expected
        ),
    ),
    (
        "linear_int4",
        lambda: (normal(3, 32), int4(5, 32)[0], fraction(5, 1)),
        lambda x, *parts: x @ from_int4(*parts).T,
    ),
    ("linear_quantised", lambda: (normal(3, 32), quantised(5, 32)), lambda x, w: x @ w.expected.T),
    (
        "grouped_mm_quantised",
        lambda: (normal(4, 32), quantised(2, 5, 32), integers(OFFSETS)),
        lambda x, w, offsets: grouped(x, w.expected, offsets),
    ),
    ("quantise_fp8", lambda: (*one(), "row"), lambda x, _: fp8(x)),
    ("silu_and_mul_fp8", one, silu_and_mul_fp8),
    (
        "linear_fp8",
        lambda: (*fp8(normal(3, 32)), *fp8(normal(5, 32)), "float32"),
        lambda *all: F.linear(*widened(*all[:4])),
    ),
    (
        "grouped_mm_fp8",
        lambda: (*fp8(normal(4, 32)), *fp8(normal(2, 5, 32)), integers(OFFSETS), "float32"),
        lambda *all: grouped(*widened(*all[:4]), all[4]),
    ),
    ("sample", lambda: (*one(), integers([1, 2, 3]), 0.7, 1), lambda logits, *_: logits.argmax(-1)),
]:
    case(name, arguments, reference, inference=True)


# These references update their arguments too.
def scatter(source, indices, dim, target):
    target.scatter_(dim, indices, source)


def index_add(source, indices, dim, target):
    target.index_add_(dim, indices, source)


def add_norm(x, residual, weight, eps):
    x.copy_(F.rms_norm(residual.add_(x), [10], weight, eps))


def append(keys, values, slots, key_cache, value_cache):
    key_cache[slots], value_cache[slots] = keys, values


def delta_step(q, k, v, log_decay, beta, state):
    state *= log_decay.exp()[..., None, None]
    change = beta[..., None] * (v - torch.einsum("bhd,bhdw->bhw", k, state))
    state += k[..., None] * change[..., None, :]
    return torch.einsum("bhd,bhdw->bhw", q, state) * q.shape[-1] ** -0.5


def delta_rule(*arguments):
    *inputs, _, state = arguments
    return torch.cat(
        [delta_step(*token, state) for token in zip(*(x.split(1) for x in inputs), strict=True)]
    )


def delta_inputs(rows):
    return (
        normal(rows, 2, 16),
        normal(rows, 2, 16) / 4,
        normal(rows, 2, 16),
        -fraction(rows, 2),
        fraction(rows, 2),
    )


def causal_conv(x, weight, _, state):
    whole = torch.cat([state, x.T[None]], -1)
    state.copy_(whole[..., -2:])
    return F.conv1d(whole, weight[:, None], groups=4)[0].T


def linear_cross_entropy(x, weight, targets, d_weight):
    losses, gradients = torch.func.vjp(
        lambda x, w: F.cross_entropy(x @ w.T, targets, reduction="none"), x, weight
    )
    dx, dw = gradients(torch.ones_like(losses))
    d_weight += dw
    return losses, dx


def adamw(values, gradient, mean, mean_square, step):
    mean.lerp_(gradient, 0.1)
    mean_square.lerp_(gradient**2, 0.001)
    values *= 1 - 1e-5
    values -= 1e-3 * mean / (1 - 0.9**step) / ((mean_square / (1 - 0.999**step)).sqrt() + 1e-8)


for name, arguments, reference in [
    ("scatter", lambda: (normal(2, 2), integers([[1, 3], [4, 0]]), 1, normal(2, 5)), scatter),
    ("index_add", lambda: (normal(3, 2), integers([1, 0, 1]), 0, normal(4, 2)), index_add),
    (
        "embedding_backward",
        lambda: (integers([1, 0, 1]), normal(3, 2), normal(4, 2)),
        lambda ids, dy, dw: index_add(dy, ids, 0, dw),
    ),
    ("fused_add_rms_norm", lambda: (*one(), *one(), normal(10), 0.1), add_norm),
    (
        "kv_cache_append",
        lambda: (normal(2, 4), normal(2, 4), integers([3, 1]), normal(5, 4), normal(5, 4)),
        append,
    ),
    ("gated_delta_step", lambda: (*delta_inputs(3), normal(3, 2, 16, 16)), delta_step),
    (
        "gated_delta_rule",
        lambda: (*delta_inputs(3), integers([0, 3]), normal(1, 2, 16, 16)),
        delta_rule,
    ),
    (
        "causal_conv1d",
        lambda: (normal(5, 4), normal(4, 3), integers([0, 5]), normal(1, 4, 2)),
        causal_conv,
    ),
    (
        "linear_cross_entropy",
        lambda: (normal(3, 8), normal(10, 8), integers([2, -100, 9]), normal(10, 8)),
        linear_cross_entropy,
    ),
    ("adamw", lambda: (*one(), *one(), *one(), fraction(3, 10), 3), adamw),
]:
    case(name, arguments, reference, inference=True)
