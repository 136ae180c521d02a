"""Chooses a kernel's shape from the cell's size, and writes its source."""

from longlag.engine.gpu.rows import Rows, RowsWriter
from longlag.engine.gpu.tiles import Tiles, TilesWriter
from longlag.engine.gpu.writer import HEADER, Writer, power_of_two
from longlag.engine.graph import Unsupported, ancestors
from longlag.engine.plan import Plan
from longlag.engine.text import Source
from longlag.engine.weights import Packer

Layout = Rows | Tiles
# What fits a multiprocessor's registers and first-level cache together.
_MOST_ROW_WEIGHTS = 80_000
# A wider tile does not fit a multiprocessor's registers.
_WIDEST_TILE = 512


def layouts(plan: Plan, shared_bytes: int, precision: str) -> list[Layout]:
    """The layouts to try, best first."""
    nodes = ancestors(plan.forward.roots())
    weights = sum(power_of_two(n.width) * arg.width for n in nodes if n.op == "product" for arg in n.args)
    width = max(node.width for node in nodes if node.args or node.op == "state")
    if weights <= _MOST_ROW_WEIGHTS:
        return [Rows(warps=4 if weights <= 8192 and width <= 128 else 8)]
    if width > _WIDEST_TILE:
        raise Unsupported(f"a width of {width} does not fit a GPU kernel, whose limit is {_WIDEST_TILE}")
    return [Tiles(8, precision, stages, shared_bytes // 5) for stages in (3, 1)]


class Program:
    """The source of a plan in one layout, and the memory that it expects."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.layout, self.weights, self.matrices, source = layout, Packer(), Packer(), Source()
        source(*HEADER)
        self.work_widths = []
        for backward in (False, True):
            shared = plan, backward, source, self.weights, self.matrices
            writer: Writer[Rows] | Writer[Tiles]
            writer = RowsWriter(layout, *shared) if isinstance(layout, Rows) else TilesWriter(layout, *shared)
            writer.write_kernel()
            self.work_widths.append(writer.work_width)
        self.source = str(source)
