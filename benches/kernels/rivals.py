"""Times the rivals of the kernels in this folder, under the same names and by the same method.

python3 benches/kernels/rivals.py [PREFIX...]
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Launch = Callable[[], Any]
# Each rival's name, and a launch of it on inputs that have been made.
Rivals = Iterator[tuple[str, Launch]]

GRAPH_MILLISECONDS = 2
REPLAYS = 11
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient attention": SDPBackend.EFFICIENT_ATTENTION,
}


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def milliseconds(launch: Launch, launches: int, replays: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(launches):
            launch()
    times = []
    for _ in range(replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / launches)
    return float(statistics.median(times))


def microseconds(launch: Launch) -> float:
    launch()
    launches = min(max(int(GRAPH_MILLISECONDS / milliseconds(launch, 1, 3)), 1), 24)
    return 1e3 * milliseconds(launch, launches, REPLAYS)


def grouped() -> Rivals:
    choices = torch.rand(4096, 128, device="cuda").topk(8).indices
    ends = choices.flatten().bincount(minlength=128).cumsum(0).int()
    x, w = normal(4096 * 8, 2048), normal(128, 1536, 2048)
    yield "torch._grouped_mm", lambda: F.grouped_mm(x, w.mT, offs=ends)


def blockwise(m: int, n: int, k: int) -> Rivals:
    a, b = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    a_scales = torch.rand(k // 128, m, device="cuda").t()
    b_scales = torch.rand(n // 128, k // 128, device="cuda").t()
    rows, blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    yield "cuBLAS", lambda: F.scaled_mm(a, b.t(), a_scales, rows, b_scales, blocks)


def unquantised(m: int) -> Rivals:
    yield "cuBLAS in bf16", partial(F.linear, normal(m, 8192), normal(28672, 8192))


def backward(dim: int) -> Rivals:
    q, k, v, go = (normal(4, 2048 // dim, 4096, dim).requires_grad_() for _ in range(4))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    yield "cuDNN", lambda: torch.autograd.grad(out, (q, k, v), go, retain_graph=True)


def product(m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Rivals:
    yield "cuBLAS", partial(torch.mm, normal(m, k, dtype=dtype), normal(k, n, dtype=dtype))


def attention(b: int, h: int, queries: int, keys: int, dim: int, is_masked: bool) -> Rivals:
    q, k, v = (normal(b, h, length, dim) for length in (queries, keys, keys))
    mask = normal(b, 1, queries, keys) if is_masked else None
    for name, backend in BACKENDS.items():
        if not (is_masked and backend == SDPBackend.FLASH_ATTENTION):
            with sdpa_kernel(backend):
                yield name, partial(F.scaled_dot_product_attention, q, k, v, mask)


def convolution(channels: int, side: int, stride: int) -> Rivals:
    x = normal(64, side, side, channels, dtype=torch.float16).permute(0, 3, 1, 2)
    weight = normal(channels, 3, 3, channels, dtype=torch.float16).permute(0, 3, 1, 2)
    yield "cuDNN", partial(F.conv2d, x, weight, stride=stride, padding=1)


LAYERS = [
    (64, 56, 1),
    (128, 56, 2),
    (128, 28, 1),
    (256, 28, 2),
    (256, 14, 1),
    (512, 14, 2),
    (512, 7, 1),
]
DEEP = [(64, 64, 65536), (16, 1024, 16384), (256, 256, 16384)]
RAGGED = json.loads(Path(__file__).with_name("ragged_products.json").read_text())
WORKLOADS: dict[str, Callable[[], Rivals]] = {
    "moe_grouped": grouped,
    "fp8_wide": partial(blockwise, 4096, 7168, 2048),
    "fp8_square": partial(blockwise, 4096, 4096, 4096),
    "mxfp4_gemm_16": partial(unquantised, 16),
    "mxfp4_gemm_2048": partial(unquantised, 2048),
    "backward_128": partial(backward, 128),
    "backward_64": partial(backward, 64),
    "gemm_f64": partial(product, 4096, 4096, 4096, torch.float64),
    "gemm_tf32": partial(product, 4096, 4096, 4096, torch.float32),
    **{f"gemm_deep_{m}x{n}x{k}": partial(product, m, n, k) for m, n, k in DEEP},
    **{f"mm_{m}x{n}x{k}": partial(product, m, n, k) for m, n, k in RAGGED},
    "attention_masked_128": partial(attention, 4, 16, 2048, 2048, 128, True),
    "attention_masked_64": partial(attention, 4, 32, 2048, 2048, 64, True),
    "attention_one_query": partial(attention, 1, 32, 1, 32768, 128, False),
    **{
        f"conv_{c}x{h}x{h}_stride_{step}": partial(convolution, c, h, step) for c, h, step in LAYERS
    },
}


def main() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.cuda.set_stream(torch.cuda.Stream())
    for name, rivals in WORKLOADS.items():
        if name.startswith(tuple(sys.argv[1:] or [""])):
            for rival, launch in rivals():
                print(f"{name}: {microseconds(launch):.1f} us, {rival}", flush=True)


if __name__ == "__main__":
    main()
