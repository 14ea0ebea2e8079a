"""The autotuned Triton kernels that `peers.py` times."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.autotune(
    [triton.Config({"B": b}, num_warps=w) for b in (512, 1024, 2048, 4096) for w in (4, 8)],
    key=["d", "tokens"],
)
@triton.jit
def _silu_and_mul(
    x: tl.tensor, y: tl.tensor, tokens: tl.tensor, d: tl.tensor, B: tl.constexpr
) -> None:
    per_row = tl.cdiv(d, B)
    row = (tl.program_id(0) // per_row).to(tl.int64)
    col = tl.program_id(0) % per_row * B + tl.arange(0, B)
    gate = tl.load(x + row * 2 * d + col, mask=col < d).to(tl.float32)
    up = tl.load(x + row * 2 * d + d + col, mask=col < d).to(tl.float32)
    tl.store(y + row * d + col, gate * tl.sigmoid(gate) * up, mask=col < d)


def silu_and_mul(x: Tensor) -> Tensor:
    tokens, d = x.shape[0], x.shape[1] // 2
    y = x.new_empty(tokens, d)
    _silu_and_mul[lambda c: (tokens * triton.cdiv(d, c["B"]),)](x, y, tokens, d)
    return y


@triton.autotune(
    [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=w, num_stages=s)
        for m, n, k, w, s in [
            (128, 256, 64, 8, 3),
            (128, 256, 64, 8, 4),
            (128, 128, 64, 4, 4),
            (128, 128, 64, 8, 4),
            (64, 128, 64, 4, 4),
            (16, 64, 256, 4, 4),
            (16, 128, 128, 4, 5),
        ]
    ],
    key=["m", "n", "k", "bk"],
)
@triton.jit
def _mm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    bk: tl.tensor,
    bn: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    band = 8 * tl.cdiv(n, BN)
    top = tl.program_id(0) // band * 8
    height = min(tl.cdiv(m, BM) - top, 8)
    rows = (top + tl.program_id(0) % band % height) * BM + tl.arange(0, BM)
    cols = tl.program_id(0) % band // height * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    a += (rows % m)[:, None] * k + depth[None, :]
    b += depth[:, None] * bk + (cols % n)[None, :] * bn
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(0, k, BK):
        inside = depth < k - step
        acc = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), acc)
        a += BK
        b += BK * bk
    tl.store(c + rows[:, None] * n + cols[None, :], acc, (rows < m)[:, None] & (cols < n)[None, :])


def mm(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    _mm[lambda s: (triton.cdiv(m, s["BM"]) * triton.cdiv(n, s["BN"]),)](
        a, b, c, m, n, k, *b.stride()
    )
    return c


_WARPS = [triton.Config({}, num_warps=w) for w in (1, 2, 4, 8, 16, 32)]


@triton.autotune(_WARPS, key=["n"])
@triton.jit
def _softmax(x: tl.tensor, y: tl.tensor, n: tl.tensor, B: tl.constexpr) -> None:
    col = tl.arange(0, B)
    at = tl.program_id(0).to(tl.int64) * n + col
    row = tl.load(x + at, col < n, float("-inf")).to(tl.float32)
    row = tl.exp(row - tl.max(row))
    tl.store(y + at, row / tl.sum(row), col < n)


@triton.autotune(_WARPS, key=["n"])
@triton.jit
def _layer_norm(
    x: tl.tensor, w: tl.tensor, b: tl.tensor, y: tl.tensor, n: tl.tensor, B: tl.constexpr
) -> None:
    col = tl.arange(0, B)
    at = tl.program_id(0).to(tl.int64) * n + col
    row = tl.load(x + at, col < n, 0.0).to(tl.float32)
    row = tl.where(col < n, row - tl.sum(row) / n, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / n + 1e-5)
    tl.store(y + at, row * tl.load(w + col, col < n) + tl.load(b + col, col < n), col < n)


def softmax(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    _softmax[(x.shape[0],)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    y = torch.empty_like(x)
    _layer_norm[(x.shape[0],)](x, w, b, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y
