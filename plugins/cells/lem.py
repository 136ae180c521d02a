import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("lem")
class LEM(Cell):
    """Long expressive memory, with two learned step sizes (Rusch, Mishra, Erichson and Mahoney 2022).

    a = dt * sigmoid(W_a [y, x] + b_a)    z' = (1 - a) * z + a * tanh(W_z [y, x] + b_z)
    d = dt * sigmoid(W_d [y, x] + b_d)    y' = (1 - d) * y + d * tanh(W_y [z', x] + b_y)

    A smaller `dt` gives a longer memory.
    """

    state_names = ("y", "z")

    def __init__(self, input_size: int, hidden_size: int, dt: float = 1.0) -> None:
        super().__init__(input_size, hidden_size)
        self.dt = dt
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.coupling = nn.Linear(hidden_size, hidden_size, bias=False)
        longlag.init.default_(self)

    def step(self, x: Tensor, state: State) -> State:
        y, z = state
        x_a, x_d, x_z, x_y = self.input(x).chunk(4, dim=-1)
        y_a, y_d, y_z = self.recurrent(y).chunk(3, dim=-1)
        a, d = self.dt * torch.sigmoid(x_a + y_a), self.dt * torch.sigmoid(x_d + y_d)
        z = self.name_gate("1-a", 1 - a, retains="z") * z + a * torch.tanh(x_z + y_z)
        y = self.name_gate("1-d", 1 - d, retains="y") * y + d * torch.tanh(x_y + self.coupling(z))
        return y, z
