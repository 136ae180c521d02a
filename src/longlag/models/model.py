"""The network around a cell: an embedding for integer inputs, the recurrent layers, and a read-out."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.models.layers import Engine, Lengths, Recurrent, Stack
from longlag.registry import make_cell

Named = tuple[str, Mapping[str, Any]]  # a plugin's name and its options


class Sizes(NamedTuple):
    """The sizes that a checkpoint records. With `symbols`, inputs are integers."""

    input_size: int
    output_size: int
    symbols: bool
    hidden_size: int


class SequenceModel(nn.Module):
    """From `[batch, time, input_size]`, or integers `[batch, time]`, to `[batch, time, output_size]`."""

    def __init__(
        self,
        sizes: Sizes,
        cells: Sequence[Named],
        *,
        engine: Engine = "auto",
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        embedding_size: int | None = None,
        embedding_std: float = 1.0,
        embedding_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.sizes = sizes
        width = sizes.input_size
        self.embedding: nn.Embedding | None = None
        if sizes.symbols:
            width = embedding_size or sizes.hidden_size
            self.embedding = nn.Embedding(sizes.input_size, width)
            self.embedding.weight.detach().mul_(embedding_std)
        self.embedding_dropout = nn.Dropout(embedding_dropout)
        layers = []
        for name, options in cells:
            cell = make_cell(name, width, sizes.hidden_size, **options)
            layers.append(Recurrent(cell, engine))
            width = cell.output_size
        self.stack = Stack(layers, dropout)
        self.output_dropout = nn.Dropout(output_dropout)
        self.readout = nn.Linear(width, sizes.output_size)

    def embed(self, inputs: Tensor, dropout: bool = True) -> Tensor:
        """What the first layer takes: floats, `[batch, time, features]`."""
        if self.embedding is None:
            return inputs.to(self.readout.weight.dtype)
        x = self.embedding(inputs.long())
        return self.embedding_dropout(x) if dropout else x

    def read(self, y: Tensor) -> Tensor:
        """The task's outputs from the top layer's, in the weights' precision also under autocast."""
        readout = self.readout
        return readout(self.output_dropout(y) if self.output_dropout.p else y).to(readout.weight.dtype)

    def forward(self, inputs: Tensor, lengths: Lengths = None) -> Tensor:
        return self.read(self.stack(self.embed(inputs), None, lengths)[0])

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def engine_used(self) -> str | None:
        """The engine of the last call; `eager` if any layer had to use it."""
        used = {layer.engine_used for layer in self.stack}
        return "eager" if "eager" in used else used.pop()


def width_for_budget(build: Callable[[int], SequenceModel], budget: int) -> int:
    """The hidden size at which the parameter count of `build(hidden_size)` comes nearest to `budget`."""

    @cache
    def count_from(width: int) -> tuple[int, int]:
        """The count and the width of the first model that can be built: a cell may need a multiple of 8."""
        errors = []
        for candidate in range(width, width + 64):
            try:
                model = build(candidate)
            except (ValueError, AssertionError) as error:
                errors.append(error)
            else:
                return model.count_parameters(), candidate
        raise errors[0]

    with torch.random.fork_rng(devices=[]):
        if count_from(1)[0] > budget:
            raise LonglagError(
                f"model.parameter_budget={budget} is too small: the narrowest such model "
                f"for this task has {count_from(1)[0]:,} parameters."
            )
        high = 1
        while count_from(high)[0] < budget and high < budget:
            high *= 2
        above = bisect.bisect_left(range(high), budget, lo=1, key=lambda width: count_from(width)[0])
        nearest = count_from(max(above - 1, 1)), count_from(above)
    return min(nearest, key=lambda found: abs(found[0] - budget))[1]
