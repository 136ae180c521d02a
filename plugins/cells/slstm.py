from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("slstm")
class SLSTM(Cell):
    """The scalar LSTM of xLSTM, with an exponential input gate (Beck et al. 2024).

    i = exp(W_i [h, x] + b_i)     f = sigmoid(W_f [h, x] + b_f)     o = sigmoid(W_o [h, x] + b_o)
    c' = f * c + i * tanh(W_z [h, x] + b_z)     n' = f * n + i     h' = o * c' / n'

    c and n are stored divided by exp(m), with m' = max(log f + m, log i), which leaves h unchanged.
    A unit sees only the h of its own head. `init="xlstm"` starts as the authors do: recurrent weights at
    zero, and each head's forget biases falling from 5 to -7, more slowly in higher layers.
    """

    state_names = ("h", "c", "n", "m")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 1.0,
        chrono: int | None = None,
        heads: PositiveInt = 1,
        init: Literal["uniform", "xlstm"] = "uniform",
    ) -> None:
        super().__init__(input_size, hidden_size)
        if hidden_size % heads:
            raise longlag.LonglagError(f"heads must divide the hidden size, {hidden_size}; got {heads}.")
        if init == "xlstm" and (forget_bias, chrono) != (1.0, None):
            raise longlag.LonglagError("init=xlstm sets the forget biases. Leave out forget_bias and chrono.")
        self.heads, self.init = heads, init
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Linear(hidden_size // heads, 4 * hidden_size, bias=False)
        longlag.init.default_(self)
        _, b_f, _, _ = self.input.bias.detach().chunk(4)
        b_f.copy_(longlag.init.keep_bias(hidden_size, forget_bias, chrono))
        self.init_for_layer(0, 1)

    def init_for_layer(self, index: int, count: int) -> None:
        if self.init == "xlstm":
            nn.init.zeros_(self.recurrent.weight)
            _, b_f, _, _ = self.input.bias.detach().view(4, self.heads, -1)
            b_f.copy_(5 - 12 * torch.linspace(0, 1, b_f.shape[1]) ** (0.3 + 1.3 * index / max(count - 1, 1)))

    def initial_state(self, batch_size: int) -> State:
        h, c, n, m = super().initial_state(batch_size)
        # So low an m makes the first input the maximum, and n is at least 1 from then on.
        return h, c, n, m - 1e4

    def by_head(self, h: Tensor) -> Tensor:
        if self.heads == 1:
            return self.recurrent(h)
        weight = self.recurrent.weight.unflatten(0, (4, self.heads, -1))
        return torch.einsum("bhi,ghoi->bgho", h.unflatten(1, (self.heads, -1)), weight).flatten(1)

    def step(self, x: Tensor, state: State) -> State:
        h, c, n, m = state
        log_i, f, z, o = (self.input(x) + self.by_head(h)).chunk(4, dim=-1)
        log_f = nn.functional.logsigmoid(f) + m
        m = torch.maximum(log_f, log_i)
        i = self.name_gate("i", torch.exp(log_i - m))
        f = self.name_gate("f", torch.exp(log_f - m), retains="c")
        c, n = f * c + i * torch.tanh(z), f * n + i
        return self.name_gate("o", torch.sigmoid(o)) * c / n, c, n, m
