import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("lstm")
class LSTM(Cell):
    """Long short-term memory with a forget gate (Gers, Schmidhuber and Cummins 2000).

    i = sigmoid(W_i [h, x] + b_i)    f = sigmoid(W_f [h, x] + b_f)
    g = tanh(W_c [h, x] + b_c)       o = sigmoid(W_o [h, x] + b_o)
    c' = f * c + i * g               h' = o * tanh(c')
    """

    state_names = ("h", "c")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 1.0,
        chrono: int | None = None,
        init: longlag.init.Scheme = "uniform",
        gain: float = 1.0,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        longlag.init.default_(self)
        longlag.init.recurrent_(self.recurrent.weight, init, gain)
        longlag.init.lstm_bias_(self.input.bias, forget_bias, chrono)

    def step(self, x: Tensor, state: State) -> State:
        h, c = state
        i, f, g, o = (self.input(x) + self.recurrent(h)).chunk(4, dim=-1)
        i = self.name_gate("i", torch.sigmoid(i))
        f = self.name_gate("f", torch.sigmoid(f), retains="c")
        o = self.name_gate("o", torch.sigmoid(o))
        c = f * c + i * torch.tanh(g)
        return o * torch.tanh(c), c
