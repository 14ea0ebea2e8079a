"""The graphs of real models that `benches/graphs.py` times."""

from pathlib import Path

from conftest import run_python

#: The kernels of the forward and the backward pass, where those are not one each.
KERNELS = {
    "linear_gelu": "1 + 3",
    "qk_norm_rope": "2 + 2",
    "group_norm_silu": "1 + 2",
    "adaptive_layer_norm": "1 + 2",
    "squeeze_and_excite": "1 + 2",
    "cross_entropy": "3 + 3",
    "cosine_similarity": "1 + 2",
    "kl_loss": "2 + 1",
    "adam_step": "1",
}


def test_they_agree_with_pytorch_in_few_kernels():
    printed = run_python(Path(__file__).parents[3] / "benches" / "graphs.py", "--check")
    kernels = dict(line.strip().split(maxsplit=1) for line in printed.splitlines())
    assert len(kernels) >= 20
    assert {name: own for name, own in kernels.items() if own != "1 + 1"} == KERNELS
