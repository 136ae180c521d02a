"""Writes gathers and scatters. Each is a copy, so an infinity or a NaN goes only where it is sent."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longlag.engine.cpu.codegen.target import target
from longlag.engine.emit.text import Source, plus
from longlag.engine.graph import Indices, Node, sources, terms
from longlag.engine.tables import factorised

# More runs of neighbouring elements than this are moved by a table, and not each by lines of its own.
_MOST_RUNS = 4


def pairs(node: Node) -> list[tuple[Node, Indices, Indices]]:
    """Each argument of a gather or scatter, with where its elements go in the result and which they are."""
    found = []
    for arg, table in sources(node) if node.op == "gather" else terms(node):
        places = np.flatnonzero(table.ravel() >= 0)
        named = table.ravel()[places]
        found.append((arg, places, named) if node.op == "gather" else (arg, named, places))
    return [move for move in found if len(move[1])]


class Tables:
    """The tables of integers that a kernel finds at the address `tables`, and the code that moves by them."""

    def __init__(self, write: Source) -> None:
        self._write = write
        self._tables: list[Indices] = [np.zeros(1, np.int32)]

    def tensor(self) -> Tensor:
        return torch.from_numpy(np.concatenate(self._tables, dtype=np.int32))

    def write_move(self, result: str, size: int, parts: Sequence[tuple[str, Indices, Indices]]) -> None:
        """Fill `size` floats at `result` with the sum of the parts: an address, and the tables of `pairs`."""
        counts = np.bincount(np.concatenate([np.zeros(0, int), *(to for _, to, _ in parts)]), minlength=size)
        if not (counts == 1).all():
            self._write(f"clear({result}, {size})")
        for source, to, taken in parts:
            self.write_copy(result, source, to, taken, add=counts.max() > 1)

    def write_copy(self, result: str, source: str, to: Indices, taken: Indices, add: bool) -> None:
        """`result[to] = source[taken]`, or `+=`."""
        if axes := factorised(to, taken):
            self._write_strided(plus(result, int(to[0])), plus(source, int(taken[0])), axes, add)
            return
        ends = np.flatnonzero((np.diff(to) != 1) | (np.diff(taken) != 1)) + 1
        if len(ends) < _MOST_RUNS:
            for run in zip(np.split(to, ends), np.split(taken, ends), strict=True):
                self.write_copy(result, source, *run, add)
            return
        start = sum(map(len, self._tables))
        self._tables.append(np.stack([to, taken], 1).ravel())
        with self._write.block(f"for e in range({start}, {start + 2 * len(to)}, 2)"):
            self._write_vector(
                f"{result} + entry(tables, e)", f"{source} + entry(tables, e + 1)", (1, 1, 1), add
            )

    def _write_strided(self, result: str, source: str, axes: list[tuple[int, ...]], add: bool) -> None:
        """Each axis has a size, a stride in the result and one in the source."""
        lanes = target().lanes
        # Vectors run along the axis that is contiguous on most sides, unless it is too short to fill one.
        candidates = [axis for axis in axes if axis[1]] or [(1, 1, 1)]
        inner = max(candidates, key=lambda axis: min(axis[0], lanes) * (1 + 2 * axis[1:].count(1)) ** 2)
        outer = list(axes)
        if inner in outer:
            outer.remove(inner)
        (size, to_step, from_step), width = inner, min(inner[0], 4 * lanes if inner[1:] == (1, 1) else lanes)
        with self._write.loops({f"m{k}": axis[0] for k, axis in enumerate(outer)}):
            result = plus(result, *(f"m{k} * {axis[1]}" for k, axis in enumerate(outer)))
            source = plus(source, *(f"m{k} * {axis[2]}" for k, axis in enumerate(outer)))
            for column, count in self._write.strips(size, width):
                places = f"{result} + {column} * {to_step}", f"{source} + {column} * {from_step}"
                self._write_vector(*places, (count, to_step, from_step), add)

    def _write_vector(self, result: str, source: str, axis: tuple[int, ...], add: bool) -> None:
        value = loaded(source, axis[0], axis[2])
        self._write(stored(result, f"{loaded(result, *axis[:2])} + {value}" if add else value, axis[1]))


def loaded(address: str, count: int, stride: int) -> str:
    if stride == 0:
        return f"spread({address}, {count})"
    return f"load({address}, {count})" if stride == 1 else f"load({address}, {count}, {stride})"


def stored(address: str, value: str, stride: int) -> str:
    return f"store({address}, {value})" if stride == 1 else f"store({address}, {value}, {stride})"
