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
        b_i, b_f, _, _ = self.input.bias.detach().chunk(4)
        b_f.copy_(longlag.init.keep_bias(hidden_size, forget_bias, chrono))
        if chrono is not None:
            b_i.copy_(-b_f)

    def step(self, x: Tensor, state: State) -> State:
        h, c = state
        i, f, g, o = (self.input(x) + self.recurrent(h)).chunk(4, dim=-1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c
