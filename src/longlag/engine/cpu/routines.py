"""The compiled routines that all kernels share: matrix products, and moving floats by a table."""

from typing import NamedTuple

from longlag.engine.cpu.codegen.target import TILE_ROWS, panel_vectors, target
from longlag.engine.cpu.codegen.threads import take_share
from longlag.engine.cpu.codegen.tiles import panel
from longlag.engine.cpu.codegen.vector import LANES, entry, load, store

TILE_VECTORS = target().tile_vectors
GATHER_CHUNK = 1 << 15


def multiply(
    rows: int,
    a: int,
    a_row: int,
    depth: int,
    b: int,
    c: int,
    c_row: int,
    vectors: int,
    add: int,
    ahead: int,
    ahead_step: int,
) -> None:
    """c = a @ b, or +=, where b is packed panel after panel.

    The memory bus would be idle, so it fetches from `ahead` on: the next step's tape, or else b's next panel.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    while vectors > 0:
        width = panel_vectors(vectors, TILE_VECTORS)
        following = b + depth * width * LANES
        if not ahead_step:
            ahead = following
        step = ahead_step if ahead_step else min(16, width * LANES // tiles + 1)
        panel(width, rows, a, a_row, 1, b, width * LANES, c, c_row, depth, add, ahead, step)
        b, c, vectors, ahead = following, c + width * LANES, vectors - width, ahead + tiles * depth * step


def accumulate(rows: int, a: int, a_row: int, height: int, b: int, b_row: int, c: int, vectors: int) -> None:
    """c += a.T @ b, where c is packed panel after panel."""
    while vectors > 0:
        width = panel_vectors(vectors, TILE_VECTORS)
        panel(width, height, a, 1, a_row, b, b_row, c, width * LANES, rows, 1, c, 0)
        b, c, vectors = b + width * LANES, c + height * width * LANES, vectors - width


class Gather(NamedTuple):
    next_chunk: int
    out: int
    source: int
    indices: int
    size: int
    sources: int
    distance: int


def gather(job: Gather) -> None:
    """out[i] is the sum of source[indices[i]] over several sources that lie `distance` apart."""
    out, source, indices, sources, distance = job.out, job.source, job.indices, job.sources, job.distance
    start = take_share(job) * GATHER_CHUNK
    while start < job.size:
        for i in range(start, min(job.size, start + GATHER_CHUNK)):
            place = source + entry(indices, i)
            total = load(place, 1)
            for other in range(1, sources):
                total = total + load(place + other * distance, 1)
            store(out + i, total)
        start = take_share(job) * GATHER_CHUNK


ROUTINES = [multiply, accumulate, gather]
