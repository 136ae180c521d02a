"""Small pieces that several cells share. They work on one step, `[batch, ...]`."""

import math

import torch
from torch import Tensor, nn


class ShortConvolution(nn.Module):
    """A causal convolution of each channel by itself, over a window that the cell keeps in its state.

    The window is `[batch, width, channels]`, oldest step first. A width of 1 mixes nothing over time.
    """

    def __init__(self, channels: int, width: int, bias: bool = False) -> None:
        super().__init__()
        bound = 1 / math.sqrt(width)  # as in nn.Conv1d
        weight = torch.empty(width, channels)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound) if width > 1 else weight.fill_(1))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def empty(self, batch_size: int) -> Tensor:
        """The window before the first step."""
        return self.weight.new_zeros(batch_size, *self.weight.shape)

    def push(self, window: Tensor, x: Tensor) -> Tensor:
        """The window without its oldest step, and with `x`, `[batch, channels]`, as its newest."""
        return torch.cat([window[:, 1:], x[:, None]], dim=1)

    def forward(self, window: Tensor) -> Tensor:
        mixed = (window * self.weight).sum(1)
        return mixed if self.bias is None else mixed + self.bias


class BlockDiagonal(nn.Module):
    """A linear map of `blocks * size` features that mixes them only within each block."""

    def __init__(self, blocks: int, size: int, std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(blocks, size, size) * std)

    def forward(self, x: Tensor) -> Tensor:
        blocks = x.unflatten(1, (len(self.weight), -1))
        return torch.einsum("bni,noi->bno", blocks, self.weight).flatten(1)


def unit(x: Tensor) -> Tensor:
    """`x` scaled to length 1 along its last axis. Unlike `F.normalize`, it is smooth at zero."""
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
