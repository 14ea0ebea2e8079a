"""ninetooth's operators, for any DLPack tensor. `ninetooth.torch` has them with gradients."""

from typing import NamedTuple

from . import _native, ops
from ._launch import Array
from ._native import Fusion, Kernel, __version__, export_bundle, import_bundle

__all__ = [
    "Array",
    "Counters",
    "Fusion",
    "Kernel",
    "__version__",
    "counters",
    "export_bundle",
    "import_bundle",
    "ops",
]


class Counters(NamedTuple):
    """The variants that were compiled, the races that were run, and the cache's hits."""

    compiled: int
    tuned: int
    from_cache: int


def counters(gpu: int | None = None) -> Counters:
    """What this process has done on the CPU, or on a GPU."""
    return Counters(*_native.counters(gpu))
