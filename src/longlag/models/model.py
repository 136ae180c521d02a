"""The network around a cell: an embedding for integer inputs, the layers, and a read-out."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.models.block import Block
from longlag.models.build import Named, build_stack
from longlag.models.causality import looks_back
from longlag.models.layers import Engine, Lengths, Recurrent
from longlag.models.mixer import Mixer
from longlag.models.network import CausalConvolution
from longlag.task import Batch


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
        block: Named | None = None,
        bidirectional: bool = False,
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
        self.bidirectional = bidirectional
        self.stack, width = build_stack(
            cells, width, sizes.hidden_size, block, bidirectional, dropout, engine
        )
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

    def state_parts(self) -> list[Tensor]:
        """The first state of every cell, for one sample. Asking leaves no mark on a cell or a generator."""
        parts, device = list[Tensor](), self.readout.weight.device
        for cell in (module.cell for module in self.stack.modules() if isinstance(module, Recurrent)):
            # A first state may be random, and a cell in training mode may take the call for a batch.
            training, cell.training = cell.training, False
            with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
                parts += cell.initial_state(1)
            cell.training = training
        return parts

    def state_size(self, length: int) -> int:
        """How many numbers all layers together keep of one sequence. Only attention's depends on `length`."""
        size = sum(part.numel() for part in self.state_parts())
        for module in self.stack.modules():
            if isinstance(module, Mixer):
                size += module.state_size(length)
            elif isinstance(module, CausalConvolution):
                size += module.kept * module.conv.in_channels
        return size

    def engine_used(self) -> str | None:
        """The engine of the last call; `eager` if any layer had to use it, or if none is recurrent."""
        used = {layer.engine_used for layer in self.stack.modules() if isinstance(layer, Recurrent)}
        return "eager" if "eager" in used or not used else used.pop()

    def check_fits(self, batches: Iterable[Batch], truncated: bool) -> None:
        """Refuse, before training, a model that would see these batches' answers or lose their state."""
        stateless = ["a bidirectional layer"] if self.bidirectional else []
        tried = [module for module in self.stack.modules() if isinstance(module, Mixer | Block)]
        batches = list(batches) if tried or stateless else []
        time = max((batch.mask.shape[1] for batch in batches), default=0)
        for module in tried:
            if isinstance(module, Mixer):
                looks_back(module, module.input_size, time)
                stateless.append(type(module).__name__)
            elif looks_back(module, module.width, time):
                stateless.append(f"the block {type(module).__name__}, which itself looks at earlier steps,")
        if stateless and truncated:
            raise LonglagError(
                f"training.truncate carries the state across each cut, and {stateless[0]} has none to carry."
            )
        for batch in batches if stateless else ():
            ends = batch.mask.shape[1] if batch.lengths is None else batch.lengths[:, None]
            if self.bidirectional and (batch.mask & (torch.arange(batch.mask.shape[1]) < ends - 1)).any():
                raise LonglagError(
                    "model.bidirectional needs a task that is scored only at each sequence's last step. "
                    "This one is scored earlier, where the reverse direction would have seen what follows."
                )
            if batch.continues:
                raise LonglagError(
                    f"This task carries the state from batch to batch, and {stateless[0]} has none to carry. "
                    "For language_model, set task.carry=false."
                )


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
