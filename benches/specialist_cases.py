"""The workloads of models.json, in its order, each with the libraries that specialise in it."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Row = dict[str, Any]
Inputs = tuple[Tensor, ...]

BF16 = torch.bfloat16


class Launch(NamedTuple):
    """A peer, bound to one set of inputs. Only `run` is timed; `read` unpacks its result."""

    run: Callable[[], Any]
    read: Callable[[Any], Tensor] = lambda output: output
    capturable: bool = True


@dataclass
class Case:
    """One workload. Building it touches no GPU: only its functions do."""

    dtype: str
    bytes: int
    flops: int
    draw: Callable[[], Inputs]
    error: Callable[..., float]
    peers: Mapping[str, Callable[..., Launch]]
    details: Row = field(default_factory=dict)


def normal(*shape: int, scale: float = 1.0, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=dtype).normal_(0, scale)


def integers(values: object) -> Tensor:
    return torch.as_tensor(values).to("cuda", torch.int32)


def distance(got: Tensor, expected: Tensor) -> float:
    return float((got.float() - expected).norm() / expected.norm())


def compiled(function: Callable[..., Tensor]) -> Callable[..., Launch]:
    def peer(*inputs: Tensor) -> Launch:
        run = torch.compile(function, dynamic=False, options={"autotune_local_cache": False})
        return Launch(lambda: run(*inputs))

    return peer


def linear_fp8_block(m: int, n: int, k: int) -> Case:
    """Quantised inputs, with f32 scales for 1x128 activations and 128x128 weights; bf16 out."""

    def draw() -> Inputs:
        x, w = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        x_scales = torch.rand(k // 128, m, device="cuda").add(0.5).t()  # Both want m innermost.
        return x, w, x_scales, torch.rand(n // 128, k // 128, device="cuda").add(0.5)

    def error(got: Tensor, x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor) -> float:
        x = x.float() * x_scales.repeat_interleave(128, 1)
        w = w.float() * w_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return distance(got, x @ w.t())

    def deepgemm(x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor) -> Launch:
        from deep_gemm import fp8_gemm_nt

        out = x.new_empty(m, n, dtype=BF16)
        return Launch(
            lambda: fp8_gemm_nt((x, x_scales), (w, w_scales), out, compiled_dims="nk"),
            lambda _: out,
        )

    def scaled_mm(x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor) -> Launch:
        rows, blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        return Launch(lambda: F.scaled_mm(x, w.t(), x_scales, rows, w_scales.t(), blocks))

    moved = (m + n) * k + 4 * (m + n // 128) * (k // 128) + 2 * m * n
    peers = {"deepgemm": deepgemm, "scaled_mm": scaled_mm}
    return Case("fp8", moved, 2 * m * n * k, draw, error, peers)


def grouped_mm(experts: int, rows: int, n: int, k: int) -> Case:
    """Rows sorted by expert. Expert e draws rows in proportion to 1 + e % 8."""
    owners = random.Random(0).choices(range(experts), [1 + e % 8 for e in range(experts)], k=rows)
    counts = [owners.count(expert) for expert in range(experts)]

    def draw() -> Inputs:
        return normal(rows, k), normal(experts, n, k)

    def error(got: Tensor, x: Tensor, w: Tensor) -> float:
        parts = [part.float() @ w[e].float().t() for e, part in enumerate(x.split(counts))]
        return distance(got, torch.cat(parts))

    def pytorch(x: Tensor, w: Tensor) -> Launch:
        ends = integers(list(itertools.accumulate(counts)))
        return Launch(lambda: F.grouped_mm(x, w.mT, offs=ends))

    def pad(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
        """Gives expert e `sizes[e]` rows. Also returns each row's expert, or -1 for padding."""
        layout = integers(
            [e if i < counts[e] else -1 for e in range(experts) for i in range(sizes[e])]
        )
        padded = x.new_zeros(len(layout), k)
        padded[layout >= 0] = x
        return padded, layout

    def contiguous(x: Tensor, w: Tensor) -> Launch:
        import deep_gemm

        step = deep_gemm.get_mk_alignment_for_contiguous_layout()
        x, layout = pad(x, [math.ceil(count / step) * step for count in counts])
        out = x.new_empty(len(x), n)
        return Launch(
            lambda: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(x, w, out, layout),
            lambda _: out[layout >= 0],
        )

    def masked(x: Tensor, w: Tensor) -> Launch:
        import deep_gemm

        most, mean = math.ceil(max(counts) / 128) * 128, math.ceil(rows / experts)
        x, layout = pad(x, [most] * experts)
        x, out, live = x.view(experts, most, k), x.new_empty(experts, most, n), integers(counts)
        return Launch(
            lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(x, w, out, live, mean),
            lambda _: out.flatten(0, 1)[layout >= 0],
        )

    moved = 2 * (rows * (k + n) + len(set(owners)) * n * k)
    peers = {"grouped_mm": pytorch, "deepgemm": contiguous, "deepgemm masked": masked}
    return Case("bf16", moved, 2 * rows * n * k, draw, error, peers, {"counts": counts})


def moe(tokens: int, experts: int, top: int, hidden: int, inter: int) -> Case:
    """A routed SwiGLU layer, from each token's ids (uniform) and weights to the summed output."""
    generator = random.Random(0)
    choices = [generator.sample(range(experts), top) for _ in range(tokens)]
    live = len(set(itertools.chain(*choices)))

    def draw() -> Inputs:
        up = normal(experts, 2 * inter, hidden, scale=hidden**-0.5)
        down = normal(experts, hidden, inter, scale=inter**-0.5)
        weights = normal(tokens, top, dtype=torch.float32).softmax(-1)
        return normal(tokens, hidden), up, down, integers(choices), weights

    def swiglu(x: Tensor) -> Tensor:
        return F.silu(x[:, :inter]) * x[:, inter:]

    def error(
        got: Tensor, x: Tensor, up: Tensor, down: Tensor, ids: Tensor, weights: Tensor
    ) -> float:
        expected = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(experts):
            token, slot = torch.where(ids == expert)
            y = swiglu(x[token].float() @ up[expert].float().t()) @ down[expert].float().t()
            expected[token] += y * weights[token, slot, None]
        return distance(got, expected)

    def layer(x: Tensor, up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        owners, order = ids.flatten().sort()
        every = torch.arange(experts, device=x.device, dtype=torch.int32)
        ends = torch.searchsorted(owners, every, right=True, out_int32=True)
        y = swiglu(F.grouped_mm(x[order // top], up.mT, offs=ends))
        y = F.grouped_mm(y, down.mT, offs=ends)
        place = torch.empty_like(order).scatter(0, order, torch.arange(len(y), device=x.device))
        place = place.view(tokens, top)
        terms = [y[place[:, slot]] * weights[:, slot, None] for slot in range(top)]
        return functools.reduce(torch.add, terms).to(BF16)

    def liger(*inputs: Tensor) -> Launch:
        from liger_kernel.ops import LigerFusedMoEFunction

        # It reads its tile count back to the host, which a graph cannot hold.
        return Launch(lambda: LigerFusedMoEFunction.apply(*inputs), capturable=False)

    moved = 6 * live * hidden * inter + 4 * tokens * hidden + 8 * tokens * top
    flops = 6 * tokens * top * hidden * inter
    peers = {"liger": liger, "torch.compile": compiled(layer)}
    return Case("bf16", moved, flops, draw, error, peers, {"live_experts": live})


def linear_int4(m: int, n: int, k: int) -> Case:
    """Weights are (code - 8) * scale, with a bf16 scale for each 128. cuBLAS gets them in bf16."""

    def draw() -> Inputs:
        codes = torch.randint(16, (n, k), device="cuda", dtype=torch.uint8)
        return normal(m, k), codes, torch.rand(n, k // 128, device="cuda").add(0.5).div(64).to(BF16)

    def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
        return (codes.float() - 8) * scales.repeat_interleave(128, 1)

    def error(got: Tensor, x: Tensor, codes: Tensor, scales: Tensor) -> float:
        return distance(got, x.float() @ dequantise(codes, scales).t())

    def humming(x: Tensor, codes: Tensor, scales: Tensor) -> Launch:
        from humming.layer import HummingLayer

        config = {"dtype": "int4", "group_size": 128}
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=BF16).cuda()
        packed = (codes[:, 1::2] << 4 | codes[:, ::2]).view(torch.int32)
        layer.load_from_tensors({"weight": packed, "weight_scale": scales})
        layer.transform()
        return Launch(lambda: layer(x))

    def tinygemm(x: Tensor, codes: Tensor, scales: Tensor) -> Launch:
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        with_zeros = torch.stack((scales.t(), torch.zeros_like(scales.t())), -1).contiguous()
        return Launch(lambda: torch._weight_int4pack_mm(x, packed, 128, with_zeros))

    def cublas(x: Tensor, codes: Tensor, scales: Tensor) -> Launch:
        w = dequantise(codes, scales).to(BF16)
        return Launch(lambda: F.linear(x, w))

    moved = n * k // 2 + 2 * n * (k // 128) + 2 * m * (k + n)
    peers = {"humming": humming, "tinygemm": tinygemm, "cublas bf16": cublas}
    return Case("bf16", moved, 2 * m * n * k, draw, error, peers)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    """The reference for one head, in f32. Causal queries are the last of the sequence."""
    scores = q.float() @ k.float().t() * scale
    if causal:
        future = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(future, -math.inf)
    return scores.softmax(-1) @ v.float()


def workspace() -> Tensor:
    return torch.zeros(256 << 20, device="cuda", dtype=torch.uint8)


def paged_prefill(
    prefills: int, decodes: int, new: int, keys: int, heads: int, kv_heads: int, dim: int, page: int
) -> Case:
    """Causal, over shuffled pages. Each sequence has `keys` keys; a decode has one query."""
    lengths = [new] * prefills + [1] * decodes
    starts = [0, *itertools.accumulate(lengths)]
    batch, pages = len(lengths), keys // page

    def draw() -> Inputs:
        k, v = (normal(batch * pages, page, kv_heads, dim) for _ in range(2))
        table = integers(torch.randperm(batch * pages)).view(batch, pages)
        return normal(starts[-1], heads, dim), k, v, table

    def error(got: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> float:
        errors = []
        for own, ours, theirs in zip(table, q.split(lengths), got.split(lengths), strict=True):
            own_k, own_v = (cache[own, :, -1].flatten(0, 1) for cache in (k, v))
            expected = attend(ours[:, -1], own_k, own_v, dim**-0.5, causal=True)
            errors.append(distance(theirs[:, -1], expected))
        return float(torch.tensor(errors).max())

    def peer(
        parts: list[tuple[str, int, int]], q: Tensor, k: Tensor, v: Tensor, table: Tensor
    ) -> Launch:
        """Each part is a back end and the range of sequences that it takes."""
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        out, calls = torch.empty_like(q), []
        for backend, first, end in parts:
            wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", backend=backend)
            wrapper.plan(
                qo_indptr=integers(starts[first : end + 1]) - starts[first],
                paged_kv_indptr=integers(range(end - first + 1)) * pages,
                paged_kv_indices=table[first:end].flatten(),
                paged_kv_last_page_len=integers([page] * (end - first)),
                num_qo_heads=heads,
                num_kv_heads=kv_heads,
                head_dim_qk=dim,
                page_size=page,
                causal=True,
                q_data_type=BF16,
            )
            rows = slice(starts[first], starts[end])
            calls.append(functools.partial(wrapper.run, q[rows], (k, v), out=out[rows]))
        return Launch(lambda: [call() for call in calls], lambda _: out)

    plans = {backend: [(backend, 0, batch)] for backend in ("fa3", "fa2")}
    if decodes:
        plans["fa3+fa2"] = [("fa3", 0, prefills), ("fa2", prefills, batch)]
    peers = {f"flashinfer {name}": functools.partial(peer, parts) for name, parts in plans.items()}
    moved = 4 * dim * (starts[-1] * heads + batch * keys * kv_heads)
    pairs = sum(length * keys - length * (length - 1) // 2 for length in lengths)
    return Case("bf16", moved, 4 * pairs * heads * dim, draw, error, peers)


def mla_decode(batch: int, keys: int, heads: int, latent: int, rope: int, page: int) -> Case:
    """One query for each sequence, over shuffled pages. The values are the keys' latent part."""
    pages, width, scale = keys // page, latent + rope, (128 + rope) ** -0.5

    def draw() -> Inputs:
        table = integers(torch.randperm(batch * pages)).view(batch, pages)
        return normal(batch, heads, width), normal(batch * pages, page, width), table

    def error(got: Tensor, q: Tensor, cache: Tensor, table: Tensor) -> float:
        expected = []
        for query, own in zip(q, table, strict=True):
            k = cache[own].flatten(0, 1)
            expected.append(attend(query, k, k[:, :latent], scale, causal=False))
        return distance(got, torch.stack(expected))

    def peer(backend: str, q: Tensor, cache: Tensor, table: Tensor) -> Launch:
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        wrapper = BatchMLAPagedAttentionWrapper(workspace(), backend=backend)
        wrapper.plan(
            qo_indptr=integers(range(batch + 1)),
            kv_indptr=integers(range(batch + 1)) * pages,
            kv_indices=table.flatten(),
            kv_len_arr=integers([keys] * batch),
            num_heads=heads,
            head_dim_ckv=latent,
            head_dim_kpe=rope,
            page_size=page,
            causal=False,
            sm_scale=scale,
            q_data_type=BF16,
            kv_data_type=BF16,
        )
        q_parts = [part.contiguous() for part in q.split([latent, rope], -1)]
        cache_parts = cache.split([latent, rope], -1)
        return Launch(lambda: wrapper.run(*q_parts, *cache_parts))

    moved = 2 * batch * (keys * width + heads * (width + latent))
    peers = {f"flashinfer {name}": functools.partial(peer, name) for name in ("fa3", "fa2")}
    return Case("bf16", moved, 2 * batch * heads * keys * (width + latent), draw, error, peers)


def top_k_top_p(batch: int, vocabulary: int, k: int, percent: int) -> Case:
    """Top-k, then top-p, then one draw. The error is the share of draws outside that set."""
    p = percent / 100

    def draw() -> Inputs:
        return (normal(batch, vocabulary, scale=3, dtype=torch.float32),)

    def nucleus(logits: Tensor, mass: float) -> tuple[Tensor, Tensor]:
        values, tokens = logits.topk(k)
        shares = values.softmax(-1)
        return shares * (shares.cumsum(-1) - shares < mass), tokens

    def error(got: Tensor, logits: Tensor) -> float:
        shares, tokens = nucleus(logits, p + 1e-4)
        return 1 - float(((tokens == got.view(batch, 1)) & (shares > 0)).sum()) / batch

    def sample(logits: Tensor) -> Tensor:
        shares, tokens = nucleus(logits, p)
        sums = shares.cumsum(-1)
        point = torch.rand(batch, 1, device=logits.device) * sums[:, -1:]
        return tokens.gather(1, (sums < point).sum(-1, keepdim=True))

    def flashinfer(logits: Tensor) -> Launch:
        from flashinfer.sampling import top_k_top_p_sampling_from_logits

        # With no seed it reads the generator's state, which a graph cannot hold.
        seed, offset = (logits.new_ones(1, dtype=torch.int64) for _ in range(2))
        return Launch(
            lambda: top_k_top_p_sampling_from_logits(logits, k, p, seed=seed, offset=offset)
        )

    peers = {"flashinfer": flashinfer, "torch.compile": compiled(sample)}
    return Case("f32", 4 * batch * (vocabulary + 1), 0, draw, error, peers)


def gated_delta_rule(batch: int, seq: int, heads: int, dim: int) -> Case:
    """Forward, from normalised q and k and a zero state. Counts the recurrence's three products."""

    def draw() -> Inputs:
        q, k, v = (normal(batch, seq, heads, dim) for _ in range(3))
        decay = F.logsigmoid(normal(batch, seq, heads, dtype=torch.float32) + 4)
        beta = normal(batch, seq, heads).sigmoid()
        return F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, decay, beta

    def error(got: Tensor, *inputs: Tensor) -> float:
        state, expected = got.new_zeros(heads, dim, dim, dtype=torch.float32), []
        for q, k, v, decay, beta in zip(*(x[0, :256].float() for x in inputs), strict=True):
            state = state * decay.exp()[:, None, None]
            change = beta[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
            state = state + k[:, :, None] * change[:, None, :]
            expected.append(torch.einsum("hk,hkv->hv", q, state) * dim**-0.5)
        return distance(got[0, :256], torch.stack(expected))

    def fla(*inputs: Tensor) -> Launch:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return Launch(lambda: chunk_gated_delta_rule(*inputs)[0])

    steps = batch * seq * heads
    return Case("bf16", steps * (8 * dim + 6), 6 * steps * dim * dim, draw, error, {"fla": fla})


class Workload(NamedTuple):
    op: Callable[..., Case]
    shape: list[int]

    def case(self) -> Case:
        return self.op(*self.shape)


WORKLOADS = [
    Workload(linear_fp8_block, [4096, 7168, 2048]),
    Workload(linear_fp8_block, [4096, 4096, 7168]),
    Workload(linear_fp8_block, [128, 7168, 16384]),
    *(Workload(grouped_mm, [128, rows, 1536, 2048]) for rows in (32768, 128)),
    *(Workload(moe, [tokens, 128, 8, 2048, 768]) for tokens in (4096, 16)),
    *(Workload(linear_int4, [m, 14336, 4096]) for m in (1, 16, 128, 2048)),
    Workload(paged_prefill, [4, 0, 1024, 4096, 32, 8, 128, 16]),
    Workload(paged_prefill, [3, 29, 1024, 4096, 32, 8, 128, 16]),
    *(Workload(mla_decode, [64, 4096, heads, 512, 64, 64]) for heads in (128, 16)),
    *(Workload(top_k_top_p, [batch, 151936, 50, 90]) for batch in (1, 64)),
    Workload(gated_delta_rule, [1, 8192, 32, 128]),
]
