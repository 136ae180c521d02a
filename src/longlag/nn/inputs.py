"""The inputs of torch's recurrent layers, as the `[batch, time, features]` that a `Recurrent` takes.

Between layers the values stay in torch's own layout. Dropout then draws the masks that it draws in torch's
layer, and the output has the same strides.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from longlag.cell import State

# A subclass of Tensor, such as a fake or a sharded one, has no memory that a kernel could read.
PLAIN = (Tensor, nn.Parameter)


def checked_call(layer: nn.RNNBase, input: Any, hx: Any) -> tuple[Tensor, int, int, State] | None:
    """The input's values, its length, its batch size, and the parts of `hx`, of which a missing one has none.

    None if an argument is empty, unusual, or not what the layer takes.
    """
    packed = isinstance(input, PackedSequence)
    data = input.data if packed else input
    if type(data) not in PLAIN or data.layout is not torch.strided or data.is_nested:
        return None
    shape = data.shape
    if len(shape) not in (2, 2 if packed else 3) or shape[-1] != layer.input_size or 0 in shape:
        return None
    if packed:
        counts = input.batch_sizes.tolist()
        if sum(counts) != shape[0] or counts != sorted(counts, reverse=True) or counts[-1] < 1:
            return None
        time, batch = len(counts), counts[0]
    elif len(shape) == 2:
        time, batch = shape[0], 1
    else:
        time, batch = (shape[1], shape[0]) if layer.batch_first else (shape[0], shape[1])
    if hx is None:
        return data, time, batch, ()
    if layer.mode == "LSTM" and not (isinstance(hx, tuple | list) and len(hx) == 2):
        return None
    parts = tuple(hx) if layer.mode == "LSTM" else (hx,)
    cells = layer.num_layers * (1 + layer.bidirectional)
    leading = (cells, batch) if packed or len(shape) == 3 else (cells,)
    for part, width in zip(parts, (layer.proj_size or layer.hidden_size, layer.hidden_size), strict=False):
        plain = type(part) in PLAIN and part.dtype is data.dtype and part.is_cpu == data.is_cpu
        if not plain or part.shape != (*leading, width):
            return None
    return data, time, batch, parts


class DenseInput:
    """A batched or unbatched tensor. `data` is `[time, batch, features]`."""

    lengths = None

    def __init__(self, x: Tensor, batch_first: bool) -> None:
        self._batched = x.dim() == 3
        self._transposed = self._batched and batch_first
        self.data = x.transpose(0, 1) if self._transposed else x if self._batched else x.unsqueeze(1)

    def to_batch(self, data: Tensor, reverse: bool) -> Tensor:
        return (data.flip(0) if reverse else data).transpose(0, 1)

    def from_batch(self, y: Tensor, reverse: bool) -> Tensor:
        return (y.flip(1) if reverse else y).transpose(0, 1)

    def first_state(self, state: State) -> State:
        return state if self._batched else tuple(part.unsqueeze(1) for part in state)

    def results(self, data: Tensor, state: State) -> tuple[Tensor, State]:
        data = data.contiguous()
        if not self._batched:
            return data.squeeze(1), tuple(part.squeeze(1) for part in state)
        return data.transpose(0, 1) if self._transposed else data, state


class PackedInput:
    """A `PackedSequence`. `data` is `[steps, features]`, and the batch is in order of falling length."""

    def __init__(self, packed: PackedSequence) -> None:
        self._packed, self.data = packed, packed.data
        self._time, self._batch = len(packed.batch_sizes), int(packed.batch_sizes[0])
        live = torch.arange(self._batch, device="cpu") < packed.batch_sizes[:, None]
        self.lengths = live.sum(0)
        step, sample = live.nonzero(as_tuple=True)
        # Each step's row in the padded batch, forwards and backwards. Both directions start in column 0.
        steps = torch.stack([step, self.lengths[sample] - 1 - step])
        self._rows = (sample * self._time + steps).to(self.data.device)

    def to_batch(self, data: Tensor, reverse: bool) -> Tensor:
        padded = data.new_zeros(self._batch * self._time, data.shape[1])
        return padded.index_copy_(0, self._rows[int(reverse)], data).view(self._batch, self._time, -1)

    def from_batch(self, y: Tensor, reverse: bool) -> Tensor:
        return y.flatten(0, 1).index_select(0, self._rows[int(reverse)])

    def first_state(self, state: State) -> State:
        return _reordered(state, self._packed.sorted_indices)

    def results(self, data: Tensor, state: State) -> tuple[PackedSequence, State]:
        return PackedSequence(data, *self._packed[1:]), _reordered(state, self._packed.unsorted_indices)


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)
