"""From the names of cells and of a block to the layers between a model's embedding and its read-out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from longlag import registry
from longlag.models.bidirectional import Bidirectional
from longlag.models.layers import Engine, Recurrent, Stack
from longlag.models.mixer import Mixer
from longlag.models.network import BlockLayer, Network

Named = tuple[str, Mapping[str, Any]]  # a plugin's name and its options


def build_stack(
    cells: Sequence[Named],
    input_size: int,
    hidden_size: int,
    block: Named | None,
    bidirectional: bool,
    dropout: float,
    engine: Engine,
) -> tuple[Stack | Network, int]:
    """One layer for each of `cells`, and the number of features that the top one gives."""

    def one_direction(index: int, width: int) -> tuple[nn.Module, int]:
        name, options = cells[index]
        cell = registry.cells[name].build(width, hidden_size, **options)
        if isinstance(cell, Mixer):
            return cell, cell.output_size
        with torch.no_grad():
            cell.init_for_layer(index, len(cells))
        return Recurrent(cell, engine), cell.output_size

    def mixer(index: int, width: int) -> tuple[nn.Module, int]:
        forwards, size = one_direction(index, width)
        if not bidirectional:
            return forwards, size
        return Bidirectional(forwards, one_direction(index, width)[0], index == len(cells) - 1), 2 * size

    layers: list[Any] = []
    if block is None:
        width = input_size
        for index in range(len(cells)):
            layer, width = mixer(index, width)
            layers.append(layer)
        plain = all(isinstance(layer, Recurrent) for layer in layers)
        return (Stack if plain else Network)(layers, dropout), width

    name, options = block
    first = None if input_size == hidden_size else nn.Linear(input_size, hidden_size)
    for index in range(len(cells)):
        around = registry.blocks[name].build(hidden_size, **options)
        layers.append(BlockLayer(around, *mixer(index, hidden_size), dropout))
    return Network(layers, first=first, final=around.final()), hidden_size
