import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longlag import Cell, State, register_cell


@register_cell("exprnn")
class ExpRNN(Cell):
    """A network whose recurrent matrix stays orthogonal (Lezcano-Casado and Martinez-Rubio 2019).

    z = exp(A - A^T) h + W x + b     h' = sign(z) * relu(|z| + c)

    Only A's lower triangle counts. exp(A - A^T) starts as rotations of pairs of units by random angles.
    """

    no_decay = ("A",)

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        angles = torch.empty(hidden_size - 1).uniform_(-math.pi, math.pi)
        angles[1::2] = 0
        self.A = nn.Parameter(torch.diag(angles, -1))
        self.input = nn.Linear(input_size, hidden_size)
        nn.init.kaiming_normal_(self.input.weight, nonlinearity="relu")
        self.c = nn.Parameter(torch.empty(hidden_size).uniform_(-0.01, 0.01))

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        A = self.A.tril(-1)
        z = F.linear(h, torch.matrix_exp(A - A.T)) + self.input(x)
        return (torch.sign(z) * torch.relu(z.abs() + self.c),)
