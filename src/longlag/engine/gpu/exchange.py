"""Writes how the programs that share a tile of samples hand each other their operands, through `work`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from longlag.engine.gpu.tiling import BLOCK, Split, Tiles
from longlag.engine.gpu.writer import IDENTITY
from longlag.engine.graph import Node
from longlag.engine.plan import aligned
from longlag.engine.text import Source

_LOADS_AT_ONCE = 8  # each takes four registers


class Read(NamedTuple):
    """What a thread receives at once: four rows of an operand, or one program's part of a reduction."""

    owner: Split | Node
    eight: int
    """Which eight samples of the tile."""
    row: int
    """Which of the warp's blocks of rows, or of the thread's programs."""


class Exchange:
    """Operands lie as `[block of rows, plane, sample, 16]`, and reductions as `[sample, program, 4]`.

    There are two halves, used in turn, so that a step never overwrites what the last one still reads.
    """

    def __init__(self, layout: Tiles, owners: Sequence[Split | Node], write: Source) -> None:
        self.layout, self.write = layout, write
        self._plane = BLOCK * layout.samples
        self._block = self._plane * layout.planes
        self._homes: dict[Split | Node, int] = {}
        self.words = 0
        """The size of one half."""
        for owner in owners:
            self._homes[owner] = self.words
            reduction = 4 * layout.samples * layout.programs
            self.words += owner.rows * self._block if isinstance(owner, Split) else reduction

    def write_half(self, turn: str) -> None:
        self.write(f"half = work + (2 * tl.program_id(1) + ({turn}) % 2) * {self.words}")

    def write_operands(self, split: Split, column: str, values: Sequence[str], mask: str) -> None:
        """Send one column of each operand."""
        self.write(
            f"place = half + ({column} // {BLOCK} * {self._block} + sample * {BLOCK} + {column} % {BLOCK})"
        )
        for index, value in enumerate(values):
            self.write(f"x = fn.rounded({value})" if self.layout.precision == "tf32" else f"x = {value}")
            start = self._homes[split] + index * aligned(split.segment.depth, BLOCK) // BLOCK * self._block
            for plane in range(self.layout.planes):
                self.write_store(start + plane * self._plane, str(plane), mask)

    def write_part(self, reduction: Node, value: str) -> None:
        self.write(f"place, x = half + ((sample * {self.layout.programs} + program) * 4 + lane), {value}")
        self.write_store(self._homes[reduction], "lane", "lane < 4")

    def write_store(self, offset: int, plane: str, mask: str) -> None:
        self.write(f"tl.store(place + {offset}, x, {mask})")

    def write_loads(self, loads: Sequence[str]) -> None:
        """Define `words`, with four for each load."""
        self.write(f"words = {' + '.join(f'ptx.load4({load})' for load in loads)}")

    def receive(self, reductions: Sequence[Node], splits: Sequence[Split]) -> Iterator[tuple[Read, str]]:
        """Each read with the source of its value, which holds until the next is asked for."""
        layout = self.layout
        rounds = -(-layout.programs // layout.lanes)
        reads = [Read(node, 0, row) for node in reductions for row in range(rounds)]
        for eight in range(layout.samples // 8):
            reads += [Read(split, eight, row) for split in splits for row in range(split.warp_rows)]
        count, batches = len(reads), -(-len(reads) * layout.planes // _LOADS_AT_ONCE)
        for k in range(batches):
            batch = {
                read: self._loads(read) for read in reads[k * count // batches : (k + 1) * count // batches]
            }
            self.write_loads([load for loads in batch.values() for load in loads])
            words = (f"words[{index}]" for index in itertools.count())
            for read, loads in batch.items():
                value = self.value(read, list(itertools.islice(words, 4 * len(loads))))
                if isinstance(read.owner, Node):
                    value = f"tl.where({self._sent(read.row)}, {value}, {IDENTITY[read.owner.op]})"
                yield read, value

    def value(self, read: Read, words: Sequence[str]) -> str:
        return words[0] if isinstance(read.owner, Node) else ", ".join(words)

    def _loads(self, read: Read) -> list[str]:
        layout, (owner, eight, row) = self.layout, read
        if isinstance(owner, Node):
            place = f"half + (sample * {layout.programs} + lane) * 4"
            return [f"{place}, {4 * self._homes[owner] + 16 * row * layout.lanes}, {self._sent(row)}"]
        place = f"half + (warp % {owner.slices} * {self._block} + thread % 32 * 4)"
        start = self._homes[owner] + row * owner.slices * self._block + eight * 8 * BLOCK
        mask = f"warp % {owner.slices} < {owner.rows - row * owner.slices}"
        return [f"{place}, {4 * (start + plane * self._plane)}, {mask}" for plane in range(layout.planes)]

    def _sent(self, row: int) -> str:
        return f"lane < {self.layout.programs - row * self.layout.lanes}"
