import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from longlag import Cell, State, register_cell
from longlag.parts import ShortConvolution, unit


@register_cell("deltaproduct")
class DeltaProduct(Cell):
    """Several steps of DeltaNet for each input (Siems et al. 2025). Two reflections make a rotation.

    q, k_j, v_j = silu(conv(W x)), with q and k_j of length 1     beta_j = 2 sigmoid(w_j . x)
    S <- S + beta_j k_j (v_j - S^T k_j)^T, for j = 1 to `steps`
    y = W_o RMSNorm(S^T q / sqrt(K))

    Each head has its own S, `[K, V]`. Without `negative_eigenvalues` beta is not doubled. This is the form
    without gates, which the paper uses for state tracking.
    """

    state_names = ("S", "window")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        steps: PositiveInt = 2,
        heads: PositiveInt = 4,
        key_size: PositiveInt | None = None,
        value_size: PositiveInt | None = None,
        conv: PositiveInt = 4,
        negative_eigenvalues: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.steps, self.heads, self.K = steps, heads, key_size or math.ceil(hidden_size / heads)
        self.V = value_size or self.K
        self.beta_max = 2.0 if negative_eigenvalues else 1.0
        self.widths = [heads * self.K] * (1 + steps) + [heads * self.V] * steps
        self.qkv = nn.Linear(input_size, sum(self.widths), bias=False)
        self.conv = ShortConvolution(sum(self.widths), conv)
        self.beta = nn.Linear(input_size, steps * heads, bias=False)
        self.norm = nn.RMSNorm(self.V, eps=1e-5)
        self.out = nn.Linear(heads * self.V, hidden_size, bias=False)

    def initial_state(self, batch_size: int) -> State:
        window = self.conv.empty(batch_size)
        return window.new_zeros(batch_size, self.heads, self.K, self.V), window

    def features(self, window: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        parts = F.silu(self.conv(window)).split(self.widths, dim=1)
        q, *rest = (part.unflatten(1, (self.heads, -1)) for part in parts)
        return unit(q), [unit(k) for k in rest[: self.steps]], rest[self.steps :]

    def step(self, x: Tensor, state: State) -> State:
        S, window = state
        window = self.conv.push(window, self.qkv(x))
        _, keys, values = self.features(window)
        betas = self.beta_max * self.name_gate("beta", torch.sigmoid(self.beta(x)))
        for k, v, beta in zip(keys, values, betas.chunk(self.steps, dim=1), strict=True):
            error = v - torch.einsum("bhk,bhkv->bhv", k, S)
            S = S + torch.einsum("bhk,bhv->bhkv", k, beta[..., None] * error)
        return S, window

    def output(self, x: Tensor, state: State) -> Tensor:
        S, window = state
        q, _, _ = self.features(window)
        o = torch.einsum("bhk,bhkv->bhv", q / math.sqrt(self.K), S)
        return self.out(self.norm(o).flatten(1))
