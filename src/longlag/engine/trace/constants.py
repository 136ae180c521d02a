"""What a step computes from weights alone. It runs once a call, in torch, under ordinary autograd.

A kernel reads all constants from one flat vector, by index, so views of weights cost nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longlag.engine.graph import UNIT, ZERO, Unsupported
from longlag.engine.trace.aten import REARRANGEMENTS
from longlag.nested import leaves, map_only


@dataclass(frozen=True)
class _Slot:
    number: int


@dataclass(frozen=True)
class _Call:
    op: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[int]
    with_grad: bool

    def reads(self) -> list[int]:
        return [leaf.number for leaf in leaves(self.arguments) if isinstance(leaf, _Slot)]

    def run(self, value: Callable[[int], Tensor]) -> list[Tensor]:
        args, kwargs = map_only(_Slot, lambda slot: value(slot.number), self.arguments)
        with torch.set_grad_enabled(self.with_grad and torch.is_grad_enabled()):
            return leaves(self.op(*args, **kwargs))


@dataclass(frozen=True)
class Constants:
    """How to get the flat vector of constants from a cell's tensors."""

    calls: list[_Call]
    fixed: dict[int, Tensor]
    slots: list[int]
    numbers: Tensor
    assumed: dict[int, Tensor]
    """The indices that the step rearranges its values by. The graph holds only while they stay the same."""

    def sources(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """The tensors that make up the vector, from a snapshot's tensors, or None if an index has changed."""
        values = {**dict(enumerate(tensors)), **self.fixed}
        for call in self.calls:
            values.update(zip(call.results, call.run(values.__getitem__), strict=True))
        if self.assumed and not all(torch.equal(values[slot], index) for slot, index in self.assumed.items()):
            return None
        like, found = self.numbers, [values[slot] for slot in self.slots]
        return [
            *(
                part if part.dtype is like.dtype and part.device == like.device else part.to(like)
                for part in found
            ),
            like,
        ]


def flatten(sources: Sequence[Tensor]) -> Tensor:
    return torch.cat([source if source.dim() == 1 else source.reshape(-1) for source in sources])


@dataclass
class ConstantRecorder:
    """Follows the operations of a trace that no sample's data reaches."""

    tensors: list[Tensor]
    like: Tensor
    """Of the dtype and the device that the kernel computes in."""
    _calls: list[_Call] = field(default_factory=list)
    _fixed: dict[int, Tensor] = field(default_factory=dict)
    _assumed: dict[int, Tensor] = field(default_factory=dict)
    _views: dict[int, _Call] = field(default_factory=dict)
    _sources: dict[int, Tensor] = field(default_factory=dict)
    _numbers: list[float] = field(default_factory=lambda: [0.0, 1.0])

    def __post_init__(self) -> None:
        self._values = list(self.tensors)
        self._slots = {id(tensor): slot for slot, tensor in enumerate(self.tensors)}
        self._with_grad = torch.is_grad_enabled()
        self._from_cell = set(range(len(self.tensors)))
        # A value that is computed twice gets one place in the vector, so that equal nodes look equal.
        self._first_of: dict[str, list[int]] = {}
        self._same_as: dict[int, int] = {}

    def record(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Note an operation that has run, and return its result."""
        if op is torch.ops.aten.lift_fresh.default:
            self._fixed[self._add(result)] = result.clone()
            op = torch.ops.aten.clone.default
        arguments = map_only(Tensor, lambda tensor: _Slot(self._slot(tensor)), (args, kwargs))
        if op._schema.is_mutable:
            if any(aliases(args[0], self._values[slot]) for slot in (*self._sources, *self._assumed)):
                raise Unsupported("it changes a constant in place after using it")
            self._first_of, self._same_as = {}, {}
        call = _Call(op, arguments, [self._add(leaf) for leaf in leaves(result)], torch.is_grad_enabled())
        self._calls.append(call)
        if self._from_cell.intersection(call.reads()):
            # An operation in place also changes whatever its target is a view of.
            changed = [
                s for s, value in enumerate(self._values) if op._schema.is_mutable and aliases(value, args[0])
            ]
            self._from_cell.update(call.results, changed)
        if op.is_view:
            self._views.update(dict.fromkeys(call.results, call))
        plain = map_only(_Slot, lambda slot: _Slot(self._same_as.get(slot.number, slot.number)), arguments)
        first = self._first_of.setdefault(repr((op, plain, call.with_grad)), call.results)
        self._same_as.update(zip(call.results, first, strict=True))
        return result

    def sharing_memory(self, tensor: Tensor) -> list[Tensor]:
        """The constant that owns a tensor's memory, and then every view of it."""
        return [value for value in self._values if aliases(value, tensor)]

    def is_fixed(self, tensor: Tensor) -> bool:
        """Whether a constant has the same value at every call."""
        return self._slot(tensor) not in self._from_cell

    def assume(self, index: Tensor) -> Tensor:
        """The value of an index, which the graph will depend on."""
        self._assumed[self._slot(index)] = index.clone()
        return index.cpu()

    def indices(self, value: Tensor | float) -> Tensor:
        """Where each element of a constant lies in the flat vector."""
        if isinstance(value, Tensor):
            return self._indices(self._slot(value))
        if value in (0, 1):
            return torch.tensor(UNIT if value else ZERO)
        if value not in self._numbers:
            self._numbers.append(value)
        return torch.tensor(-1 - self._numbers.index(value))

    def finish(self) -> tuple[Constants, NDArray[np.bool_]]:
        """The recipe for the vector, and which of its entries need a gradient."""
        needed, calls = {*self._sources, *self._assumed}, list[_Call]()
        for call in reversed(self._calls):
            if needed.intersection(call.results) or call.op._schema.is_mutable:
                needed.update(call.reads())
                calls.insert(0, call)
        numbers = self.like.new_tensor(self._numbers[::-1])
        constants = Constants(calls, self._fixed, list(self._sources), numbers, self._assumed)
        sources = constants.sources(self.tensors) or []
        needs = [source.requires_grad and torch.is_grad_enabled() for source in sources]
        return constants, np.repeat(needs, [source.numel() for source in sources])

    def _add(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = len(self._values)
        self._values.append(tensor)
        return len(self._values) - 1

    def _slot(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            raise Unsupported("it reads a tensor that is not a parameter, buffer or attribute of the cell")
        return self._slots[id(tensor)]

    def _indices(self, slot: int) -> Tensor:
        view = self._views.get(slot)
        # A view that also detaches, or that takes a complex tensor apart, is a constant of its own.
        plain = (
            view and view.op.overloadpacket.__name__ in REARRANGEMENTS and view.with_grad == self._with_grad
        )
        if view and plain:
            return view.run(self._indices)[view.results.index(slot)]
        slot = self._same_as.get(slot, slot)
        if slot not in self._sources:
            value = self._values[slot]
            if value.is_complex() or (
                value.dim() and value.is_floating_point() and value.itemsize > self.like.itemsize
            ):
                raise Unsupported(f"it uses a {value.dtype} constant, and the state is {self.like.dtype}")
            start = sum(source.numel() for source in self._sources.values())
            numbered = torch.arange(start, start + value.numel(), dtype=torch.int32).view(value.shape)
            self._sources[slot] = torch.empty_like(value, dtype=torch.int32, device="cpu").copy_(numbered)
        return self._sources[slot]


def aliases(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
