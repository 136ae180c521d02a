"""Whole layers in plain torch, on the weights of longlag's cells and the published parallel forms of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longlag import Cell, State
from longlag.parts import ShortConvolution, unit

# From a cell, an input of [batch, time, width] and a chunk size, to the layer's output.
Peer = Callable[[Any, Tensor, int], Tensor]


def convolved(cell: Any, z: Tensor) -> Tensor:
    """The cell's short convolution over all steps. Shifted sums are faster than conv1d on a CPU."""
    weight, time = cell.conv.weight, z.shape[1]
    padded = F.pad(z, (0, 0, len(weight) - 1, 0))
    mixed = sum(
        (padded[:, k : k + time] * weight[k] for k in range(1, len(weight))), padded[:, :time] * weight[0]
    )
    return F.silu(mixed if cell.conv.bias is None else mixed + cell.conv.bias)


def gated_deltanet(cell: Any, x: Tensor, chunk: int) -> Tensor:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    q, k, v = (z.unflatten(2, (cell.heads, -1)) for z in convolved(cell, cell.qkv(x)).split(cell.widths, 2))
    log_decay, beta = -cell.log_A.exp() * F.softplus(cell.dt(x)), cell.beta_max * cell.beta(x).sigmoid()
    o, _ = torch_chunk_gated_delta_rule(unit(q), unit(k), v, log_decay, beta, chunk_size=chunk)
    return cell.out(cell.norm(o).flatten(2) * F.silu(cell.gate(x)))


def mamba2(cell: Any, x: Tensor, chunk: int) -> Tensor:
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    u, B, C = convolved(cell, cell.input(x)).split(cell.widths, 2)
    dt, A = F.softplus(cell.dt(x)), -cell.log_A.exp()
    o = mamba2_chunk_scan(
        u.unflatten(2, (cell.heads, -1)), dt, A, B[:, :, None], C[:, :, None], chunk, cell.D
    )
    return cell.out(cell.norm(o.flatten(2) * F.silu(cell.gate(x))))


def mlstm(cell: Any, x: Tensor, chunk: int) -> Tensor:
    from mlstm_kernels.torch.chunkwise.native.fwbw import mlstm_chunkwise__native_autograd

    u, time = cell.input(x), x.shape[1]
    c = convolved(cell, u)
    parts = [f(z.flatten(0, 1)).view_as(z) for f, z in ((cell.q, c), (cell.k, c), (cell.v, u))]
    padding = -time % chunk
    i, f = F.pad(cell.gates(torch.cat(parts, 2)).mT, (0, padding)).chunk(2, 1)
    q, k, v = (F.pad(z.unflatten(2, (cell.heads, -1)).transpose(1, 2), (0, 0, 0, padding)) for z in parts)
    h = mlstm_chunkwise__native_autograd(q, k, v, i, f, chunk_size=chunk)[:, :, :time]
    h = F.layer_norm(h, (cell.K,)).transpose(1, 2).flatten(2)
    return cell.out((cell.norm * h + cell.skip * c) * F.silu(cell.gate(x)))


def mamba(cell: Any, x: Tensor, chunk: int) -> Tensor:
    from mambapy.mamba import MambaBlock

    u = convolved(cell, cell.input(x))
    low_rank, B, C = cell.select(u).split(cell.widths, 2)
    y = MambaBlock.selective_scan(None, u, F.softplus(cell.dt(low_rank)), -cell.log_A.exp(), B, C, cell.D)
    return cell.out(y * F.silu(cell.gate(x)))


class KDA(Cell):
    """Kimi delta attention: the gated delta rule with a decay for each row. No stock cell is like it."""

    state_names = ("S", "window")

    def __init__(self, input_size: int, hidden_size: int, heads: int) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.K = heads, hidden_size // heads
        self.qkv = nn.Linear(input_size, 3 * hidden_size, bias=False)
        self.conv = ShortConvolution(3 * hidden_size, 4)
        self.decay, self.gate = (
            nn.Sequential(nn.Linear(input_size, self.K, bias=False), nn.Linear(self.K, hidden_size))
            for _ in range(2)
        )
        self.beta = nn.Linear(input_size, heads)
        self.norm = nn.RMSNorm(self.K, eps=1e-5)
        self.out = nn.Linear(hidden_size, hidden_size, bias=False)

    def initial_state(self, batch_size: int) -> State:
        window = self.conv.empty(batch_size)
        return window.new_zeros(batch_size, self.heads, self.K, self.K), window

    def log_decay(self, x: Tensor) -> Tensor:
        return -F.softplus(self.decay(x) - 3).unflatten(-1, (self.heads, -1))

    def read_out(self, o: Tensor, x: Tensor) -> Tensor:
        return self.out(self.norm(o).flatten(-2) * self.gate(x).sigmoid())

    def step(self, x: Tensor, state: State) -> State:
        S, window = state
        window = self.conv.push(window, self.qkv(x))
        _, k, v = F.silu(self.conv(window)).view(len(x), 3, self.heads, -1).unbind(1)
        k, S = unit(k)[..., None], self.log_decay(x).exp()[..., None] * S
        return S + self.beta(x).sigmoid()[..., None, None] * k @ (v[..., None, :] - k.mT @ S), window

    def output(self, x: Tensor, state: State) -> Tensor:
        q = F.silu(self.conv(state[1])).view(len(x), 3, self.heads, -1)[:, 0]
        return self.read_out((unit(q)[..., None] * state[0]).sum(2) / self.K**0.5, x)


def kda(cell: Any, x: Tensor, chunk: int) -> Tensor:
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

    q, k, v = convolved(cell, cell.qkv(x)).unflatten(2, (3, cell.heads, -1)).unbind(2)
    o, _ = chunk_kimi_delta_attention(unit(q), unit(k), v, cell.log_decay(x), cell.beta(x).sigmoid(), chunk)
    return cell.read_out(o, x)
