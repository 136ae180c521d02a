import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from longlag import Cell, State, register_cell
from longlag.parts import BlockDiagonal, ShortConvolution


@register_cell("mlstm")
class MLSTM(Cell):
    """The matrix LSTM of xLSTM, with the projections and the convolution around it (Beck et al. 2024).

    u = W x     c = silu(conv(u))     q, k, v = W_q c, W_k c / sqrt(K), W_v u, in blocks of 4 channels
    i = exp(w_i . [q, k, v] + b_i)    f = sigmoid(w_f . [q, k, v] + b_f)
    C' = f C + i k v^T                n' = f n + i k
    y = W_o ((LayerNorm(C'^T q / max(|n' . q|, 1)) + skip * c) * silu(W_z x))

    Each head has its own C, `[K, K]`. C and n are stored divided by exp(m), with m' = max(log f + m, log i).
    """

    state_names = ("C", "n", "m", "window")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        heads: PositiveInt = 4,
        expand: PositiveInt = 2,
        conv: PositiveInt = 4,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.K = heads, 4 * math.ceil(expand * hidden_size / heads / 4)
        channels, std = heads * self.K, math.sqrt(2 / (5 * hidden_size))
        self.input = nn.Linear(input_size, channels, bias=False)
        self.conv = ShortConvolution(channels, conv, bias=True)
        self.q, self.k, self.v = (BlockDiagonal(channels // 4, 4, std) for _ in range(3))
        self.gates = nn.Linear(3 * channels, 2 * heads)
        nn.init.zeros_(self.gates.weight)
        self.gates.bias.detach().copy_(torch.cat([0.1 * torch.randn(heads), torch.linspace(3, 6, heads)]))
        self.norm = nn.Parameter(torch.ones(channels))
        self.skip = nn.Parameter(torch.ones(channels))
        self.gate = nn.Linear(input_size, channels, bias=False)
        self.out = nn.Linear(channels, hidden_size, bias=False)

    def initial_state(self, batch_size: int) -> State:
        shapes = (self.K, self.K), (self.K,), ()
        window = self.conv.empty(batch_size)
        return *(window.new_zeros(batch_size, self.heads, *shape) for shape in shapes), window

    def step(self, x: Tensor, state: State) -> State:
        C, n, m, window = state
        u = self.input(x)
        window = self.conv.push(window, u)
        c = F.silu(self.conv(window))
        q, k, v = self.q(c), self.k(c), self.v(u)
        log_i, f = self.gates(torch.cat([q, k, v], dim=1)).chunk(2, dim=1)
        log_f = F.logsigmoid(f) + m
        m = torch.maximum(log_f, log_i)
        i = self.name_gate("i", torch.exp(log_i - m)[..., None])
        f = self.name_gate("f", torch.exp(log_f - m)[..., None, None], retains="C")
        k, v = i * k.view_as(n) / math.sqrt(self.K), v.view_as(n)
        return f * C + torch.einsum("bhk,bhv->bhkv", k, v), f[..., 0] * n + k, m, window

    def output(self, x: Tensor, state: State) -> Tensor:
        C, n, m, window = state
        c = F.silu(self.conv(window))
        q = self.q(c).view_as(n)
        scale = torch.maximum((n * q).sum(-1).abs(), torch.exp(-m)) + 1e-6
        h = F.layer_norm(torch.einsum("bhk,bhkv->bhv", q, C) / scale[..., None], (self.K,))
        return self.out((self.norm * h.flatten(1) + self.skip * c) * F.silu(self.gate(x)))
