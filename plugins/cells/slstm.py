import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("slstm")
class SLSTM(Cell):
    """The scalar LSTM of xLSTM, with an exponential input gate and one head (Beck et al. 2024).

    i = exp(W_i [h, x] + b_i)     f = sigmoid(W_f [h, x] + b_f)     o = sigmoid(W_o [h, x] + b_o)
    c' = f * c + i * tanh(W_z [h, x] + b_z)     n' = f * n + i     h' = o * c' / n'

    c and n are stored divided by exp(m), with m' = max(log f + m, log i), which leaves h unchanged.
    """

    state_names = ("h", "c", "n", "m")

    def __init__(
        self, input_size: int, hidden_size: int, forget_bias: float = 1.0, chrono: int | None = None
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        longlag.init.default_(self)
        _, b_f, _, _ = self.input.bias.detach().chunk(4)
        b_f.copy_(longlag.init.keep_bias(hidden_size, forget_bias, chrono))

    def initial_state(self, batch_size: int) -> State:
        h, c, n, m = super().initial_state(batch_size)
        # So low an m makes the first input the maximum, and n is at least 1 from then on.
        return h, c, n, m - 1e4

    def step(self, x: Tensor, state: State) -> State:
        h, c, n, m = state
        log_i, f, z, o = (self.input(x) + self.recurrent(h)).chunk(4, dim=-1)
        log_f = nn.functional.logsigmoid(f) + m
        m = torch.maximum(log_f, log_i)
        i = self.name_gate("i", torch.exp(log_i - m))
        f = self.name_gate("f", torch.exp(log_f - m), retains="c")
        c, n = f * c + i * torch.tanh(z), f * n + i
        return self.name_gate("o", torch.sigmoid(o)) * c / n, c, n, m
