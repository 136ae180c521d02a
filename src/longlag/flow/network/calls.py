"""The record of one forward pass: each call of a recurrent layer, and how the calls depend on each other."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from longlag.cell import Cell, State, describe
from longlag.errors import LonglagError
from longlag.flow.autograd import differentiable, plain_saving
from longlag.flow.layer.step import NotMeasurable, Step
from longlag.flow.layer.trajectory import Trajectory
from longlag.flow.layer.trial import same
from longlag.flow.network.graph import Cut, Graph, Link
from longlag.flow.precision import widened
from longlag.models.bidirectional import reverse

Key = TypeVar("Key")


class Place(NamedTuple):
    """Where a cell is: its name in the results, its module's path, and its depth in a layer of torch's."""

    name: str
    path: str
    reverse: bool = False
    depth: int = 0
    eager: bool = False


@dataclass(eq=False)
class Tap:
    """A sequence whose gradient is wanted although it is no state, such as a block's input."""

    name: str
    lengths: Tensor
    x: Link | None
    y: Cut


@dataclass(eq=False)
class Call:
    """One run of one cell. A reverse cell's steps are in the order in which it took them.

    A call that goes on from the last state of the one before has its name, and `start`s where that stopped.
    `initial` is the cell's own first state, unless the caller gave one.
    """

    name: str
    place: Place
    start: int
    run: Trajectory
    initial: State | None
    x: Link | None
    first: list[Link | None]
    y: Cut
    last: list[Cut]

    def in_time_order(self, values: Tensor) -> Tensor:
        """`values`, `[batch, time, ...]`, from the order of the cell's steps to that of the input."""
        return reverse(values, self.run.lengths) if self.place.reverse else values


@dataclass
class Calls:
    """`events` are in the order in which they happened. `paths` are those of all layers that ran.

    `kernels` suits a measurement that needs norms alone, and not each step's state or gradient.
    """

    graph: Graph = field(default_factory=Graph)
    events: list[Call | Tap] = field(default_factory=list)
    paths: set[str] = field(default_factory=set)
    finished: bool = False
    kernels: bool = False
    _steps: dict[Hashable, Step] = field(default_factory=dict)
    _latest: dict[str, tuple[Call, State]] = field(default_factory=dict)
    _counts: Counter[Hashable] = field(default_factory=Counter)

    def run(
        self, place: Place, cell: Cell, x: Tensor, state: State, lengths: Tensor | None, given: bool
    ) -> tuple[Tensor, State]:
        """What `Recurrent` gives for checked arguments. `given` says that the state is the caller's."""
        self.paths.add(place.path)
        wanted = torch.is_grad_enabled()
        # A layer that runs without gradients has no entry, nor has one that activation checkpointing repeats.
        record = self if wanted and not self.finished else Calls(kernels=self.kernels, _steps=self._steps)
        with torch.enable_grad(), plain_saving():
            y, last = record._run(place, cell, x, state, lengths, given)
        return (y, last) if wanted else (y.detach(), tuple(part.detach() for part in last))

    def _run(
        self, place: Place, cell: Cell, x: Tensor, state: State, lengths: Tensor | None, given: bool
    ) -> tuple[Tensor, State]:
        if 0 in x.shape[:2]:
            raise LonglagError(f"A probe needs at least one sample and one step, got {describe(x)}.")
        x, state = widened(x), tuple(widened(part).to(x.device) for part in state)
        link = self.graph.link(x)
        key = cell, len(x), link is not None
        if key not in self._steps:
            self._steps[key] = Step(cell, x[:, 0].detach(), tuple(p.detach() for p in state), key[2])
        run = Trajectory(
            self._steps[key], x, state, _all_lengths(x, lengths), self.kernels and not place.eager
        )
        before, ended = self._latest.get(place.name, (None, ()))
        if before and given and not place.reverse and all(map(same, state, ended)):
            name, start = before.name, before.start + before.run.x.shape[1]
        else:
            name, start = self._numbered(place.name, Call), 0
        last = tuple(part.clone() for part in run.last)
        first = [self.graph.link(part) for part in differentiable(state)]
        cuts = [self.graph.cut(part, timed=False) for part in differentiable(last)]
        call = Call(
            name, place, start, run, None if given else state, link, first, self.graph.cut(run.y), cuts
        )
        self.events.append(call)
        self._latest[place.name] = call, run.last
        return run.y, last

    def tap(self, name: str, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`x`, `[batch, time, ...]`, to be used in its place."""
        y = x.detach().clone()
        link = self.graph.link(x)
        self.events.append(Tap(self._numbered(name, Tap), _all_lengths(x, lengths), link, self.graph.cut(y)))
        return y

    @property
    def calls(self) -> list[Call]:
        return [event for event in self.events if isinstance(event, Call)]

    def live(self, event: Call | Tap) -> Tensor:
        """Booleans, `[batch, time]`, over all pieces of the event's sequence. They are false on padding."""
        if isinstance(event, Tap):
            return torch.arange(event.y.shape[1], device=event.lengths.device) < event.lengths[:, None]
        return torch.cat([call.run.live for call in self.calls if call.name == event.name], 1)

    def whole_calls(self, measurement: str) -> list[Call]:
        """`calls`, for a measurement that needs each sequence in one piece."""
        for call in self.calls:
            if call.start:
                raise NotMeasurable(
                    f"Cannot measure {measurement}: layer {call.name} is run over its sequence in pieces."
                )
        return self.calls

    def by_layer(self, measure: Callable[[Call], dict[Key, Tensor]]) -> dict[tuple[str, Key], Tensor]:
        """What `measure` gives for each call, `[batch, time, ...]`, by layer and key and in time order."""
        return joined(
            [((c.name, key), c.in_time_order(value)) for c in self.calls for key, value in measure(c).items()]
        )

    def _numbered(self, name: str, kind: type) -> str:
        self._counts[name, kind] += 1
        return name if self._counts[name, kind] == 1 else f"{name}#{self._counts[name, kind]}"


def joined(pieces: Sequence[tuple[Key, Tensor]]) -> dict[Key, Tensor]:
    """The pieces of each key, `[batch, time, ...]`, laid end to end in time."""
    by_key: dict[Key, list[Tensor]] = {}
    for key, piece in pieces:
        by_key.setdefault(key, []).append(piece)
    return {key: found[0] if len(found) == 1 else torch.cat(found, 1) for key, found in by_key.items()}


def _all_lengths(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return torch.full((len(x),), x.shape[1], device=x.device)
    return torch.as_tensor(lengths, device=x.device).clone()
