"""Times a whole training step of two Gated DeltaNet blocks, beside the same model with the chunkwise form.

A step is the forward pass, the loss, the backward pass, clipping and AdamW. The peer has the same weights,
and takes its recurrence from transformers, at the fastest of three chunk sizes.

`python scripts/benchmark_training_step.py [--rounds N]`
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from longlag.models.model import SequenceModel, Sizes

WIDTH, SYMBOLS, CHUNKS = 128, 64, (16, 32, 64)
SHAPES = [(32, 256, 4), (64, 64, 4), (16, 512, 2)]  # batch, length, heads


class Chunkwise(nn.Module):
    """A `gated_deltanet` cell's layer, over all steps at once."""

    def __init__(self, cell: Any, chunk: int) -> None:
        super().__init__()
        self.cell, self.chunk = cell, chunk

    def forward(self, x: Tensor, *_: object) -> tuple[Tensor, tuple[()]]:
        cell, filters = self.cell, self.cell.conv.weight.T[:, None]
        mixed = F.conv1d(cell.qkv(x).mT, filters, padding=3, groups=len(filters))[..., :-3].mT
        q, k, v = F.silu(mixed).unflatten(2, (3, cell.heads, -1)).unbind(2)
        decay, beta = -cell.log_A.exp() * F.softplus(cell.dt(x)), cell.beta(x).sigmoid()
        o = torch_chunk_gated_delta_rule(
            q, k, v, g=decay, beta=beta, chunk_size=self.chunk, use_qk_l2norm_in_kernel=True
        )[0]
        return cell.out(cell.norm(o).flatten(2) * F.silu(cell.gate(x))), ()


def timed_step(model: nn.Module, inputs: Tensor, targets: Tensor) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return time.perf_counter() - start

    return step


def compare(batch: int, length: int, heads: int, rounds: int) -> float:
    torch.manual_seed(0)
    cells = [("gated_deltanet", {"heads": heads})] * 2
    ours = SequenceModel(Sizes(SYMBOLS, SYMBOLS, True, WIDTH), cells, block=("prenorm", {}), engine="fused")
    peers: list[Any] = [copy.deepcopy(ours) for _ in CHUNKS]
    inputs, targets = torch.randint(SYMBOLS, (2, batch, length))
    for peer, chunk in zip(peers, CHUNKS, strict=True):
        for layer in peer.stack.layers:
            layer.mixer = Chunkwise(layer.mixer.cell, chunk)
        torch.testing.assert_close(peer(inputs[:2]), ours(inputs[:2]), atol=1e-3, rtol=1e-3)
    steps = [timed_step(model, inputs, targets) for model in (ours, *peers)]
    # The models take turns, and the first round only warms up.
    times = [[step() for step in steps] for _ in range(rounds + 1)][1:]
    own, *others = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    best, chunk = min(zip(others, CHUNKS, strict=True))
    print(
        f"| {batch}, {length}, {heads} | {own:.0f} | {best:.0f} | {chunk} | {best / own:.1f}x |", flush=True
    )
    return best / own


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_flush_denormal(True)
    print("| Batch, length, heads | longlag, ms | Chunkwise, ms | Its chunk | Ratio |\n|---|---|---|---|---|")
    print(f"Geometric mean: {statistics.geometric_mean([compare(*shape, rounds) for shape in SHAPES]):.2f}x")
