import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("indrnn")
class IndRNN(Cell):
    """The independently recurrent network, in which a unit sees only its own past (Li et al. 2018).

    h' = relu(W x + u * h + b)

    u starts uniform in [0, 1]. The paper bounds it to keep the gradient from exploding; here the step uses it
    clamped to +-`bound`.
    """

    def __init__(self, input_size: int, hidden_size: int, bound: float = 1.0) -> None:
        super().__init__(input_size, hidden_size)
        if bound <= 0:
            raise longlag.LonglagError(f"bound must be positive, got {bound}.")
        self.bound = bound
        self.input = nn.Linear(input_size, hidden_size)
        self.u = nn.Parameter(torch.rand(hidden_size) * min(bound, 1))
        longlag.init.default_(self)

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        return (torch.relu(self.input(x) + self.u.clamp(-self.bound, self.bound) * h),)
