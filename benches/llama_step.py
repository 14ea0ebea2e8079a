#!/usr/bin/env python3
"""Times a training step of transformers' Llama: plain, with ninetooth, and with Liger.

    python3 llama_step.py MODEL_FOLDER [--layers 4] [--batch 4] [--seq 2048]

The folder needs only a config.json, since the weights are random. A step is the forward and the
backward pass in bf16. Liger patches transformers itself, so each contender has a process, and they
take turns. A time is the median of five rounds of five steps, after one to warm up.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout

from turns import exchange

CONTENDERS = ("plain", "ninetooth", "liger")
ROUNDS = 5
STEPS = 5

Figures = dict[str, float]


def trainer(options: argparse.Namespace) -> Callable[[], Figures]:
    """Makes one contender's model, and gives a function that times a round."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.only == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(
        options.model, num_hidden_layers=options.layers
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(config.vocab_size, (options.batch, options.seq))
    if options.only == "ninetooth":
        from ninetooth.transformers import patch

        patch(model)

    def one_round() -> Figures:
        times = []
        for _ in range(STEPS):
            start = time.perf_counter()
            model.zero_grad()
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            # Reading it waits for the backward pass too, which is on the same stream.
            value = loss.item()
            times.append(time.perf_counter() - start)
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
        return {"ms": statistics.median(times) * 1e3, "GiB": peak / 2**30, "loss": value}

    return one_round


def serve(options: argparse.Namespace) -> None:
    """Answers each line of the standard input with the figures of a round."""
    answers = sys.stdout
    with redirect_stdout(sys.stderr):
        one_round = trainer(options)
        for _ in sys.stdin:
            print(json.dumps(one_round()), file=answers, flush=True)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("model")
    for name, default in (("layers", 4), ("batch", 4), ("seq", 2048)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", choices=CONTENDERS)
    options = parser.parse_args()
    if options.only:
        return serve(options)

    def start(contender: str) -> "subprocess.Popen[str]":
        command = [sys.executable, *sys.argv, "--only", contender]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with ExitStack() as stack:
        running = {name: stack.enter_context(start(name)) for name in CONTENDERS}
        _, *rounds = [
            {name: json.loads(exchange(own, name)) for name, own in running.items()}
            for _ in range(1 + ROUNDS)
        ]
    for contender in CONTENDERS:
        medians = {
            key: statistics.median(own[contender][key] for own in rounds)
            for key in rounds[0][contender]
        }
        print(f"{contender:10}", *(f"{value:9.3f} {key}" for key, value in medians.items()))


if __name__ == "__main__":
    main()
