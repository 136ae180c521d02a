"""torch's own recurrent functions, for a call that is too small for the engine.

The layer's `forward` would check the arguments a second time, and in so small a call that shows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from longlag.cell import State

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


def small_call(
    layer: nn.RNNBase, weights: Sequence[Tensor], x: Tensor, time: int, batch: int, first: State
) -> tuple[Tensor, State]:
    """The output and the last state. An empty `first` stands for zeros."""
    if x.dim() == 2:
        axis, first = int(not layer.batch_first), tuple(part.unsqueeze(1) for part in first)
        y, last = small_call(layer, weights, x.unsqueeze(axis), time, 1, first)
        return y.squeeze(axis), tuple(part.squeeze(1) for part in last)
    lstm = layer.mode == "LSTM"
    if not first:
        widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 1 + lstm]
        first = tuple(x.new_zeros(layer.num_layers * (1 + layer.bidirectional), batch, w) for w in widths)
    one_step = lstm and time == batch == 1 and not (layer.bidirectional or layer.proj_size)
    if one_step and not torch.is_autocast_enabled("cpu"):  # under autocast its dtypes would differ
        return _lstm_step(layer, weights, x, first)
    results = _FUNCTIONS[layer.mode](
        x,
        first if lstm else first[0],
        weights,
        layer.bias,
        layer.num_layers,
        layer.dropout,
        layer.training,
        layer.bidirectional,
        layer.batch_first,
    )
    return results[0], results[1:]


def _lstm_step(layer: nn.RNNBase, weights: Sequence[Tensor], x: Tensor, first: State) -> tuple[Tensor, State]:
    """One step of one sample, as `nn.LSTMCell` takes it. oneDNN would first rearrange all the weights."""
    h, last, count = x[0], [], 4 if layer.bias else 2
    for depth in range(layer.num_layers):
        if depth and layer.dropout and layer.training:
            h = nn.functional.dropout(h, layer.dropout)
        state = [part[depth] for part in first]
        h, c = torch.lstm_cell(h, state, *weights[depth * count : (depth + 1) * count])
        last.append((h, c))
    return h.unsqueeze(0), tuple(map(torch.stack, zip(*last, strict=True)))
