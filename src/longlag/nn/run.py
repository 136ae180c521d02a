"""Runs the layers and directions of one of torch's recurrent layers through the engine."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from longlag.cell import State
from longlag.models.layers import Engine, Recurrent
from longlag.models.torch_cells import TorchCell, cell_over
from longlag.nn.inputs import DenseInput, PackedInput

RunCell = Callable[[int, Sequence[Tensor], Tensor, State, Tensor | None], tuple[Tensor, State]]
"""From a cell's index in `all_weights`, its weights, input, first state and lengths, to its results."""

# The engine traces each cell object once, so cells are kept. They are kept here, without weights, and not in
# the layer, which can then be copied, pickled, moved and called from several threads as torch's can.
_idle: defaultdict[Hashable, list[Recurrent]] = defaultdict(list)


def run_layers(
    layer: nn.RNNBase, weights: Sequence[Tensor], input: Any, first: State, engine: Engine
) -> tuple[Any, State]:
    """`run_cells` on the engine."""
    return run_cells(layer, weights, input, first, lambda _, *rest: _run_cell(layer.mode, engine, *rest))


def run_cells(
    layer: nn.RNNBase, weights: Sequence[Tensor], input: Any, first: State, run_cell: RunCell
) -> tuple[Any, State]:
    """The top layer's output and the last state, as torch lays them out. An empty `first` means zeros."""
    given = PackedInput(input) if isinstance(input, PackedSequence) else DenseInput(input, layer.batch_first)
    first = given.first_state(first)
    directions = 2 if layer.bidirectional else 1
    count = len(weights) // (layer.num_layers * directions)
    data, last = given.data, []
    for depth in range(layer.num_layers):
        if depth and layer.dropout and layer.training:
            data = nn.functional.dropout(data.contiguous(), layer.dropout)
        outputs = []
        for reverse in (False, True)[:directions]:
            index = depth * directions + reverse
            own = weights[index * count : (index + 1) * count]
            x, state = given.to_batch(data, reverse), tuple(part[index] for part in first)
            y, state = run_cell(index, own, x, state, given.lengths)
            outputs.append(given.from_batch(y, reverse))
            last.append(state)
        data = torch.cat(outputs, -1) if layer.bidirectional else outputs[0]
    return given.results(data, tuple(map(torch.stack, zip(*last, strict=True))))


def _run_cell(
    mode: str, engine: Engine, weights: Sequence[Tensor], x: Tensor, state: State, lengths: Tensor | None
) -> tuple[Tensor, State]:
    # A frozen or a tied layer needs a trace of its own, so it must not take turns with others on one cell.
    places = list(map(id, weights))
    idle = _idle[
        mode, engine, x.dtype, x.device, *((w.shape, w.requires_grad, places.index(id(w))) for w in weights)
    ]
    try:
        recurrent = idle.pop()
    except IndexError:
        recurrent = Recurrent(cell_over(mode, [weight.detach() for weight in weights]), engine)
    cell = cast(TorchCell, recurrent.cell)
    try:
        cell.rebind(weights)
        return recurrent.forward(x, state or cell.initial_state(len(x)), lengths)
    finally:
        cell.rebind([None] * len(weights))
        idle.append(recurrent)
