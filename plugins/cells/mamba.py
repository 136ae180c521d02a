import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell
from longlag.parts import ShortConvolution


@register_cell("mamba")
class Mamba(Cell):
    """The selective state space layer, S6, with its convolution and gate (Gu and Dao 2023).

    u = silu(conv(W x))     B, C = W_B u, W_C u     dt = softplus(W_2 W_1 u + b)
    a[c, n] = exp(-dt[c] A[c, n])
    h'[c, n] = a[c, n] h[c, n] + dt[c] u[c] B[n]
    y = W_o ((h' C + D * u) * silu(W_z x))

    There are `expand * hidden_size` channels c, each with `d_state` numbers n. `negative_eigenvalues` puts
    2 a - 1 in the place of a (Grazzi et al. 2025).
    """

    state_names = ("h", "window")
    no_decay = ("log_A",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        d_state: PositiveInt = 16,
        expand: PositiveInt = 2,
        conv: PositiveInt = 4,
        negative_eigenvalues: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size)
        channels, rank = expand * hidden_size, math.ceil(hidden_size / 16)
        self.negative_eigenvalues = negative_eigenvalues
        self.widths = [rank, d_state, d_state]
        self.input = nn.Linear(input_size, channels, bias=False)
        self.conv = ShortConvolution(channels, conv, bias=True)
        self.select = nn.Linear(channels, sum(self.widths), bias=False)
        self.dt = nn.Linear(rank, channels)
        self.dt.bias.detach().copy_(longlag.init.step_size_bias(channels))
        self.log_A = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))
        self.gate = nn.Linear(input_size, channels, bias=False)
        self.out = nn.Linear(channels, hidden_size, bias=False)

    def initial_state(self, batch_size: int) -> State:
        return self.D.new_zeros(batch_size, *self.log_A.shape), self.conv.empty(batch_size)

    def features(self, window: Tensor) -> tuple[Tensor, ...]:
        u = F.silu(self.conv(window))
        return u, *self.select(u).split(self.widths, dim=1)

    def step(self, x: Tensor, state: State) -> State:
        h, window = state
        window = self.conv.push(window, self.input(x))
        u, low_rank, B, _ = self.features(window)
        dt = F.softplus(self.dt(low_rank))
        a = torch.exp(dt[..., None] * -self.log_A.exp())
        a = self.name_gate("a", 2 * a - 1 if self.negative_eigenvalues else a, retains="h")
        return a * h + torch.einsum("bc,bn->bcn", dt * u, B), window

    def output(self, x: Tensor, state: State) -> Tensor:
        h, window = state
        u, _, _, C = self.features(window)
        return self.out((torch.einsum("bcn,bn->bc", h, C) + self.D * u) * F.silu(self.gate(x)))
