"""The drop-in for `kernels-community/activation`, against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, run_python
from ninetooth import activation

THRESHOLD = 0.3

#: Each function's layer, and its formula for the two halves or for each element.
GATED = {
    "silu_and_mul": ("SiluAndMul", lambda g, u: F.silu(g) * u),
    "mul_and_silu": ("MulAndSilu", lambda g, u: g * F.silu(u)),
    "gelu_and_mul": ("GeluAndMul", lambda g, u: F.gelu(g) * u),
    "gelu_tanh_and_mul": ("GeluTanhAndMul", lambda g, u: F.gelu(g, approximate="tanh") * u),
    "fatrelu_and_mul": ("FatreluAndMul", lambda g, u: F.threshold(g, THRESHOLD, 0.0) * u),
}
PLAIN = {
    "silu": ("Silu", F.silu),
    "gelu": ("Gelu", F.gelu),
    "gelu_tanh": ("GeluTanh", lambda x: F.gelu(x, approximate="tanh")),
    "gelu_fast": ("FastGELU", lambda x: F.gelu(x.float(), approximate="tanh").to(x.dtype)),
    "gelu_new": (
        "NewGELU",
        lambda x: x / 2 * (torch.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1),
    ),
    "gelu_quick": ("QuickGELU", lambda x: (x * 1.702).sigmoid() * x),
}
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def gates(dtype):
    """All 65,536 values, or for `float32` a million of every usual size."""
    if dtype == torch.float32:
        return torch.randn(1 << 20, device=DEVICE) * torch.logspace(-3, 2, 1 << 20, device=DEVICE)
    return torch.arange(-(1 << 15), 1 << 15, device=DEVICE).short().view(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", GATED | PLAIN)
def test_it_has_pytorchs_bits_on_a_gpu_and_is_close_on_the_cpu(name, dtype):
    x = gates(dtype)
    if DEVICE == "cpu":
        # There PyTorch's GELU overflows on the largest values.
        x = x[~(x.abs() > 1e37)]
    settings = (THRESHOLD,) if name == "fatrelu_and_mul" else ()
    layer, formula = (GATED | PLAIN)[name]
    parts = (
        [x, torch.randn_like(x)][:: -1 if name == "mul_and_silu" else 1] if name in GATED else [x]
    )
    expected, x = formula(*parts), torch.cat(parts)
    out = torch.empty_like(expected)
    assert getattr(activation, name)(out, x, *settings) is out
    is_exact = DEVICE == "cuda" and (name in GATED or name in ("silu", "gelu", "gelu_tanh"))
    tolerance = (
        {"rtol": 0, "atol": 0} if is_exact else {"rtol": 4 * torch.finfo(dtype).eps, "atol": 1e-5}
    )
    for got in (out, getattr(activation.layers, layer)(*settings)(x)):
        torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)
    if dtype != torch.float32:
        # Rounding only once would differ in over a tenth of these.
        assert ((out != expected) & ~expected.isnan()).float().mean() < 0.01


@pytest.mark.parametrize("name", GATED | PLAIN)
def test_opcheck(name):
    x = torch.randn(7, 2, 16, device=DEVICE)
    out = x.new_zeros(7, 2, 8 if name in GATED else 16)
    torch.library.opcheck(
        getattr(activation.ops, name), (out, x, *[THRESHOLD] * name.startswith("fat"))
    )


def test_a_layer_compiles_and_takes_what_the_original_does():
    x, layer = torch.randn(3, 8, device=DEVICE), activation.layers.SiluAndMul()
    expected = F.silu(x[:, :4]) * x[:, 4:]
    torch.testing.assert_close(torch.compile(layer, fullgraph=True)(x), expected)
    torch.testing.assert_close(layer(x.requires_grad_()), expected)
    assert layer(x[:0]).shape == (0, 4)


def test_kernels_loads_a_build_that_stands_alone(tmp_path):
    digest = run_python("-m", "ninetooth.build_activation", tmp_path).split()[2]
    program = f"""
        import sys
        sys.modules["ninetooth"] = None
        import kernels, torch

        name = "kernels-community/activation"
        activation = kernels.get_kernel(name, version=1)
        x = torch.tensor([20.0, 0.5], device="{DEVICE}")
        print(activation.ops.name, activation.silu_and_mul(x.new_empty(1), x).item())

        @kernels.use_kernel_forward_from_hub("SiluAndMul")
        class Unfinished(torch.nn.Module):
            def forward(self, x):
                raise NotImplementedError

        layer = kernels.LayerRepository(name, layer_name="SiluAndMul", version=1)
        with kernels.use_kernel_mapping({{"SiluAndMul": {{"{DEVICE}": layer}}}}):
            model = kernels.kernelize(Unfinished(), mode=kernels.Mode.INFERENCE, device="{DEVICE}")
        print(model(x).item())
    """
    printed = run_python(
        "-c", program, LOCAL_KERNELS=f"kernels-community/activation={tmp_path}", HF_HUB_OFFLINE=1
    )
    assert printed.split() == [f"_activation_{DEVICE}_{digest}", "10.0", "10.0"]
