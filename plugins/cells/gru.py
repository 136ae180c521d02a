import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("gru")
class GRU(Cell):
    """The gated recurrent unit of Chung et al. 2014: reset before the matrix, z weights the candidate.

    r = sigmoid(W_r [h, x] + b_r)     z = sigmoid(W_z [h, x] + b_z)
    n = tanh(W_h [r * h, x] + b_h)    h' = (1 - z) * h + z * n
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
        self.recurrent = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        self.candidate = nn.Linear(hidden_size, hidden_size, bias=False)
        longlag.init.default_(self)
        longlag.init.recurrent_(self.recurrent.weight, init, gain)
        longlag.init.recurrent_(self.candidate.weight, init, gain)
        _, b_z, _ = self.input.bias.detach().chunk(3)
        b_z.copy_(-longlag.init.keep_bias(hidden_size, forget_bias, chrono))

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        x_r, x_z, x_n = self.input(x).chunk(3, dim=-1)
        h_r, h_z = self.recurrent(h).chunk(2, dim=-1)
        r = self.name_gate("r", torch.sigmoid(x_r + h_r))
        z = torch.sigmoid(x_z + h_z)
        n = torch.tanh(x_n + self.candidate(r * h))
        return (self.name_gate("1-z", 1 - z, retains="h") * h + z * n,)
