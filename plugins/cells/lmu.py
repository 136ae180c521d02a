import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from longlag import Cell, State, register_cell


@register_cell("lmu")
class LMU(Cell):
    """The Legendre memory unit (Voelker, Kajic and Eliasmith 2019).

    u = e_x . x + e_h . h + e_m . m
    m' = A m + B u     h' = tanh(W_x x + W_h h + W_m m')

    A and B are fixed, such that m holds the last `theta` steps of u as the coefficients of `order` Legendre
    polynomials. Set `theta` to the longest lag.
    """

    state_names = ("h", "m")
    A: Tensor
    B: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        order: PositiveInt | None = None,
        theta: PositiveFloat = 100.0,
    ) -> None:
        super().__init__(input_size, hidden_size)
        order = order or hidden_size
        i = torch.arange(order, dtype=torch.float64)[:, None]
        rate = (2 * i + 1) / theta
        A, B = rate * torch.where(i < i.T, -1.0, (-1.0) ** (i - i.T + 1)), rate * (-1.0) ** i
        # dm/dt = A m + B u, solved over one step during which u is held.
        held = torch.matrix_exp(F.pad(torch.cat([A, B], dim=1), (0, 0, 0, 1))).to(torch.get_default_dtype())
        self.register_buffer("A", held[:-1, :-1].clone())
        self.register_buffer("B", held[:-1, -1].clone())
        sizes = input_size, hidden_size, order
        self.e_x, self.e_h, self.e_m = (nn.Linear(size, 1, bias=False) for size in sizes)
        self.W_x, self.W_h, self.W_m = (nn.Linear(size, hidden_size, bias=False) for size in sizes)
        for encoder in (self.e_x, self.e_h):
            nn.init.kaiming_uniform_(encoder.weight, nonlinearity="linear")
        nn.init.zeros_(self.e_m.weight)
        for kernel in (self.W_x, self.W_h, self.W_m):
            nn.init.xavier_normal_(kernel.weight)

    def initial_state(self, batch_size: int) -> State:
        return self.B.new_zeros(batch_size, self.hidden_size), self.B.new_zeros(batch_size, len(self.B))

    def step(self, x: Tensor, state: State) -> State:
        h, m = state
        u = self.e_x(x) + self.e_h(h) + self.e_m(m)
        m = F.linear(m, self.A) + self.B * u
        return torch.tanh(self.W_x(x) + self.W_h(h) + self.W_m(m)), m
