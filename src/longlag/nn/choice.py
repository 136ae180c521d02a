"""Whether the engine or torch's own code is the faster for a call of one of torch's recurrent layers.

The rule reads sizes and never a clock, so that a program gives the same numbers each time that it runs.
scripts/benchmark_dropin.py measures both sides of it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class _Least(NamedTuple):
    """The smallest call whose savings repay the engine for packing the weights."""

    time: int
    steps: int  # of all samples together
    batch: int  # asked only of weights too large for the cache, which the engine reads again at each step
    cached_weights: int


# By how torch runs the layer, then for inference and for training. oneDNN has a fused loop of its own, for
# an LSTM without a projection on sequences of one length.
_LEAST = {
    "onednn": (_Least(32, 2048, 8, 1 << 14), _Least(16, 768, 8, 1 << 14)),
    "gated": (_Least(32, 48, 4, 1 << 17), _Least(10, 10, 1, 0)),
    "plain": (_Least(64, 128, 4, 1 << 16), _Least(20, 20, 1, 0)),
}
_SHORTEST = min(least.time for pair in _LEAST.values() for least in pair)
_ONEDNN = torch.backends.mkldnn.is_available()
_GATES = {"LSTM": 4, "GRU": 3}
# From this many weights on, packing them takes about twice as many steps to repay.
_MANY_WEIGHTS = 1 << 20
# The engine pads a packed batch, which must not take this many times the memory.
_MOST_PADDING = 16


def repays(layer: nn.RNNBase, data: Tensor, time: int, batch: int, packed: bool) -> bool:
    """Whether the engine is the faster, for float32 on a CPU."""
    if time < _SHORTEST:
        return False
    steps = len(data) if packed else time * batch
    onednn = layer.mode == "LSTM" and steps == time * batch and not layer.proj_size and _ONEDNN
    training = torch.is_grad_enabled() and (
        data.requires_grad or any(weight.requires_grad for weight in layer.parameters())
    )
    least = _LEAST["onednn" if onednn else "gated" if layer.mode in _GATES else "plain"][training]
    weights = _GATES.get(layer.mode, 1) * layer.hidden_size * (layer.input_size + layer.hidden_size)
    scale = 2 if weights >= _MANY_WEIGHTS else 1
    long = time >= scale * least.time and steps >= scale * least.steps
    shared = batch >= least.batch or weights <= least.cached_weights
    return long and shared and time * batch <= _MOST_PADDING * steps
