"""Every operator, by each route, against PyTorch."""

import inspect

import ninetooth.torch
import numpy as np
import pytest
import torch
from cases import CASES, INFERENCE, normal
from conftest import DEVICE
from ninetooth import ops
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

each_case = pytest.mark.parametrize(
    ("name", "make", "reference"), CASES, ids=[name for name, *_ in CASES]
)


def copied(arguments):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def is_trainable(x):
    return isinstance(x, torch.Tensor) and x.dtype == torch.float32


def tracked(arguments):
    return tree_map(lambda x: x.requires_grad_() if is_trainable(x) else x, copied(arguments))


def assert_near(got, expected):
    for own, other in zip(tensors(got), tensors(expected), strict=True):
        assert own.dtype == other.dtype
        torch.testing.assert_close(
            own.double(), other.double(), rtol=2e-4, atol=1e-4, equal_nan=True
        )


def test_each_operator_has_a_case():
    assert {name for name, *_ in CASES} == set(ops.__all__) - {
        "Quantised",
        "dropout",
        "fast_dropout",
    }


@each_case
@pytest.mark.parametrize("route", [ops, ninetooth.torch], ids=["direct", "torch.ops"])
def test_values(route, name, make, reference):
    arguments, function = make(), getattr(route, name)
    theirs, ours, again = (copied(arguments) for _ in range(3))
    expected = reference(*theirs)
    got = function(*ours)
    assert_near((got, ours), (expected, theirs))
    if "out" in inspect.signature(function).parameters:
        out = tree_map(torch.zeros_like, got)
        assert all(
            a is b for a, b in zip(tensors(function(*again, out=out)), tensors(out), strict=True)
        )
        assert_near(out, expected)


@each_case
def test_numpy(name, make, reference):
    arguments = tree_map_only(torch.Tensor, torch.Tensor.cpu, make())
    if "fp8" in name or "quantised" in name:
        pytest.skip("NumPy has no fp8, and the weights were made from PyTorch's")
    arrays = tree_map_only(torch.Tensor, torch.Tensor.numpy, copied(arguments))
    got = getattr(ops, name)(*arrays)
    assert all(isinstance(x, np.ndarray) for x in tree_leaves(got) if x is not None)
    assert_near(
        tree_map_only(np.ndarray, torch.from_numpy, (got, arrays)),
        (reference(*arguments), arguments),
    )


@each_case
def test_gradients(name, make, reference):
    arguments = make()
    ours, theirs = tracked(arguments), tracked(arguments)
    if name in INFERENCE and any(is_trainable(x) for x in tensors(ours)) and name != "sample":
        with pytest.raises((NotImplementedError, ValueError), match="gradient"):
            tensors(getattr(ninetooth.torch, name)(*ours))[-1].float().sum().backward()
        return
    got, expected = tensors(getattr(ninetooth.torch, name)(*ours)), tensors(reference(*theirs))
    assert [y.requires_grad for y in got] == [y.requires_grad for y in expected]
    if expected[0].requires_grad:
        seed = torch.randn_like(expected[0])
        assert_near(
            *(
                torch.autograd.grad(y[0], list(filter(is_trainable, tensors(inputs))), seed)
                for y, inputs in ((got, ours), (expected, theirs))
            )
        )


@each_case
def test_opcheck(name, make, reference):
    kept = make()
    arguments = tuple(x._handle if isinstance(x, ops.Quantised) else x for x in kept)
    operator = getattr(torch.ops.ninetooth, name)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # That test compares tensors, which PyTorch cannot do in fp8.
    checks += [] if name.endswith("_fp8") else ["test_schema"]
    torch.library.opcheck(
        operator.default, arguments if name in INFERENCE else tracked(arguments), test_utils=checks
    )
    if "out" in operator.overloads():
        out = tree_map(torch.zeros_like, getattr(ops, name)(*copied(kept)))
        torch.library.opcheck(operator.out, arguments, {"out": out}, test_utils=checks)


@pytest.mark.parametrize("name", ["dropout", "fast_dropout"])
def test_dropout_has_one_mask_in_both_passes(name):
    x = torch.ones(100, 100, device=DEVICE, requires_grad=True)
    y = getattr(ninetooth.torch, name)(x, 0.75, 7)
    assert y.unique().tolist() == [0, 4] and abs(y.mean() - 1) < 0.1
    assert torch.equal(torch.autograd.grad(y, x, x)[0], y)
    torch.library.opcheck(getattr(torch.ops.ninetooth, name).default, (x, 0.75, 7))


@pytest.mark.parametrize("name", ["rope", "rope_interleaved", "rotate"])
def test_rope_with_constant_tables_is_its_own_inverse(name):
    x, angles = normal(2, 5, 5, 8).requires_grad_(), normal(5, 4)
    y = getattr(ninetooth.torch, name)(x, angles.sin(), angles.cos())
    assert_near(torch.autograd.grad(y, x, y), x)


def test_one_tensor_may_be_two_inputs_and_eager_gradients_have_gradients():
    x = normal(4).requires_grad_()
    (dx,) = torch.autograd.grad(ninetooth.torch.mul(x, x).sum(), x, create_graph=True)
    assert_near((dx, torch.autograd.grad(dx.sum(), x)), (2 * x, torch.full_like(x, 2)))
    (dx,) = torch.autograd.grad(ninetooth.torch.silu(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="silu_vjp has no gradient"):
        dx.sum().backward()


def test_gguf_blocks_dequantise_in_the_framework_that_they_came_from():
    block = np.concatenate([np.float16([0.5]).view(np.uint8), np.arange(32, dtype=np.uint8)])
    weights = ops.Quantised.from_gguf(block[None], "Q8_0")
    np.testing.assert_array_equal(weights.dequantise(), [np.arange(32) / 2])
    codes, scales = np.full((1, 16), 0x52, np.uint8), np.uint8([[128]])
    np.testing.assert_array_equal(
        ops.Quantised.from_mxfp4(codes, scales).dequantise(), [[2, 6] * 16]
    )
