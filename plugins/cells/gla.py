import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from longlag import Cell, State, register_cell


@register_cell("gla")
class GLA(Cell):
    """Gated linear attention: each row of S decays at its own rate (Yang et al. 2024).

    q, k, v = W x     alpha = sigmoid(W_2 W_1 x + b)^(1/16), with W_1 of rank 16
    S' = diag(alpha) S + k v^T
    y = W_o (RMSNorm(S'^T q / sqrt(K)) * silu(W_g x))

    Each head has its own S, `[K, V]`. Keys are half as long as values.
    """

    state_names = ("S",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        heads: PositiveInt = 4,
        key_size: PositiveInt | None = None,
        value_size: PositiveInt | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.V = heads, value_size or math.ceil(hidden_size / heads)
        self.K = key_size or math.ceil(self.V / 2)
        self.q = nn.Linear(input_size, heads * self.K, bias=False)
        self.k = nn.Linear(input_size, heads * self.K, bias=False)
        self.v = nn.Linear(input_size, heads * self.V, bias=False)
        self.decay = nn.Sequential(nn.Linear(input_size, 16, bias=False), nn.Linear(16, heads * self.K))
        self.gate = nn.Linear(input_size, heads * self.V, bias=False)
        self.norm = nn.RMSNorm(self.V, eps=1e-5)
        self.out = nn.Linear(heads * self.V, hidden_size, bias=False)

    def initial_state(self, batch_size: int) -> State:
        return (self.out.weight.new_zeros(batch_size, self.heads, self.K, self.V),)

    def step(self, x: Tensor, state: State) -> State:
        (S,) = state
        k, v, decay = (part(x).unflatten(1, (self.heads, -1)) for part in (self.k, self.v, self.decay))
        alpha = self.name_gate("alpha", torch.exp(F.logsigmoid(decay) / 16)[..., None], retains="S")
        return (alpha * S + torch.einsum("bhk,bhv->bhkv", k, v),)

    def output(self, x: Tensor, state: State) -> Tensor:
        (S,) = state
        q = self.q(x).unflatten(1, (self.heads, -1))
        o = torch.einsum("bhk,bhkv->bhv", q / math.sqrt(self.K), S)
        return self.out(self.norm(o).flatten(1) * F.silu(self.gate(x)))
