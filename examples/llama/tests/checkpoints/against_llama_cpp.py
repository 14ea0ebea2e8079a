"""Quantises a Llama model with llama.cpp, and compares both programs' logits on each file.

    python3 against_llama_cpp.py FOLDER_OF_SMOLLM2 PATH_OF_LLAMA

llama.cpp's programs must be on PATH. It rounds its activations to 8 bits, so transformers is run
too, on the weights that the gguf package reads from each file. A distance is the deviation of the
differences over that of the logits.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from convert import Array, Type, write_gguf
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "In 1969, after 8 days in space, the crew of Apollo 11 came back to"
MIXTURES = ["Q8_0", "Q5_0", "Q4_0", "Q5_K_M", "Q4_K_M"]


def run(*words: str | Path) -> None:
    subprocess.run(words, check=True, capture_output=True)


def distance(got: Array, expected: Array) -> float:
    return float((got - expected).std() / expected.std())


def main() -> None:
    folder, llama = map(Path, sys.argv[1:])
    config = json.loads((folder / "config.json").read_text())
    tensors = {
        name: it.float().numpy() for name, it in load_file(folder / "model.safetensors").items()
    }
    ids = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        whole = work / "whole.gguf"
        write_gguf(whole, config, tensors, folder / "tokenizer.json", "smollm", lambda _: Type.F16)
        for mixture in MIXTURES:
            file = work / f"{mixture}.gguf"
            run("llama-quantize", whole, file, mixture)
            run(
                llama,
                "--model",
                file,
                "--prompt",
                PROMPT,
                "--tokens",
                "0",
                "--logits",
                work / "ours.json",
            )
            run(
                "llama-debug",
                "-m",
                file,
                "-p",
                PROMPT,
                "--save-logits",
                "--logits-output-dir",
                work,
            )
            ours = np.array(json.loads((work / "ours.json").read_text())[0], np.float32)
            theirs = np.fromfile(work / f"llamacpp-{mixture}.bin", np.float32)
            model = AutoModelForCausalLM.from_pretrained(
                work, gguf_file=file.name, dtype=torch.float32
            )
            exact = model(ids).logits[0, -1].detach().numpy()
            print(
                f"{mixture}: ours to transformers {distance(ours, exact):.1e},",
                f"llama.cpp to transformers {distance(theirs, exact):.1e},",
                f"ours to llama.cpp {distance(ours, theirs):.1e},",
                f"same token: {ours.argmax() == theirs.argmax()}",
            )


if __name__ == "__main__":
    main()
