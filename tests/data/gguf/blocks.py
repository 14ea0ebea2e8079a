"""Writes random blocks of each GGUF type, and then their f32 values from the gguf package."""

from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

WEIGHTS = 2048

# Where each type has its f16 scales.
SCALES = {
    "Q4_0": [0],
    "Q5_0": [0],
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
}


def main() -> None:
    generator = np.random.default_rng(0)
    for name in [*SCALES, "MXFP4"]:
        kind = GGMLQuantizationType[name]
        weights, size = GGML_QUANT_SIZES[kind]
        blocks = generator.integers(0, 256, (WEIGHTS // weights, size), dtype=np.uint8)
        for at in SCALES.get(name, []):
            scales = generator.normal(0, 0.01 if weights == 32 else 0.001, (len(blocks), 1))
            blocks[:, at : at + 2] = scales.astype("<f2").view(np.uint8)
        if name == "MXFP4":
            blocks[:, 0] = generator.integers(120, 128, len(blocks))
        values = quants.dequantize(blocks, kind).astype("<f4")
        Path(__file__).with_name(f"{name}.bin").write_bytes(blocks.tobytes() + values.tobytes())


if __name__ == "__main__":
    main()
