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
from torch.utils._pytree import tree_leaves, tree_map_only

from longlag.engine.graph import UNIT, ZERO, Unsupported


@dataclass(frozen=True)
class _Slot:
    number: int


@dataclass(frozen=True)
class _Call:
    op: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[int]
    with_grad: bool

    def reads(self) -> list[int]:
        return [leaf.number for leaf in tree_leaves(self.arguments) if isinstance(leaf, _Slot)]

    def run(self, value: Callable[[int], Tensor]) -> list[Tensor]:
        args, kwargs = tree_map_only(_Slot, lambda slot: value(slot.number), self.arguments)
        with torch.set_grad_enabled(self.with_grad and torch.is_grad_enabled()):
            return tree_leaves(self.op(*args, **kwargs))


@dataclass(frozen=True)
class Constants:
    """How to get the flat vector of constants from a cell's tensors."""

    calls: list[_Call]
    fixed: dict[int, Tensor]
    slots: list[int]
    numbers: Tensor
    trainable: NDArray[np.bool_]

    def sources(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors that make up the vector, from a snapshot's tensors."""
        values = {**dict(enumerate(tensors)), **self.fixed}
        for call in self.calls:
            values.update(zip(call.results, call.run(values.__getitem__), strict=True))
        return [values[slot].to(self.numbers) for slot in self.slots]

    def flatten(self, sources: Sequence[Tensor]) -> Tensor:
        return torch.cat([*(source.reshape(-1) for source in sources), self.numbers])


@dataclass
class ConstantRecorder:
    """Follows the operations of a trace that no sample's data reaches."""

    tensors: list[Tensor]
    _calls: list[_Call] = field(default_factory=list)
    _fixed: dict[int, Tensor] = field(default_factory=dict)
    _views: dict[int, _Call] = field(default_factory=dict)
    _sources: dict[int, Tensor] = field(default_factory=dict)
    _numbers: list[float] = field(default_factory=lambda: [0.0, 1.0])

    def __post_init__(self) -> None:
        self._values = list(self.tensors)
        self._slots = {id(tensor): slot for slot, tensor in enumerate(self.tensors)}

    def record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if op is torch.ops.aten.lift_fresh.default:
            self._fixed[self._add(result)] = result.clone()
            op = torch.ops.aten.clone.default
        arguments = tree_map_only(Tensor, lambda tensor: _Slot(self._slot(tensor)), (args, kwargs))
        if op._schema.is_mutable and any(aliases(args[0], self._values[slot]) for slot in self._sources):
            raise Unsupported("it changes a constant in place after using it")
        call = _Call(
            op, arguments, [self._add(leaf) for leaf in tree_leaves(result)], torch.is_grad_enabled()
        )
        self._calls.append(call)
        if op.is_view and call.with_grad and op is not torch.ops.aten.detach.default:
            self._views.update(dict.fromkeys(call.results, call))

    def indices(self, value: Tensor | float) -> Tensor:
        """Where each element of a constant lies in the flat vector."""
        if isinstance(value, Tensor):
            return self._indices(self._slot(value))
        if value in (0, 1):
            return torch.tensor(UNIT if value else ZERO)
        self._numbers.append(float(value))
        return torch.tensor(-len(self._numbers))

    def finish(self, device: torch.device) -> Constants:
        needed, calls = set(self._sources), list[_Call]()
        for call in reversed(self._calls):
            if needed.intersection(call.results) or call.op._schema.is_mutable:  # type: ignore[attr-defined]
                needed.update(call.reads())
                calls.insert(0, call)
        numbers = torch.tensor(self._numbers[::-1], dtype=torch.float32, device=device)
        sources = [*(self._values[slot] for slot in self._sources), numbers]
        trainable = np.repeat([s.requires_grad for s in sources], [s.numel() for s in sources])
        return Constants(calls, self._fixed, list(self._sources), numbers, trainable)

    def _add(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = len(self._values)
        self._values.append(tensor)
        return len(self._values) - 1

    def _slot(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            raise Unsupported("it reads a tensor that is not a parameter, buffer or attribute of the cell")
        return self._slots[id(tensor)]

    def _indices(self, slot: int) -> Tensor:
        if view := self._views.get(slot):
            return view.run(self._indices)[view.results.index(slot)]
        if slot not in self._sources:
            value = self._values[slot]
            if value.is_complex() or (value.dim() and value.dtype == torch.float64):
                raise Unsupported(f"it uses a {value.dtype} constant, and kernels compute in float32")
            start = sum(source.numel() for source in self._sources.values())
            numbered = torch.arange(start, start + value.numel(), dtype=torch.int32).view(value.shape)
            self._sources[slot] = torch.empty_like(value, dtype=torch.int32, device="cpu").copy_(numbered)
        return self._sources[slot]


def aliases(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
