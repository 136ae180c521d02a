from typing import Literal

import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("rnn")
class RNN(Cell):
    """The plain recurrent network (Elman 1990).

    h' = tanh(W [h, x] + b)
    """

    state_names = ("h",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        nonlinearity: Literal["tanh", "relu", "sigmoid"] = "tanh",
        init: longlag.init.Scheme = "uniform",
        gain: float = 1.0,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.nonlinearity = nonlinearity
        self.input = nn.Linear(input_size, hidden_size)
        self.recurrent = nn.Linear(hidden_size, hidden_size, bias=False)
        longlag.init.default_(self)
        longlag.init.recurrent_(self.recurrent.weight, init, gain)

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        return (getattr(torch, self.nonlinearity)(self.input(x) + self.recurrent(h)),)
