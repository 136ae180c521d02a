"""Writes how the programs that share a tile of samples hand each other their operands, through `work`."""

from collections.abc import Sequence

from longlag.engine.emit.text import Source
from longlag.engine.gpu.rows.wide.tiling import BLOCK, Split, Tiles
from longlag.engine.gpu.rows.writer import IDENTITY
from longlag.engine.graph import Node, aligned


class Exchange:
    """Operands lie as `[block of rows, sample, 16]`, and the parts of a reduction as `[sample, program]`.

    There are two halves, used in turn, so that a step never overwrites what the last one still reads.
    """

    def __init__(self, layout: Tiles, owners: Sequence[Split | Node], write: Source) -> None:
        self._layout, self._write = layout, write
        self._block = BLOCK * layout.samples
        self._homes: dict[Split | Node, int] = {}
        self.floats = 0
        """The size of one half."""
        for owner in owners:
            self._homes[owner] = self.floats
            parts = aligned(layout.samples * layout.programs)
            self.floats += owner.rows * self._block if isinstance(owner, Split) else parts

    def write_half(self, step: str) -> None:
        self._write(f"half = work + (2 * tl.program_id(1) + ({step}) % 2) * {self.floats}")

    def write_operands(self, split: Split, column: str, values: Sequence[str], mask: str) -> None:
        """Send one column of each operand."""
        place = f"{column} // {BLOCK} * {self._block} + sample * {BLOCK} + {column} % {BLOCK}"
        self._write(f"place = half + ({place})")
        for index, value in enumerate(values):
            start = self._homes[split] + index * aligned(split.segment.depth, BLOCK) // BLOCK * self._block
            sent = f"language.rounded({value})" if self._layout.precision == "tf32" else value
            self._write(f"tl.store(place + {start}, {sent}, {mask})")

    def operand(self, split: Split, eight: int, row: int) -> str:
        """Source for a thread's four rows of a warp's block, for one of the tile's sets of eight samples."""
        place = f"half + (warp % {split.slices} * {self._block} + thread % 32 * 4)"
        start = self._homes[split] + row * split.slices * self._block + eight * 8 * BLOCK
        return f"ptx.load4({place}, {4 * start}, warp % {split.slices} < {split.rows - row * split.slices})"

    def write_part(self, reduction: Node, value: str) -> None:
        self._write(f"tl.store({self._parts_at(reduction)} + program, {value}, lane == 0)")

    def parts(self, reduction: Node) -> list[str]:
        """Source for a thread's share of the programs' parts."""
        place, programs = f"{self._parts_at(reduction)} + lane", self._layout.programs
        return [
            f"tl.load({place} + {first}, lane < {programs - first}, {IDENTITY[reduction.op]})"
            for first in range(0, programs, self._layout.lanes)
        ]

    def _parts_at(self, reduction: Node) -> str:
        return f"half + {self._homes[reduction]} + sample * {self._layout.programs}"
