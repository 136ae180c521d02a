"""One trial step of a cell, which shows what the probe has to allow for."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.flow.autograd import cloned, is_differentiable, leaves, nodes_below
from longlag.flow.isolation import Stream, torch_streams
from longlag.flow.precision import Promoting


class Snapshot:
    """What a step can change beside its state: random streams and, if a cell is given, its attributes."""

    def __init__(self, streams: list[Stream], cell: Cell | None = None) -> None:
        self._streams = [(stream, stream.get()) for stream in streams]
        self._attributes = [(vars(part), dict(vars(part))) for part in (cell.modules() if cell else ())]
        self._buffers = [
            (part, name, buffer, buffer.clone())
            for part in (cell.modules() if cell else ())
            for name, buffer in part.named_buffers(recurse=False)
            if buffer.layout == torch.strided
        ]

    def changed(self) -> bool:
        return (
            not all(stream.is_at(state) for stream, state in self._streams)
            or any(
                list(map(id, now.values())) != list(map(id, then.values())) for now, then in self._attributes
            )
            or not all(same(getattr(part, name), values) for part, name, _, values in self._buffers)
        )

    @torch.no_grad()
    def restore(self) -> None:
        for stream, state in self._streams:
            stream.set(state)
        for now, then in self._attributes:
            now.clear()
            now.update(then)
        for part, name, buffer, values in self._buffers:
            if getattr(part, name) is not buffer or not same(buffer, values):
                setattr(part, name, values.clone())


class Trial(NamedTuple):
    """What one step did."""

    precision: AbstractContextManager[Any]
    """The context in which the cell runs in float64."""
    writes: bool
    """It changed its arguments in place."""
    draws: bool
    """It drew from torch's global generator."""
    side_effects: bool
    """It drew from another generator, or changed the cell's attributes."""
    results: State
    """Its output, and then its new state."""
    driven: list[int]
    """The parts of the state that depend on the input, at once or through other parts."""
    unchanged: list[int]
    """The parts that it handed on as they came."""


def trial(cell: Cell, x: Tensor, state: State, other_streams: list[Stream]) -> Trial:
    """Check one step's shapes and watch what it does. The cell and the random streams are put back."""
    streams, others = Snapshot(torch_streams(x.device)), Snapshot(other_streams, cell)
    sources = leaves((x, *state))
    given, promoting = cloned(sources), Promoting()
    nodes = [argument.grad_fn for argument in given]
    with promoting:
        y, new = cell(given[0], given[1:])
    precision = promoting if promoting.needed else nullcontext()
    draws, side_effects = streams.changed(), others.changed()
    streams.restore()
    others.restore()
    writes = any(
        argument.grad_fn is not node or not same(argument, source) or not is_differentiable(source)
        for argument, node, source in zip(given, nodes, sources, strict=True)
    )
    reads = [set(nodes_below(part.grad_fn, nodes)) for part in new]
    driven: list[int] = []
    for _ in new:
        roots = {nodes[0], *(nodes[k + 1] for k in driven)}
        driven = [k for k, read in enumerate(reads) if read & roots]
    unchanged = [k for k, part in enumerate(new) if part is given[k + 1] and part.grad_fn is nodes[k + 1]]
    return Trial(precision, writes, draws, side_effects, (y, *new), driven, unchanged)


def same(a: Tensor, b: Tensor) -> bool:
    """Equality, for which NaN equals NaN."""
    return a.shape == b.shape and (a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))
