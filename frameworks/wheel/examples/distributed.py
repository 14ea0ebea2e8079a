"""Trains a small model with ninetooth's operators through DistributedDataParallel, on the CPU.

    torchrun --standalone --nproc-per-node 2 distributed.py

The processes share one cache, so each kernel is tuned once. With `--eager` it uses PyTorch's
operators, for comparison.
"""

import json
import sys

import ninetooth
import ninetooth.torch as ours
import torch
import torch.distributed as distributed
import torch.nn.functional as functional
from torch import Tensor, nn

TOKENS, WIDTH, CLASSES, STEPS = 256, 128, 16, 30


class Model(nn.Module):
    def __init__(self, is_eager: bool) -> None:
        super().__init__()
        self.is_eager = is_eager
        self.norm = nn.Parameter(torch.ones(WIDTH))
        self.gate_and_up = nn.Linear(WIDTH, 2 * WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        if self.is_eager:
            gate, up = self.gate_and_up(functional.rms_norm(x, [WIDTH], self.norm, 1e-6)).chunk(
                2, -1
            )
            return functional.cross_entropy(self.head(functional.silu(gate) * up), targets)
        x = ours.silu_and_mul(self.gate_and_up(ours.rms_norm(x, self.norm)))
        logits: Tensor = self.head(x)
        return ours.cross_entropy(logits, targets).mean()


def main() -> None:
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(Model("--eager" in sys.argv))
    optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
    x = torch.randn(TOKENS, WIDTH)
    targets = x[:, :CLASSES].argmax(-1)
    losses = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = model(x, targets)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    report = {"rank": rank, "losses": losses, **ninetooth.counters()._asdict()}
    sys.stdout.write(json.dumps(report) + "\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
