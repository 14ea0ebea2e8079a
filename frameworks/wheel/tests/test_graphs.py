"""`torch.compile`, autocast, streams and CUDA graphs."""

import ninetooth.torch as ours
import pytest
import torch
import torch.nn.functional as F
from cases import integers, normal, quantised, rotated
from conftest import DEVICE, needs_gpu
from ninetooth import ops
from torch._dynamo.testing import CompileCounterWithBackend


def block(x, norm, weight, sin, cos, targets):
    heads = ours.rope(ours.rms_norm(x, norm, 1e-5).unflatten(-1, (2, 8)), sin, cos).transpose(1, 2)
    x = ours.attention(heads, heads, heads, causal=True).transpose(1, 2).flatten(2)
    x = ours.tanh(ours.silu_and_mul(ours.linear(x, weight)))
    return ours.linear_cross_entropy_sum(x.flatten(0, 1), weight, targets.flatten())


def eager_block(x, norm, weight, sin, cos, targets):
    heads = F.rms_norm(x, [16], norm, 1e-5).unflatten(-1, (2, 8))
    heads = rotated(heads, sin[:, None], cos[:, None]).transpose(1, 2)
    x = (
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        .transpose(1, 2)
        .flatten(2)
    )
    gate, up = F.linear(x, weight).chunk(2, -1)
    logits = F.linear(torch.tanh(F.silu(gate) * up), weight)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def test_one_compiled_graph_trains_on_any_length():
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length in (5, 7, 11):
        trained = [
            x.requires_grad_()
            for x in (normal(3, length, 16).contiguous(), normal(16), normal(32, 16) / 4)
        ]
        rest = (
            normal(length, 4).contiguous(),
            normal(length, 4).contiguous(),
            integers([list(range(length))] * 3),
        )
        losses = [function(*trained, *rest) for function in (compiled, eager_block)]
        torch.testing.assert_close(
            *((loss, torch.autograd.grad(loss, trained)) for loss in losses), rtol=1e-3, atol=1e-3
        )
    assert backend.frame_count == 1


def test_writes_and_quantised_weights_compile():
    weight = quantised(10, 32)

    def step(x, residual, norm, out):
        y = ours.linear_quantised(x, weight)
        ours.fused_add_rms_norm(y, residual, norm, 0.1)
        return ours.relu(y, out=out) + 1

    x, residual, norm, out = normal(3, 32), normal(3, 10), normal(10), normal(3, 10).contiguous()
    total = residual + x @ weight.expected.T
    expected = F.rms_norm(total, [10], norm, 0.1).relu()
    y = torch.compile(step, fullgraph=True)(x, residual, norm, out)
    torch.testing.assert_close((y, out, residual), (expected + 1, expected, total))


@needs_gpu
@pytest.mark.parametrize("route", [ops, ours])
def test_a_call_is_on_the_current_stream(route):
    x = torch.zeros(1 << 20, device="cuda")
    route.neg(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert route.neg(x.add_(1)).eq(-1).all()


@needs_gpu
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_graph_replays_with_temporaries_from_its_own_pool(is_warm):
    x = normal(30_000 + is_warm)

    def step():
        return ours.swiglu(ours.sort(x), ours.cumsum(x / 100))

    if is_warm:
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(
            y, F.silu(x.sort().values) * (x / 100).cumsum(0), rtol=1e-3, atol=1e-3
        )


@needs_gpu
def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(ValueError, match="`b`.*on the CPU, and an earlier tensor on GPU 0"):
        ops.add(torch.ones(2, device="cuda"), torch.ones(2))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_narrows_products_and_widens_norms(is_compiled):
    def step(x, weight, norm):
        with torch.autocast(DEVICE, torch.bfloat16):
            h = ours.linear(x, weight)
            return h, ours.rms_norm(h, norm)

    inputs = [x.requires_grad_() for x in (normal(3, 8), normal(5, 8), normal(5))]
    h, y = (torch.compile(step, fullgraph=True, backend="aot_eager") if is_compiled else step)(
        *inputs
    )
    assert (h.dtype, y.dtype) == (torch.bfloat16, torch.float32)
    expected = F.rms_norm(F.linear(*inputs[:2]), [5], inputs[2])
    results = ((own, torch.autograd.grad(own.sum(), inputs)) for own in (y, expected))
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("factor", [1.0, 0.25, 0.0])
def test_a_fused_loss_scales_its_gradients_by_its_own(factor):
    x, weight = (normal(rows, 8).requires_grad_() for rows in (5, 11))
    targets = torch.tensor([0, 10, -100, 3, 3], device=DEVICE)
    losses = [
        ours.linear_cross_entropy_sum(x, weight, targets),
        F.cross_entropy(F.linear(x, weight), targets, reduction="sum"),
    ]
    got, expected = (torch.autograd.grad(loss * factor, (x, weight)) for loss in losses)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
