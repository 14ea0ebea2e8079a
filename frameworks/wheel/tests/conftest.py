"""The tests run on the GPU if PyTorch has one, and else on the CPU."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if DEVICE == "cpu":
    os.environ.setdefault("NINETOOTH_TUNE", "off")

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def run_python(*arguments, **variables):
    """What another Python process prints."""
    command = [sys.executable, *(textwrap.dedent(str(argument)) for argument in arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout
