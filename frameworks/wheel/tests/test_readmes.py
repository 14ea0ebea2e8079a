"""The programs of the READMEs, each of which asserts its own result."""

import re
from pathlib import Path

import pytest
from conftest import run_python

FRAMEWORKS = Path(__file__).parents[2]


@pytest.mark.parametrize("package", ["wheel", "example"])
def test_they_run(package):
    programs = re.findall(
        r"```python\n(.*?)```", (FRAMEWORKS / package / "README.md").read_text(), re.S
    )
    assert programs
    for program in programs:
        run_python("-c", program)
