"""Writes `ninetooth.activation` as a repository that Hugging Face's `kernels` loads.

The repository stands alone: it has a copy of the extension module, and needs only PyTorch.
"""

import argparse
import hashlib
import json
from pathlib import Path

from . import _native

BACKENDS = ("cuda", "cpu")
SOURCES = ("__init__.py", "_ops.py", "layers.py")


def build(repository: Path) -> str:
    """Writes `build/torch-cuda` and `build/torch-cpu`, and gives the hash of their content."""
    extension = Path(_native.__file__)
    files = {name: (Path(__file__).parent / "activation" / name).read_bytes() for name in SOURCES}
    files[extension.name] = extension.read_bytes()
    # Different builds can then be loaded into one process.
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    for backend in BACKENDS:
        name = f"_activation_{backend}_{digest}"
        metadata = {
            "name": "activation",
            "id": name,
            "version": 1,
            "license": "MIT OR Apache-2.0",
            "python-depends": [],
            "backend": {"type": backend},
        }
        generated = {
            "metadata.json": json.dumps(metadata, indent=2) + "\n",
            "_build.py": f'from ._native import activation as kernels\n\nNAMESPACE = "{name}"\n',
        }
        folder = repository / "build" / f"torch-{backend}"
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in (
            files | {key: text.encode() for key, text in generated.items()}
        ).items():
            # A process may have the old extension mapped, so it is replaced and not overwritten.
            partial = folder / f"{file}.part"
            partial.write_bytes(content)
            partial.replace(folder / file)
    return digest


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m ninetooth.build_activation", description=__doc__
    )
    parser.add_argument("repository", type=Path, help="the folder to write `build` into")
    repository = parser.parse_args().repository
    try:
        digest = build(repository)
    except OSError as error:
        parser.exit(1, f"error: {error}\n")
    print(f"wrote build {digest} to {repository / 'build'}")


if __name__ == "__main__":
    main()
