"""A cell run over time, and layers of such."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast, get_args

import torch
from torch import Tensor, nn

from longlag.cell import Cell, State, describe
from longlag.engine import choice
from longlag.engine.choice import Engine
from longlag.errors import LonglagError, unknown

Lengths = Tensor | Sequence[int] | None


class Recurrent(nn.Module):
    """One cell over a sequence. After a call, `engine_used` is `"fused"` or `"eager"`."""

    def __init__(self, cell: Cell, engine: Engine = "auto") -> None:
        super().__init__()
        if not isinstance(cell, Cell):
            raise LonglagError(f"Recurrent takes a longlag.Cell, got {describe(cell)}.")
        if engine not in get_args(Engine):
            raise unknown("engine", engine, get_args(Engine))
        self.cell = cell
        self.engine = engine
        self.engine_used: str | None = None

    def forward(self, x: Tensor, state: State | None = None, lengths: Lengths = None) -> tuple[Tensor, State]:
        """Outputs, `[batch, time, output]`, and the last state, from `x`, `[batch, time, input]`.

        Steps from `lengths[b]` on are padding: they leave the state as it was and give zero output.
        """
        return self._run(x, state, lengths, outputs=True)

    def advance(self, x: Tensor, state: State | None = None, lengths: Lengths = None) -> State:
        """The last state alone. A very long sequence then needs no memory for outputs."""
        return self._run(x, state, lengths, outputs=False)[1]

    def _run(self, x: Tensor, state: State | None, lengths: Lengths, outputs: bool) -> tuple[Tensor, State]:
        state, lengths = self.checked(x, state, lengths)
        y, state, used = choice.run(self.engine, self.cell, x, state, lengths, outputs)
        if used != self.engine_used:
            self.engine_used = used
        return y, state

    def kernel_source(self, batch_size: int = 32) -> str:
        """The generated kernel for the device that the cell is on. Raises if the cell cannot be fused."""
        state = self.cell.initial_state(batch_size)
        x = state[0].new_zeros(batch_size, 1, self.cell.input_size)
        return choice.kernel_source(self.cell, x, state)

    def checked(self, x: Tensor, state: State | None, lengths: Lengths) -> tuple[State, Tensor | None]:
        """The first state and the lengths that a call would use, or an error that names the bad argument."""
        if not isinstance(x, Tensor) or x.dim() != 3 or x.shape[2] != self.cell.input_size:
            raise LonglagError(
                f"Expected x of shape [batch, time, {self.cell.input_size}], got {describe(x)}."
            )
        if not x.is_floating_point():
            raise LonglagError(f"Expected x to hold floats, got {x.dtype}. Embed integer inputs first.")
        return _checked_state(self.cell, x, state), _checked_lengths(x, lengths)

    def extra_repr(self) -> str:
        return f"engine={self.engine!r}"


class Stack(nn.Module):
    """Layers that feed each other, named "0", "1" and so on, with `dropout` between them in training."""

    def __init__(self, layers: Iterable[Recurrent], dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        if not self.layers or not all(isinstance(layer, Recurrent) for layer in self.layers):
            raise LonglagError("Stack takes one or more longlag.Recurrent layers.")
        if not 0 <= dropout <= 1:
            raise LonglagError(f"dropout must lie between 0 and 1, got {dropout}.")
        for index in range(1, len(self)):
            gives, takes = self[index - 1].cell.output_size, self[index].cell.input_size
            if gives != takes:
                raise LonglagError(f"Layer {index} takes {takes} inputs, but the one below gives {gives}.")
        self.dropout = dropout

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int) -> Recurrent:
        return cast(Recurrent, self.layers[index])

    def __iter__(self) -> Iterator[Recurrent]:
        return cast(Iterator[Recurrent], iter(self.layers))

    def forward(
        self, x: Tensor, state: Sequence[State | None] | None = None, lengths: Lengths = None
    ) -> tuple[Tensor, list[State]]:
        """The same call as `Recurrent`'s, with a list of states: one tuple per layer."""
        return self._run(x, state, lengths, outputs=True)

    def advance(
        self, x: Tensor, state: Sequence[State | None] | None = None, lengths: Lengths = None
    ) -> list[State]:
        """The last states alone, without memory for the top layer's outputs."""
        return self._run(x, state, lengths, outputs=False)[1]

    def _run(
        self, x: Tensor, state: Sequence[State | None] | None, lengths: Lengths, outputs: bool
    ) -> tuple[Tensor, list[State]]:
        if state is None:
            state = [None] * len(self)
        if not isinstance(state, tuple | list) or len(state) != len(self):
            raise LonglagError(
                f"Expected a list of {len(self)} states, one per layer, got {describe(state)}."
            )
        last = []
        for index, (layer, first) in enumerate(zip(self, state, strict=True)):
            if index and self.dropout:
                x = nn.functional.dropout(x, self.dropout, self.training)
            if outputs or index < len(self) - 1:
                x, new = layer(x, first, lengths)
            else:
                new = layer.advance(x, first, lengths)
            last.append(new)
        return x, last


def _checked_state(cell: Cell, x: Tensor, state: State | None) -> State:
    def check_parts(source: str, parts: object) -> None:
        if not isinstance(parts, tuple | list) or len(parts) != len(cell.state_names):
            raise LonglagError(
                f"{source} must be a tuple with one tensor for each of {cell.state_names}, "
                f"got {describe(parts)}."
            )

    initial = cell.initial_state(x.shape[0])
    check_parts(f"{type(cell).__name__}.initial_state", initial)
    if state is None:
        # A cell without parameters has no device or dtype of its own.
        fits = all(
            isinstance(part, Tensor) and (part.dtype, part.device) == (x.dtype, x.device) for part in initial
        )
        bare = not fits and next(cell.parameters(), None) is None
        state = tuple(part.to(x) if bare and part.is_floating_point() else part for part in initial)
    check_parts("The state", state)
    for name, part, like in zip(cell.state_names, state, initial, strict=True):
        shape = [x.shape[0], *like.shape[1:]]
        if not isinstance(part, Tensor) or list(part.shape) != shape:
            raise LonglagError(f"Expected state {name!r} of shape {shape}, got {describe(part)}.")
    return tuple(state)


def _checked_lengths(x: Tensor, lengths: Lengths) -> Tensor | None:
    if lengths is None:
        return None
    batch, time = x.shape[:2]
    lengths = torch.as_tensor(lengths)
    if lengths.shape != (batch,) or lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise LonglagError(f"Expected {batch} integer lengths, got {describe(lengths)} of {lengths.dtype}.")
    # Reading lengths that are on a GPU would stall it, so there they are clamped instead of checked.
    if not lengths.is_cpu:
        return lengths.to(x.device, torch.int64).clamp(0, time)
    if batch and not 0 <= int(lengths.min()) <= int(lengths.max()) <= time:
        raise LonglagError(
            f"Lengths must lie between 0 and {time}, got {int(lengths.min())} to {int(lengths.max())}."
        )
    return lengths.to(x.device, torch.int64, non_blocking=True)
