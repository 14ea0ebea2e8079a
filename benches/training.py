#!/usr/bin/env python3
"""Times attention's gradients beside cuDNN, and a linear layer with its loss beside Liger.

    python3 training.py

It needs the packages ninetooth and liger-kernel. The contenders take turns, and a time is the
median of three rounds of five calls. Memory is the most that a call adds to what is allocated.
"""

import statistics
from collections.abc import Callable
from functools import partial

import ninetooth.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], tuple[Tensor, ...]]

# The batch, the heads, the tokens, the width of a head, and whether it is causal.
ATTENTION = [(4, 16, 4096, 128, True), (4, 32, 4096, 64, True), (4, 16, 4096, 128, False)]
TOKENS, WIDTH, WORDS = 8192, 4096, 128256


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale).requires_grad_()


def milliseconds(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(5):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) / 5)


def mebibytes(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return float((torch.cuda.max_memory_allocated() - before) / 2**20)


def compare(name: str, peer: Call, ours: Call) -> None:
    for expected, got in zip(peer(), ours(), strict=True):
        error = (got.float() - expected.float()).norm() / expected.float().norm()
        assert error < 2e-2, f"{name} differs by {error}"
    rounds = [[milliseconds(call) for call in (peer, ours)] for _ in range(3)]
    theirs, own = (statistics.median(times) for times in zip(*rounds, strict=True))
    memory = " and ".join(f"{mebibytes(call):.0f}" for call in (peer, ours))
    print(f"{name}: {theirs:.3f} and {own:.3f} ms, {theirs / own:.2f}; {memory} MiB", flush=True)


def attention(batch: int, heads: int, tokens: int, dim: int, causal: bool) -> None:
    q, k, v, seed = (normal(batch, heads, tokens, dim) for _ in range(4))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        theirs = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    own = ninetooth.torch.attention(q, k, v, causal=causal)
    peer, ours = (
        partial(torch.autograd.grad, out, (q, k, v), seed, retain_graph=True)
        for out in (theirs, own)
    )
    compare(f"attention's gradients {[batch, heads, tokens, dim]}, causal {causal}", peer, ours)


def linear_and_loss() -> None:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    x, weight = normal(TOKENS, WIDTH), normal(WORDS, WIDTH, scale=WIDTH**-0.5)
    targets = torch.randint(WORDS, (TOKENS,), device="cuda")
    liger = LigerFusedLinearCrossEntropyLoss(reduction="sum")
    compare(
        f"linear and cross-entropy {[TOKENS, WIDTH, WORDS]}",
        lambda: torch.autograd.grad(liger(weight, x, targets), (x, weight)),
        lambda: torch.autograd.grad(
            ninetooth.torch.linear_cross_entropy_sum(x, weight, targets), (x, weight)
        ),
    )


if __name__ == "__main__":
    for workload in ATTENTION:
        attention(*workload)
    linear_and_loss()
