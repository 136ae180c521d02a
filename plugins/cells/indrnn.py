import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("indrnn")
class IndRNN(Cell):
    """The independently recurrent network, in which a unit sees only its own past (Li et al. 2018).

    h' = relu(W x + u * h + b)

    u is cut back to +-`bound` between updates, so that the gradient cannot explode. It starts uniform in
    [0, 1], but in a run's top layer so near 1 that half of the state lasts `chrono` steps.
    """

    def __init__(
        self, input_size: int, hidden_size: int, bound: PositiveFloat = 1.0, chrono: PositiveInt | None = 100
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.bound, self.chrono = bound, chrono
        self.input = nn.Linear(input_size, hidden_size)
        self.u = nn.Parameter(torch.rand(hidden_size) * min(bound, 1))
        longlag.init.default_(self)
        # Stored weights may lie past the bound, which longlag 0.1 applied inside the step.
        self.register_load_state_dict_post_hook(IndRNN.after_loading)

    def init_for_layer(self, index: int, count: int) -> None:
        if self.chrono and index == count - 1:
            self.u.uniform_(0.5 ** (1 / self.chrono), 1).mul_(min(self.bound, 1))

    def after_update(self) -> None:
        self.u.detach().clamp_(-self.bound, self.bound)

    def after_loading(self, _: object) -> None:
        self.after_update()

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        return (torch.relu(self.input(x) + self.u * h),)
