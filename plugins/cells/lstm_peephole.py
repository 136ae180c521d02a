import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("lstm_peephole")
class PeepholeLSTM(Cell):
    """An LSTM whose gates see the cell state (Gers and Schmidhuber 2000).

    i = sigmoid(W_i [h, x] + p_i * c + b_i)     f = sigmoid(W_f [h, x] + p_f * c + b_f)
    c' = f * c + i * tanh(W_c [h, x] + b_c)     o = sigmoid(W_o [h, x] + p_o * c' + b_o)
    h' = o * tanh(c')
    """

    state_names = ("h", "c")

    def __init__(
        self, input_size: int, hidden_size: int, forget_bias: float = 1.0, chrono: int | None = None
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.peephole = nn.Parameter(torch.zeros(3, hidden_size))
        longlag.init.default_(self)
        longlag.init.lstm_bias_(self.input.bias, forget_bias, chrono)

    def step(self, x: Tensor, state: State) -> State:
        h, c = state
        p_i, p_f, p_o = self.peephole
        i, f, g, o = (self.input(x) + self.recurrent(h)).chunk(4, dim=-1)
        i = self.name_gate("i", torch.sigmoid(i + p_i * c))
        f = self.name_gate("f", torch.sigmoid(f + p_f * c), retains="c")
        c = f * c + i * torch.tanh(g)
        o = self.name_gate("o", torch.sigmoid(o + p_o * c))
        return o * torch.tanh(c), c
