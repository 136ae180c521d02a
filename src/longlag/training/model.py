"""The network around a cell: an embedding for integer inputs, the recurrent layers, and a read-out."""

import bisect
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.models.layers import Lengths, Recurrent, Stack
from longlag.registry import make_cell


class Sizes(NamedTuple):
    """What a model is built from, beside the config. With `symbols`, inputs are integers."""

    input_size: int
    output_size: int
    symbols: bool
    hidden_size: int


class SequenceModel(nn.Module):
    """From `[batch, time, input_size]`, or integers `[batch, time]`, to `[batch, time, output_size]`."""

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        options, width = config.model, sizes.input_size
        self.embedding: nn.Embedding | None = None
        if sizes.symbols:
            width = options.embedding_size or sizes.hidden_size
            self.embedding = nn.Embedding(sizes.input_size, width)
            self.embedding.weight.detach().mul_(options.embedding_std)
        self.embedding_dropout = nn.Dropout(options.embedding_dropout)
        layers = []
        for _ in range(options.num_layers):
            cell = make_cell(config.cell.name, width, sizes.hidden_size, **config.cell.options)
            layers.append(Recurrent(cell, config.engine))
            width = cell.output_size
        self.stack = Stack(layers, options.dropout)
        self.output_dropout = nn.Dropout(options.output_dropout)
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


def width_for_budget(config: Config, sizes: Sizes, budget: int) -> int:
    """The hidden size at which the whole model's parameter count comes nearest to `budget`."""

    @cache
    def count_from(width: int) -> tuple[int, int]:
        """The count and the width of the first model that can be built: a cell may need a multiple of 8."""
        errors = []
        for candidate in range(width, width + 64):
            try:
                model = SequenceModel(config, sizes._replace(hidden_size=candidate))
            except (ValueError, AssertionError) as error:
                errors.append(error)
            else:
                return model.count_parameters(), candidate
        raise errors[0]

    with torch.random.fork_rng(devices=[]):
        if count_from(1)[0] > budget:
            raise LonglagError(
                f"model.parameter_budget={budget} is too small: the narrowest {config.cell.name} model "
                f"for this task has {count_from(1)[0]:,} parameters."
            )
        high = 1
        while count_from(high)[0] < budget and high < budget:
            high *= 2
        above = bisect.bisect_left(range(high), budget, lo=1, key=lambda width: count_from(width)[0])
        nearest = count_from(max(above - 1, 1)), count_from(above)
    return min(nearest, key=lambda found: abs(found[0] - budget))[1]
