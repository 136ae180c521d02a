"""The source of a plan in one layout, and the memory that it expects."""

from longlag.engine.gpu.relay import RelayWriter
from longlag.engine.gpu.rows import Rows, RowsWriter
from longlag.engine.gpu.tiling import Tiles
from longlag.engine.gpu.writer import HEADER, Writer
from longlag.engine.plan.rows.plan import Plan
from longlag.engine.text import Source
from longlag.engine.weights import Packer

Layout = Rows | Tiles


def writer_for(layout: Layout, plan: Plan, backward: bool, source: Source, weights: Packer) -> Writer:
    if isinstance(layout, Rows):
        return RowsWriter(layout, plan, backward, source, weights)
    return RelayWriter(layout, plan, backward, source, weights)


class Program:
    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.layout, self.weights, source = layout, Packer(), Source()
        source(*HEADER)
        writers = [writer_for(layout, plan, backward, source, self.weights) for backward in (False, True)]
        for writer in writers:
            writer.write_kernel()
        self.work_words = [writer.work_words for writer in writers]
        self.launches = [writer.launches for writer in writers]
        tf32 = isinstance(layout, Tiles) and layout.precision == "tf32"
        self.rounded = [quad for writer in writers for quad in writer.quads if tf32]
        """The weights that tensor cores read."""
        self.source = str(source)
