import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("gru_torch")
class TorchGRU(Cell):
    """The GRU of torch.nn.GRU: reset after the matrix, z weights the old state, two biases a gate.

    r = sigmoid(W_r x + b_r + U_r h + d_r)       z = sigmoid(W_z x + b_z + U_z h + d_z)
    n = tanh(W_n x + b_n + r * (U_n h + d_n))    h' = (1 - z) * n + z * h
    """

    state_names = ("h",)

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
        self.input = nn.Linear(input_size, 3 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 3 * hidden_size)
        longlag.init.default_(self)
        longlag.init.recurrent_(self.recurrent.weight, init, gain)
        _, b_z, _ = self.input.bias.detach().chunk(3)
        b_z.copy_(longlag.init.keep_bias(hidden_size, forget_bias, chrono))

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        x_r, x_z, x_n = self.input(x).chunk(3, dim=-1)
        h_r, h_z, h_n = self.recurrent(h).chunk(3, dim=-1)
        r = self.name_gate("r", torch.sigmoid(x_r + h_r))
        z = self.name_gate("z", torch.sigmoid(x_z + h_z), retains="h")
        n = torch.tanh(x_n + r * h_n)
        return ((1 - z) * n + z * h,)
