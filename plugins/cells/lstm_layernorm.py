import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("lstm_layernorm")
class LayerNormLSTM(Cell):
    """An LSTM with layer normalisation (Ba, Kiros and Hinton 2016).

    i, f, g, o = LN(W x) + LN(U h) + b
    c' = sigmoid(f) * c + sigmoid(i) * tanh(g)     h' = sigmoid(o) * tanh(LN(c'))

    Each LN has a learned gain. The shifts of the first two would only add to b, so b stands for them.
    """

    state_names = ("h", "c")

    def __init__(
        self, input_size: int, hidden_size: int, forget_bias: float = 1.0, chrono: int | None = None
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.input = nn.Linear(input_size, 4 * hidden_size, bias=False)
        self.recurrent = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.input_norm = nn.LayerNorm(4 * hidden_size)
        self.recurrent_norm = nn.LayerNorm(4 * hidden_size, bias=False)
        self.cell_norm = nn.LayerNorm(hidden_size)
        longlag.init.default_(self)
        longlag.init.lstm_bias_(self.input_norm.bias, forget_bias, chrono)

    def step(self, x: Tensor, state: State) -> State:
        h, c = state
        drive = self.input_norm(self.input(x)) + self.recurrent_norm(self.recurrent(h))
        i, f, g, o = drive.chunk(4, dim=-1)
        f = self.name_gate("f", torch.sigmoid(f), retains="c")
        c = f * c + self.name_gate("i", torch.sigmoid(i)) * torch.tanh(g)
        return self.name_gate("o", torch.sigmoid(o)) * torch.tanh(self.cell_norm(c)), c
