"""The source of a plan in one layout, and the memory that it expects."""

from longlag.engine.emit.text import Source
from longlag.engine.emit.weights import Packer
from longlag.engine.gpu.rows.narrow import Narrow, NarrowWriter
from longlag.engine.gpu.rows.wide.launches import LaunchesWriter
from longlag.engine.gpu.rows.wide.tiling import Tiles
from longlag.engine.gpu.rows.writer import Writer
from longlag.engine.gpu.source import HEADER
from longlag.engine.plan.rows.plan import Plan

Layout = Narrow | Tiles


def writer_for(layout: Layout, plan: Plan, backward: bool, source: Source, weights: Packer) -> Writer:
    if isinstance(layout, Narrow):
        return NarrowWriter(layout, plan, backward, source, weights)
    return LaunchesWriter(layout, plan, backward, source, weights)


class Program:
    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.layout, self.weights, source = layout, Packer(), Source()
        source(*HEADER, "from longlag.engine.gpu.rows import language, ptx")
        writers = [writer_for(layout, plan, backward, source, self.weights) for backward in (False, True)]
        for writer in writers:
            writer.write_kernel()
        self.work_floats = [writer.work_floats for writer in writers]
        self.launches = [writer.launches for writer in writers]
        tf32 = isinstance(layout, Tiles) and layout.precision == "tf32"
        self.rounded = [quad for writer in writers for quad in writer.quads if tf32]
        """The weights that tensor cores read."""
        self.source = str(source)
