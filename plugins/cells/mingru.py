import torch
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell


@register_cell("mingru")
class MinGRU(Cell):
    """A GRU whose gate and candidate see only the input (Feng et al. 2024).

    z = sigmoid(W_z x + b_z)    h' = (1 - z) * h + z * (W_h x + b_h)

    With `positive`, as in the authors' code, a candidate v becomes v + 0.5 from zero up and sigmoid(v) below.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 1.0,
        chrono: int | None = None,
        positive: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.positive = positive
        self.input = nn.Linear(input_size, 2 * hidden_size)
        longlag.init.default_(self)
        b_z, _ = self.input.bias.detach().chunk(2)
        b_z.copy_(-longlag.init.keep_bias(hidden_size, forget_bias, chrono))

    def step(self, x: Tensor, state: State) -> State:
        (h,) = state
        z, candidate = self.input(x).chunk(2, dim=-1)
        z = torch.sigmoid(z)
        if self.positive:
            candidate = torch.where(candidate >= 0, candidate + 0.5, torch.sigmoid(candidate))
        return (self.name_gate("1-z", 1 - z, retains="h") * h + z * candidate,)
