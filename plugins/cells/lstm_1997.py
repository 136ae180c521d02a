import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("lstm_1997")
class OriginalLSTM(Cell):
    """Long short-term memory as first published, without a forget gate (Hochreiter and Schmidhuber 1997).

    i = sigmoid(W_i [h, x] + b_i)            o = sigmoid(W_o [h, x] + b_o)
    g = 4 sigmoid(W_c [h, x] + b_c) - 2      c' = c + i * g
    h' = o * (2 sigmoid(c') - 1)

    Each unit has gates of its own, and the gradient is not truncated as it was in the paper. Nothing ever
    leaves c, so the input gate starts nearly closed, at `input_bias`.
    """

    state_names = ("h", "c")

    def __init__(self, input_size: int, hidden_size: int, input_bias: float = -3.0) -> None:
        super().__init__(input_size, hidden_size)
        self.input = nn.Linear(input_size, 3 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        longlag.init.default_(self)
        b_i, _, _ = self.input.bias.detach().chunk(3)
        b_i.fill_(input_bias)

    def step(self, x: Tensor, state: State) -> State:
        h, c = state
        i, g, o = (self.input(x) + self.recurrent(h)).chunk(3, dim=-1)
        i = self.name_gate("i", torch.sigmoid(i))
        o = self.name_gate("o", torch.sigmoid(o))
        c = c + i * (4 * torch.sigmoid(g) - 2)
        return o * (2 * torch.sigmoid(c) - 1), c
