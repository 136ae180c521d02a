"""Writes one loop nest: over the outer axes, then strips of the last axis, then the rows before it.

A strip stays in registers while the rows pass, so a sum over rows never touches memory. A sum along a row
leaves one register of partial sums for each row, and those are added up afterwards, many rows at a time.
The order of additions depends on the shape alone, so that a value that is computed again is the same.
"""

import functools
from collections.abc import Callable

from longlag.engine import tables
from longlag.engine.cpu.codegen.target import target
from longlag.engine.cpu.moves import loaded, stored
from longlag.engine.cpu.products import vectors
from longlag.engine.cpu.stages.schedule import Nest, Store
from longlag.engine.emit.text import Source, expression, plus
from longlag.engine.graph import Node, Shape

# The registers of a strip. Fewer sums than this in flight leave the processor waiting.
_REGISTERS = 4
Locate = Callable[[Node], tuple[str, Shape]]
"""The address of a node that is in memory, or of a view of one, and its strides."""


class NestWriter:
    def __init__(self, write: Source, nest: Nest, locate: Locate, allocate: Callable[[int], str]) -> None:
        self._write, self._nest, self._locate, self._lanes = write, nest, locate, target().lanes
        self._shape = shape = nest.operands[0].shape
        self._last, self._row = len(shape) - 1, len(shape) - 2
        self._rows = shape[-2] if len(shape) > 1 else 1
        strips = -(-vectors(shape[-1]) // _REGISTERS)
        registers = -(-vectors(shape[-1]) // strips)
        self._strip = min(shape[-1], registers * self._lanes)
        self._over_rows = [node for node in nest.reductions if self._row in node.attr]
        most = _REGISTERS // registers if self._over_rows and self._rows >= 8 else 1
        self._unroll = max(n for n in range(1, most + 1) if self._rows % n == 0)
        self._partials = {n: allocate(n.width * self._lanes) for n in nest.reductions if self._last in n.attr}
        self._names: dict[Node, str] = {}

    def write(self) -> None:
        write = self._write
        for node in filter(self._revisited, self._nest.reductions):
            size = node.width * (self._lanes if node in self._partials else 1)
            for column, count in write.strips(size, _REGISTERS * self._lanes):
                start = self._partials.get(node) or self._locate(node)[0]
                write(f"store({plus(start, column)}, {_identity(node, count)})")
        with write.loops({f"i{axis}": size for axis, size in enumerate(self._shape[:-2]) if size > 1}):
            for column, count in write.strips(self._shape[-1], self._strip):
                self._write_strip(column, count)
        for node, partials in self._partials.items():
            for column, count in write.strips(node.width, self._lanes):
                total = f"{_kind(node)}_across({partials} + {column} * {self._lanes}, {count})"
                write(f"store({plus(self._locate(node)[0], column)}, {total})")

    def _revisited(self, node: Node) -> bool:
        """Whether the loops come back to an element of the result, which must then start at the identity."""
        outer = any(axis < self._row and self._shape[axis] > 1 for axis in node.attr)
        return outer or (self._last in node.attr and self._strip < self._shape[-1])

    def _write_strip(self, column: str, count: int) -> None:
        self._column, self._count, turns = column, count, range(self._unroll)
        self._before = [
            f"{self._total(n, k)} = {_identity(n, count)}" for n in self._over_rows for k in turns
        ]
        self._lines: list[str] = []
        self._hoisted: set[Node] = set()
        looped = self._rows > self._unroll
        # A value is stored as soon as it exists, which frees its registers.
        tasks: list[Store | Node] = [*self._nest.stores, *self._nest.reductions]
        tasks.sort(key=lambda task: (task if isinstance(task, Node) else task.node).serial)
        for k in turns:
            self._row_index = f"(r + {k})" if looped and k else "r" if looped else str(k)
            self._at_hand = set(self._hoisted)
            for task in tasks:
                if isinstance(task, Node):
                    self._reduce(task, k)
                else:
                    self._store(task)
        self._write(*self._before)
        with self._write.block(f"for r in range(0, {self._rows}, {self._unroll})" if looped else None):
            self._write(*self._lines)
        for node in self._over_rows:
            total = functools.reduce(
                functools.partial(_combined, node), (self._total(node, k) for k in turns)
            )
            self._write(self._into_result(node, [[total]]))

    def _store(self, store: Store) -> None:
        steps = tables.strides(store.table) or ()
        address, step = self._at(plus(store.address, int(store.table.flat[0])), steps), steps[-1] or 1
        value = self._value(store.node)
        value = f"{loaded(address, self._count, step)} + {value}" if store.add else value
        self._lines.append(stored(address, value, step))

    def _reduce(self, node: Node, k: int) -> None:
        values = [self._value(arg) for arg in node.args]
        terms = [values[start : start + 2] for start in range(0, len(values), 2)]
        if node in self._over_rows:
            total = self._total(node, k)
            self._lines.append(f"{total} = {_added(node, total, terms)}")
        else:
            self._lines.append(self._into_result(node, terms))

    def _into_result(self, node: Node, terms: list[list[str]]) -> str:
        """The line that takes a strip of terms into the result, or into its partial sums."""
        kept = iter(tables.strides(tables.places(node.shape)) or ())
        steps = tuple(0 if axis in node.attr else next(kept) for axis in range(len(self._shape)))
        if node in self._partials:
            address, count = (
                self._at(self._partials[node], tuple(self._lanes * step for step in steps)),
                self._lanes,
            )
        else:
            address, count = self._at(self._locate(node)[0], steps), self._count
        total = f"load({address}, {count})" if self._revisited(node) else _identity(node, count)
        if node in self._partials:
            for factors in terms:
                total = f"{_kind(node)}_into({total}, {', '.join(factors)})"
        elif self._revisited(node) or len(terms[0]) > 1:
            total = _added(node, total, terms)
        else:
            total = terms[0][0]
        return f"store({address}, {total})"

    def _value(self, node: Node) -> str:
        if node.op == "literal":
            return f"full({node.attr}, {self._count})"
        name = self._names.setdefault(node, f"v{len(self._names)}")
        if node in self._at_hand:
            return name
        if node in self._nest.loaded or node.op == "gather":
            address, steps = self._locate(node)
            line = f"{name} = {loaded(self._at(address, steps), self._count, steps[-1])}"
            if self._row >= 0 and not steps[self._row]:
                self._hoisted.add(node)
            (self._before if node in self._hoisted else self._lines).append(line)
        else:
            args = [self._value(arg) for arg in node.args]
            self._lines.append(f"{name} = {expression(node.op, args)}")
        self._at_hand.add(node)
        return name

    def _at(self, address: str, steps: Shape) -> str:
        indices = [f"i{axis}" if size > 1 else "0" for axis, size in enumerate(self._shape[:-2])]
        indices += [self._row_index] * (self._row >= 0) + [self._column]
        pairs = [(index, step) for index, step in zip(indices, steps, strict=True) if step and index != "0"]
        return plus(address, *(index if step == 1 else f"{index} * {step}" for index, step in pairs))

    def _total(self, node: Node, k: int) -> str:
        return f"total{self._over_rows.index(node)}_{k}"


def _kind(node: Node) -> str:
    return "max" if node.op == "max" else "sum"


def _identity(node: Node, count: int) -> str:
    return f"full({'-inf' if node.op == 'max' else 0.0}, {count})"


def _combined(node: Node, a: str, b: str) -> str:
    return f"maximum({a}, {b})" if node.op == "max" else f"{a} + {b}"


def _added(node: Node, total: str, terms: list[list[str]]) -> str:
    for factors in terms:
        total = (
            f"fma({', '.join(factors)}, {total})" if len(factors) > 1 else _combined(node, total, *factors)
        )
    return total
