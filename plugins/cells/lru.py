import math

import torch
from torch import Tensor, nn

from longlag import Cell, LonglagError, State, register_cell


@register_cell("lru")
class LRU(Cell):
    """The linear recurrent unit (Orvieto et al. 2023). Its complex state s is kept as `re` and `im`.

    lambda = exp(-exp(nu) + i exp(theta))
    s' = lambda * s + exp(gamma) * (B x)    y = Re(C s') + D x

    lambda starts uniform on the ring from `r_min` to `r_max`, at angles up to `max_phase`, and exp(gamma) at
    sqrt(1 - |lambda|^2). The cell is linear: the paper puts a nonlinear block after each layer.
    """

    state_names = ("re", "im")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        r_min: float = 0.9,
        r_max: float = 0.999,
        max_phase: float = math.tau,
    ) -> None:
        super().__init__(input_size, hidden_size)
        if not (0 <= r_min <= r_max < 1 and r_max > 0 and max_phase > 0):
            raise LonglagError(
                "lru needs 0 <= r_min <= r_max < 1 and a positive r_max and max_phase, "
                f"got {r_min}, {r_max} and {max_phase}."
            )
        u, v = 1 - torch.rand(2, hidden_size, dtype=torch.float64)
        squared = r_min**2 + u * (r_max**2 - r_min**2)
        dtype = torch.get_default_dtype()
        self.nu = nn.Parameter((-0.5 * squared.log()).log().to(dtype))
        self.theta = nn.Parameter((max_phase * v).log().to(dtype))
        self.gamma = nn.Parameter(0.5 * (1 - squared).log().to(dtype))
        self.b = nn.Parameter(torch.randn(2, input_size, hidden_size) / math.sqrt(2 * input_size))
        self.c = nn.Parameter(torch.randn(2, hidden_size, hidden_size) / math.sqrt(hidden_size))
        self.d = nn.Parameter(torch.randn(input_size, hidden_size) / math.sqrt(input_size))

    def step(self, x: Tensor, state: State) -> State:
        re, im = state
        radius = self.name_gate("radius", torch.exp(-self.nu.exp()), retains="re")
        cos, sin = radius * self.theta.exp().cos(), radius * self.theta.exp().sin()
        b_re, b_im = self.b * self.gamma.exp()
        return cos * re - sin * im + x @ b_re, sin * re + cos * im + x @ b_im

    def output(self, x: Tensor, state: State) -> Tensor:
        re, im = state
        c_re, c_im = self.c
        return re @ c_re - im @ c_im + x @ self.d
