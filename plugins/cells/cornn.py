import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("cornn")
class CoRNN(Cell):
    """Coupled, damped oscillators with position y and velocity z (Rusch and Mishra 2021).

    z' = z + dt * (tanh(W [y, z, x] + b) - gamma * y - epsilon * z)
    y' = y + dt * z'

    This is the form with explicit damping. A smaller `dt` gives a longer memory.
    """

    state_names = ("y", "z")

    def __init__(
        self, input_size: int, hidden_size: int, dt: float = 0.05, gamma: float = 1.0, epsilon: float = 1.0
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.dt, self.gamma, self.epsilon = dt, gamma, epsilon
        self.input = nn.Linear(input_size, hidden_size)
        self.position = nn.Linear(hidden_size, hidden_size, bias=False)
        self.velocity = nn.Linear(hidden_size, hidden_size, bias=False)
        longlag.init.default_(self)

    def step(self, x: Tensor, state: State) -> State:
        y, z = state
        force = torch.tanh(self.input(x) + self.position(y) + self.velocity(z))
        z = z + self.dt * (force - self.gamma * y - self.epsilon * z)
        return y + self.dt * z, z
