import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell
from longlag.parts import ShortConvolution


@register_cell("mamba2")
class Mamba2(Cell):
    """Mamba with one decay for each head, which makes it a form of linear attention (Dao and Gu 2024).

    u, B, C = silu(conv(W x))     dt = softplus(w . x + b)
    S' = exp(-dt A) S + dt B u^T
    y = W_o RMSNorm((S'^T C + D u) * silu(W_z x))

    The heads divide `expand * hidden_size` channels of u among them, and share B and C, of `d_state` numbers.
    """

    state_names = ("S", "window")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        heads: PositiveInt = 4,
        d_state: PositiveInt = 64,
        expand: PositiveInt = 2,
        conv: PositiveInt = 4,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.N, self.V = heads, d_state, math.ceil(expand * hidden_size / heads)
        channels = heads * self.V
        self.widths = [channels, d_state, d_state]
        self.input = nn.Linear(input_size, sum(self.widths), bias=False)
        self.conv = ShortConvolution(sum(self.widths), conv, bias=True)
        self.dt = nn.Linear(input_size, heads)
        self.dt.bias.detach().copy_(longlag.init.step_size_bias(heads))
        self.log_A = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(heads))
        self.gate = nn.Linear(input_size, channels, bias=False)
        self.norm = nn.RMSNorm(channels, eps=1e-5)
        self.out = nn.Linear(channels, hidden_size, bias=False)

    def initial_state(self, batch_size: int) -> State:
        return self.D.new_zeros(batch_size, self.heads, self.N, self.V), self.conv.empty(batch_size)

    def features(self, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        u, B, C = F.silu(self.conv(window)).split(self.widths, dim=1)
        return u.unflatten(1, (self.heads, -1)), B, C

    def step(self, x: Tensor, state: State) -> State:
        S, window = state
        window = self.conv.push(window, self.input(x))
        u, B, _ = self.features(window)
        dt = F.softplus(self.dt(x))
        a = self.name_gate("a", torch.exp(-self.log_A.exp() * dt)[..., None, None], retains="S")
        return a * S + torch.einsum("bn,bhv->bhnv", B, dt[..., None] * u), window

    def output(self, x: Tensor, state: State) -> Tensor:
        S, window = state
        u, _, C = self.features(window)
        o = torch.einsum("bn,bhnv->bhv", C, S) + self.D[:, None] * u
        return self.out(self.norm(o.flatten(1) * F.silu(self.gate(x))))
