"""The example of a user's own package."""

import my_kernels
import ninetooth.torch
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import normal
from torch._dynamo.testing import CompileCounterWithBackend

squared_relu = ninetooth.torch.register(my_kernels.squared_relu, "my_kernels")
add_norm = ninetooth.torch.register(my_kernels.add_norm, "my_kernels")


def eager_add_norm(x, residual, weight, eps):
    return x + residual, F.rms_norm(x + residual, weight.shape, weight, eps)


def test_numpy_arrays_by_position_and_by_name():
    x, out = np.float16([-1, 3]), np.zeros(2, np.float16)
    my_kernels.squared_relu(x, out=out, scale=2)
    assert out.tolist() == [0, 18]
    total, y = my_kernels.add_norm(x, np.float16([3, -5]), weight=np.float16([1, 4]), eps=0)
    assert (total.tolist(), y.tolist(), y.dtype) == ([2, -2], [1, -4], np.float16)
    my_kernels.add_norm(x, x, x, 0.0, out=(x, out))
    assert x.tolist() == [-2, 6]


@pytest.mark.parametrize(
    ("positional", "named", "words"),
    [
        ((1, 2), {}, "`out` is missing"),
        ((1, 2, 3, 4), {}, "3 argument"),
        ((1,), {"x": 1}, "`x` is no parameter"),
    ],
)
def test_arguments_that_do_not_fit_the_signature(positional, named, words):
    with pytest.raises(TypeError, match=words):
        my_kernels.squared_relu(*positional, **named)


def test_a_failed_assertion_is_an_exception():
    x = normal(4).log()
    x[0] = torch.nan
    with pytest.raises(AssertionError, match="`x` has a NaN"):
        my_kernels.squared_relu(x, 1.0, torch.empty_like(x))
        my_kernels.squared_relu.synchronize()


def test_opcheck():
    torch.library.opcheck(
        torch.ops.my_kernels.squared_relu.default, (normal(3, 5), 2.0, normal(3, 5))
    )
    inputs = [x.requires_grad_() for x in (normal(3, 5), normal(3, 5), normal(5))]
    torch.library.opcheck(torch.ops.my_kernels.add_norm.default, (*inputs, 0.1))


def test_a_fusion_compiles_once_for_all_sizes_and_has_gradients():
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda *inputs: add_norm(*inputs, 0.1), fullgraph=True, dynamic=True, backend=backend
    )
    for rows, width in ((3, 5), (4, 9), (7, 6)):
        inputs = [
            x.contiguous().requires_grad_()
            for x in (normal(rows, width), normal(width), normal(width))
        ]
        seeds = normal(rows, width), normal(rows, width)
        results = compiled(*inputs), eager_add_norm(*inputs, 0.1)
        torch.testing.assert_close(
            *((own, torch.autograd.grad(own, inputs, seeds)) for own in results)
        )
    assert backend.frame_count == 1
    assert "add_norm" in my_kernels.add_norm.explain(*(x.detach() for x in inputs), 0.1)
