"""Chooses a kernel's shape from the sizes at hand, by an estimate of the cycles that a step takes."""

import contextlib

from longlag.engine.emit.text import Source
from longlag.engine.emit.weights import Packer
from longlag.engine.gpu.rows.narrow import Narrow
from longlag.engine.gpu.rows.program import Layout, writer_for
from longlag.engine.gpu.rows.wide.tiling import BLOCK, Tiles
from longlag.engine.graph import Unsupported, ancestors
from longlag.engine.plan.rows.plan import Plan

# Kernels are unrolled. Beyond these, for one thread, they take too long to compile and gain too little.
_MOST_WEIGHTS, _MOST_SLOTS = 640, 8
# The part of a multiprocessor's first-level cache that weights can count on.
_CACHE_BYTES = 180_000
# What a stage costs besides its arithmetic: among threads, among programs, and for Python to launch it.
_BARRIER, _EXCHANGE, _LAUNCH = 200, 1500, 14_000


def layouts(plan: Plan, batch: int, multiprocessors: int, precision: str) -> list[Layout]:
    """The layouts to try: the best, then the best of the other kind."""
    width = max(node.width for step in (plan.forward, plan.backward) for node in ancestors(step.roots()))
    counts = sorted({-(-width // (BLOCK * blocks)) for blocks in (1, 2, 3, 4, 6, 8)})
    candidates: list[Layout] = [Narrow(warps) for warps in (1, 2, 4, 8, 16, 32)]
    candidates += [Tiles(samples, programs, precision) for programs in counts for samples in (8, 16, 32)]
    costs = {}
    for layout in (layout for layout in candidates if layout.slots(width) <= _MOST_SLOTS):
        with contextlib.suppress(Unsupported):
            costs[layout] = sum(cycles(layout, plan, back, batch, multiprocessors) for back in (False, True))
    if not costs:
        raise Unsupported(f"at a width of {width} it does not fit a GPU kernel")
    best, *rest = sorted(costs, key=costs.__getitem__)
    return [best, *[layout for layout in rest if type(layout) is not type(best)][:1]]


def cycles(layout: Layout, plan: Plan, backward: bool, batch: int, multiprocessors: int) -> float:
    """For one step of the whole batch."""
    writer = writer_for(layout, plan, backward, Source(), Packer())
    weights, stages = writer.thread_weights(), [stage.mixed for stage in writer.stages[1:]]
    if weights > _MOST_WEIGHTS:
        raise Unsupported("it has too many weights for this layout")
    parts = [
        p for s in stages for p in (layout.groups(s) if isinstance(layout, Narrow) else layout.splits(s))
    ]
    elementwise = 4 * sum(layout.slots(node.width) for node in writer.nodes) * max(1, layout.warps / 4)
    busy = sum(part.cycles() for part in parts) + elementwise
    # A warp reads a weight a cycle from the first-level cache, and the second takes four times as long.
    streamed = max(0, weights - writer.registers()) * layout.warps
    streamed *= 4 if 128 * streamed > _CACHE_BYTES else 1
    if isinstance(layout, Narrow):
        # Programs on one multiprocessor share its time, but wait together.
        together = max(1, 2048 // (layout.warps * min(255, 255 - writer.registers() + weights)))
        programs = -(-batch // multiprocessors)
        sharing = max(1, min(1, layout.warps / 4) * programs, programs / together)
        return sharing * busy + programs * streamed + -(-programs // together) * _BARRIER * len(stages)
    tiles, busy = -(-batch // layout.samples), busy + _EXCHANGE * len(stages) + streamed * layout.samples / 8
    device = -(-tiles * layout.programs // multiprocessors) * (busy + 4 * weights * layout.warps)
    # The card works while Python launches, and the slower of the two sets the pace.
    return max(device, _LAUNCH * len(stages)) + device / 10
