import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

import longlag
from longlag import Cell, State, register_cell
from longlag.parts import ShortConvolution, unit


@register_cell("gated_deltanet")
class GatedDeltaNet(Cell):
    """DeltaNet with Mamba-2's decay and an output gate (Yang, Kautz and Hatamizadeh 2025).

    q, k, v = silu(conv(W x)), with q and k of length 1
    alpha = exp(-A softplus(w_a . x + b))     beta = sigmoid(w_b . x)
    S' = alpha S + beta k (v - alpha S^T k)^T
    y = W_o (RMSNorm(S'^T q / sqrt(K)) * silu(W_g x))

    Each head has its own S, `[K, V]`. `negative_eigenvalues` doubles beta (Grazzi et al. 2025).
    """

    state_names = ("S", "window")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        heads: PositiveInt = 4,
        key_size: PositiveInt | None = None,
        value_size: PositiveInt | None = None,
        conv: PositiveInt = 4,
        negative_eigenvalues: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.K = heads, key_size or math.ceil(hidden_size / heads)
        self.V = value_size or self.K
        self.beta_max = 2.0 if negative_eigenvalues else 1.0
        self.widths = [heads * self.K, heads * self.K, heads * self.V]
        self.qkv = nn.Linear(input_size, sum(self.widths), bias=False)
        self.conv = ShortConvolution(sum(self.widths), conv)
        self.beta = nn.Linear(input_size, heads, bias=False)
        self.dt = nn.Linear(input_size, heads)
        self.dt.bias.detach().copy_(longlag.init.step_size_bias(heads))
        self.log_A = nn.Parameter(torch.empty(heads).uniform_(0.01, 16).log())
        self.gate = nn.Linear(input_size, heads * self.V, bias=False)
        self.norm = nn.RMSNorm(self.V, eps=1e-5)
        self.out = nn.Linear(heads * self.V, hidden_size, bias=False)

    def initial_state(self, batch_size: int) -> State:
        window = self.conv.empty(batch_size)
        return window.new_zeros(batch_size, self.heads, self.K, self.V), window

    def features(self, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = F.silu(self.conv(window)).split(self.widths, dim=1)
        q, k, v = (part.unflatten(1, (self.heads, -1)) for part in parts)
        return unit(q), unit(k), v

    def step(self, x: Tensor, state: State) -> State:
        S, window = state
        window = self.conv.push(window, self.qkv(x))
        _, k, v = self.features(window)
        alpha = torch.exp(-self.log_A.exp() * F.softplus(self.dt(x)))
        beta = self.beta_max * self.name_gate("beta", torch.sigmoid(self.beta(x)))
        S = self.name_gate("alpha", alpha[..., None, None], retains="S") * S
        error = v - torch.einsum("bhk,bhkv->bhv", k, S)
        return S + torch.einsum("bhk,bhv->bhkv", k, beta[..., None] * error), window

    def output(self, x: Tensor, state: State) -> Tensor:
        S, window = state
        q, _, _ = self.features(window)
        o = torch.einsum("bhk,bhkv->bhv", q / math.sqrt(self.K), S)
        return self.out(self.norm(o).flatten(1) * F.silu(self.gate(x)))
