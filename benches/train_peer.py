"""Trains the model of examples/train.rs in PyTorch, and compares the losses.

cargo run --release --example train | python3 benches/train_peer.py
"""

import itertools
import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

TEXT = b"a kernel arranges tensors into tiles, and says what one program does with its tiles. "
VOCABULARY, BATCH, LENGTH, WIDTH, HEADS, LAYERS = 128, 8, 32, 64, 4, 2
MODEL = [[VOCABULARY, WIDTH], [LENGTH, WIDTH], [WIDTH], [WIDTH, VOCABULARY]]
LAYER = [
    [WIDTH],
    [WIDTH, 3 * WIDTH],
    [WIDTH, WIDTH],
    [WIDTH],
    [WIDTH, 4 * WIDTH],
    [4 * WIDTH, WIDTH],
]


def initial_parameters() -> list[Tensor]:
    seed = 1
    parameters = []
    for shape in MODEL + LAYER * LAYERS:
        values = []
        for _ in range(math.prod(shape)):
            seed = (seed * 1_664_525 + 1_013_904_223) % 2**32
            values.append(1.0 if len(shape) == 1 else ((seed >> 8) / 2**24 - 0.5) / 4)
        parameters.append(torch.tensor(values).reshape(shape).requires_grad_())
    return parameters


def loss_of(tokens: Tensor, parameters: list[Tensor]) -> Tensor:
    embedding, positions, last_norm, head = parameters[: len(MODEL)]
    x = embedding[tokens[:, :-1]] + positions
    for first in range(len(MODEL), len(parameters), len(LAYER)):
        first_norm, qkv, output, second_norm, up, down = parameters[first : first + len(LAYER)]
        parts = (F.rms_norm(x, [WIDTH], first_norm, 1e-5) @ qkv).chunk(3, -1)
        q, k, v = (part.unflatten(-1, [HEADS, -1]).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2) @ output
        x = x + F.gelu(F.rms_norm(x, [WIDTH], second_norm, 1e-5) @ up) @ down
    logits = F.rms_norm(x, [WIDTH], last_norm, 1e-5) @ head
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    parameters = initial_parameters()
    optimiser = torch.optim.AdamW(parameters, lr=3e-3, weight_decay=0.01)
    differences = []
    for number, line in enumerate(sys.stdin, 1):
        text = itertools.islice(
            itertools.cycle(TEXT), 7 * number, 7 * number + BATCH * (LENGTH + 1)
        )
        loss = loss_of(torch.tensor(list(text)).reshape(BATCH, -1), parameters)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        differences.append(abs(loss.item() - float(line.split()[-1])))
        print(f"{line.strip()}, and in PyTorch {loss.item():.5f}")
    print(f"the largest difference is {max(differences):.1e}")
    sys.exit(not all(difference < 1e-3 for difference in differences))


if __name__ == "__main__":
    main()
