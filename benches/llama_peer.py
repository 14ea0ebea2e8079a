#!/usr/bin/env python3
"""Times batch-1 greedy decoding in transformers, in bf16, with random weights.

    python3 llama_peer.py FOLDER [--tokens N]

FOLDER has a config.json. Compare with `llama --model FOLDER --random-weights --tokens N`.
"""

import argparse
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.from_pretrained(options.folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.zeros((1, 5), dtype=torch.long)

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompt, do_sample=False, **limits).tolist()
        return time.perf_counter() - start

    # Attention may be planned anew for each length of the cache.
    seconds(options.tokens + 1)
    # The first token comes with the prompt, and is left out.
    rate = options.tokens / (seconds(options.tokens + 1) - seconds(1))
    print(f"transformers on {model.device}: {rate:.1f} tokens/s")


if __name__ == "__main__":
    main()
