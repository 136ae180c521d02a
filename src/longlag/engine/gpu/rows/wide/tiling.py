"""How the kernel for wide cells deals samples and columns to programs, and blocks of weights to warps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from longlag.engine.gpu.rows.segments import Segment, segments
from longlag.engine.gpu.rows.writer import SHARED_BYTES
from longlag.engine.graph import Node, Unsupported, aligned

BLOCK = 16
SUMS_BYTES = 4 * BLOCK * 8  # a block's product with eight samples


@dataclass(frozen=True)
class Tiles:
    samples: int
    programs: int
    """How many share a sample's columns."""
    precision: str
    warps: ClassVar[int] = 8

    @property
    def lanes(self) -> int:
        """The threads of each sample."""
        return 32 * self.warps // self.samples

    def share(self, width: int) -> int:
        """Each program's columns of a row. All of them compute a row of one column."""
        return aligned(-(-width // self.programs), BLOCK)

    def slots(self, width: int) -> int:
        return 1 if width == 1 else -(-self.share(width) // self.lanes)

    def splits(self, nodes: Sequence[Node]) -> list["Split"]:
        """The fastest splits of a stage whose sums fit shared memory."""
        found = [min((Split(self, s, n) for n in (1, 2, 4, 8)), key=Split.cycles) for s in segments(nodes)]
        while sum(split.sums_bytes for split in found) * self.samples // 8 > SHARED_BYTES:
            largest = max(found, key=lambda split: (split.slices > 1, split.sums_bytes))
            if largest.slices == 1:
                raise Unsupported("its products do not fit a GPU's shared memory")
            found[found.index(largest)] = replace(largest, slices=largest.slices // 2)
        return found


@dataclass(frozen=True)
class Split:
    """A segment's blocks, dealt to warps: rows by `slices`, and columns among the warps of a slice."""

    layout: Tiles
    segment: Segment
    slices: int

    @property
    def rows(self) -> int:
        """In blocks, as are the others."""
        return len(self.segment.operands) * aligned(self.segment.depth, BLOCK) // BLOCK

    @property
    def columns(self) -> int:
        return len(self.segment.matrices) * self.layout.share(self.segment.width) // BLOCK

    @property
    def warp_rows(self) -> int:
        return -(-self.rows // self.slices)

    @property
    def warp_columns(self) -> int:
        return -(-self.columns * self.slices // self.layout.warps)

    @property
    def sums_bytes(self) -> int:
        return self.slices * self.columns * SUMS_BYTES

    def weights(self) -> int:
        """How many a thread has."""
        return 8 * self.warp_rows * self.warp_columns

    def cycles(self) -> float:
        loading, multiplying = (100, 26) if self.layout.precision == "tf32" else (350, 150)
        eight = self.warp_rows * (loading + self.warp_columns * multiplying) + 10 * self.slices * self.columns
        return eight * self.layout.samples / 8
