"""Initialisation schemes for cells. They decide the gradient curve, so each is an option of a run."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from longlag.cell import Cell
from longlag.errors import LonglagError

Scheme = Literal["uniform", "orthogonal", "identity"]


@torch.no_grad()
def default_(cell: Cell) -> None:
    """Draw the weights of the cell's linear maps uniformly in +-1/sqrt(hidden), and zero their biases."""
    bound = 1 / math.sqrt(cell.hidden_size)
    for module in cell.modules():
        if isinstance(module, nn.Linear):
            module.weight.uniform_(-bound, bound)
            if module.bias is not None:
                module.bias.zero_()


@torch.no_grad()
def recurrent_(weight: Tensor, scheme: Scheme, gain: float = 1.0) -> None:
    """Set each gate's square block of `weight`, `[gates * hidden, hidden]`, and scale it by `gain`.

    `uniform` keeps the values that `default_` drew.
    """
    for block in weight.split(weight.shape[1]):
        if scheme == "orthogonal":
            nn.init.orthogonal_(block)
        elif scheme == "identity":
            nn.init.eye_(block)
    weight.mul_(gain)


def keep_bias(hidden_size: int, forget_bias: float, chrono: int | None) -> Tensor:
    """The bias, `[hidden]`, of a gate that keeps the old state.

    With `chrono`, the longest expected lag, it is ln u for u uniform in [1, chrono - 1], so that a unit
    starts with a memory of 1 + u steps (Tallec and Ollivier 2018). Otherwise it is `forget_bias`.
    """
    if chrono is None:
        return torch.full((hidden_size,), float(forget_bias))
    if chrono < 2:
        raise LonglagError(f"chrono is the longest expected lag and must be at least 2, got {chrono}.")
    return torch.empty(hidden_size).uniform_(1, chrono - 1).log()


@torch.no_grad()
def lstm_bias_(bias: Tensor, forget_bias: float, chrono: int | None) -> None:
    """Set the forget gate's part of a bias for gates i, f, g and o; with `chrono`, i gets its negative."""
    b_i, b_f, _, _ = bias.chunk(4)
    b_f.copy_(keep_bias(len(b_f), forget_bias, chrono))
    if chrono is not None:
        b_i.copy_(-b_f)


def step_size_bias(count: int) -> Tensor:
    """Biases, `[count]`, whose softplus is log-uniform in [0.001, 0.1]: Mamba's first step sizes."""
    return torch.empty(count).uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
