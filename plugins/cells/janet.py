import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("janet")
class JANET(Cell):
    """An LSTM reduced to its forget gate (van der Westhuizen and Lasenby 2018).

    s = W_f [h, x] + b_f
    h' = sigmoid(s) * h + (1 - sigmoid(s - beta)) * tanh(W_c [h, x] + b_c)

    The paper's results rest on chrono initialisation: set `chrono` to the length of the sequences.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        beta: float = 1.0,
        forget_bias: float = 1.0,
        chrono: int | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.beta = beta
        self.input = nn.Linear(input_size, 2 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        longlag.init.default_(self)
        b_f, _ = self.input.bias.detach().chunk(2)
        b_f.copy_(longlag.init.keep_bias(hidden_size, forget_bias, chrono))

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        s, g = (self.input(x) + self.recurrent(h)).chunk(2, dim=-1)
        f = self.name_gate("f", torch.sigmoid(s), retains="h")
        return (f * h + torch.sigmoid(self.beta - s) * torch.tanh(g),)
