"""The adding problem in plain PyTorch, with no validation, files or logging: the peer of a whole command.

`python scripts/bare_pytorch.py GRU|LSTM STEPS LENGTH BATCH WIDTH`
"""

import sys

import torch
from torch import nn


def train(kind: str, steps: int, length: int, batch: int, width: int) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # as longlag does, or a vanishing gradient would slow the peer down
    layer, readout = getattr(nn, kind)(2, width, batch_first=True), nn.Linear(width, 1)
    parameters = [*layer.parameters(), *readout.parameters()]
    optimizer, rows = torch.optim.Adam(parameters, lr=0.003), torch.arange(batch)
    for _ in range(steps):
        values, marks = torch.rand(batch, length), torch.zeros(batch, length)
        marks[rows, torch.randint(length // 2, (batch,))] = 1
        marks[rows, torch.randint(length // 2, length, (batch,))] = 1
        y, _ = layer(torch.stack([values, marks], -1))
        loss = nn.functional.mse_loss(readout(y[:, -1]).squeeze(1), (values * marks).sum(1))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
