"""Chooses a kernel's shape from the sizes at hand, and writes its source."""

from dataclasses import dataclass

from longlag.engine.gpu.rows import Rows, RowsWriter
from longlag.engine.gpu.tiles import Tiles, TilesWriter
from longlag.engine.gpu.writer import HEADER, power_of_two
from longlag.engine.graph import ancestors
from longlag.engine.plan import Plan
from longlag.engine.text import Source
from longlag.engine.weights import Packer

Layout = Rows | Tiles
# What fits a multiprocessor's registers and first-level cache together.
_MOST_ROW_WEIGHTS = 80_000


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int


def layouts(plan: Plan, batch: int, card: Card, precision: str) -> list[Layout]:
    """The layouts to try, best first. The last one has no programs that wait for each other."""
    products = [node for node in ancestors(plan.forward.roots()) if node.op == "product"]
    weights = sum(power_of_two(node.width) * arg.width for node in products for arg in node.args)
    width = max(node.width for node in ancestors(plan.forward.roots()))
    if weights <= _MOST_ROW_WEIGHTS:
        return [Rows(warps=4 if weights <= 8192 else 8)]
    floats = card.shared_bytes // 5
    for samples, columns, warps in ((16, 16, 2), (32, 16, 4), (32, 32, 4), (64, 32, 4), (64, 64, 4)):
        programs = -(-width // max(columns, power_of_two(-(-width // card.multiprocessors))))
        if programs * -(-batch // samples) <= card.multiprocessors:
            break
    return [
        Tiles(warps, samples, programs, precision, shared_floats=floats),
        Tiles(8, 16, 1, precision, stages=1, shared_floats=floats),
    ]


class Program:
    """The source of a plan in one layout, and the memory that it expects."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.layout, self.weights, self.matrices, source = layout, Packer(), Packer(), Source()
        source(*HEADER)
        self.work_widths = []
        for backward in (False, True):
            kind = RowsWriter if isinstance(layout, Rows) else TilesWriter
            writer = kind(plan, backward, source, self.weights, self.matrices)
            writer.layout = layout
            writer.write_kernel()
            self.work_widths.append(writer.work_width)
        source("", "", "INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)")
        source(
            *(
                f"{name}_WORK = tl.constexpr({width})"
                for name, width in zip(("FORWARD", "BACKWARD"), self.work_widths, strict=True)
            )
        )
        self.source = str(source)
