import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from longlag import Cell, State, register_cell
from longlag.parts import BlockDiagonal, ShortConvolution


@register_cell("rglru")
class RGLRU(Cell):
    """The real-gated linear recurrent unit, in Griffin's recurrent block (De et al. 2024).

    u = conv(W x + b)     r = sigmoid(W_r u + b_r)     i = sigmoid(W_i u + b_i)
    a = exp(-8 r softplus(Lambda))
    h' = a * h + sqrt(1 - a^2) * i * u     y = W_o (h' * gelu(W_g x + b_g)) + b_o

    W_r and W_i have one block for each head. exp(-softplus(Lambda)) starts between 0.9 and 0.999.
    """

    state_names = ("h", "window")

    def __init__(
        self, input_size: int, hidden_size: int, heads: PositiveInt = 4, conv: PositiveInt = 4
    ) -> None:
        super().__init__(input_size, hidden_size)
        size = math.ceil(hidden_size / heads)
        channels = heads * size
        self.input = nn.Linear(input_size, channels)
        self.conv = ShortConvolution(channels, conv, bias=True)
        self.r, self.i = (BlockDiagonal(heads, size, 1 / math.sqrt(size)) for _ in range(2))
        self.b_r, self.b_i = (nn.Parameter(torch.zeros(channels)) for _ in range(2))
        radius = torch.empty(channels).uniform_(0.9**2, 0.999**2).sqrt()
        self.Lambda = nn.Parameter((1 / radius - 1).log())
        self.gate = nn.Linear(input_size, channels)
        self.out = nn.Linear(channels, hidden_size)

    def initial_state(self, batch_size: int) -> State:
        return self.Lambda.new_zeros(batch_size, len(self.Lambda)), self.conv.empty(batch_size)

    def step(self, x: Tensor, state: State) -> State:
        h, window = state
        window = self.conv.push(window, self.input(x))
        u = self.conv(window)
        log_a = -8 * torch.sigmoid(self.r(u) + self.b_r) * F.softplus(self.Lambda)
        a = self.name_gate("a", torch.exp(log_a), retains="h")
        i = self.name_gate("i", torch.sigmoid(self.i(u) + self.b_i))
        # The root's slope is infinite at a = 1, which a closed gate r reaches by rounding.
        return a * h + torch.sqrt(1e-12 - torch.expm1(2 * log_a)) * i * u, window

    def output(self, x: Tensor, state: State) -> Tensor:
        return self.out(state[0] * F.gelu(self.gate(x), approximate="tanh"))
