"""The compiled routines that all kernels share: matrix products, and moving floats by a table.

A product's columns can be shared out among a team of threads. Its leader posts the arguments on a board and
marks a part as open for each helper. It does its own part, then any that is still open, and waits only for
those that a helper has begun. So a helper without a core delays nothing, and who does a part changes no bit.
"""

from typing import NamedTuple

from longlag.engine.cpu.codegen.target import TILE_ROWS, panel_vectors, target
from longlag.engine.cpu.codegen.threads import peek, publish, swap_if, take_share, wait
from longlag.engine.cpu.codegen.tiles import panel
from longlag.engine.cpu.codegen.vector import LANES, entry, load, record, set_words, store, word

TILE_VECTORS = target().tile_vectors
GATHER_CHUNK = 1 << 15
# A board has the size of the team, the posted product, whether it is dismissed, and a line for each member.
BOARD_HEAD, BOARD_LINE = 64, 32
_POSTED, _DISMISSED = 1, 32
_DONE, _OPEN, _BEGUN = 0, 1, 2
# A product with fewer multiply-adds of vectors than this is over before a helper has heard of it.
_WORTH_SHARING = 2048


class Product(NamedTuple):
    """c = a @ b, or +=. A row distance of 0 says that b, or c, is packed panel after panel."""

    rows: int
    a: int
    a_row: int
    a_step: int
    depth: int
    stretch: int
    """A packed b is cut into stretches of this depth, each with panels of its own."""
    b: int
    b_row: int
    c: int
    c_row: int
    vectors: int
    add: int
    ahead: int
    ahead_step: int


def _product(p: Product, part: int, parts: int) -> None:
    """One part of the panels of a product.

    The memory bus would be idle, so it fetches from `ahead` on: the next step's tape, or else b's next panel.
    """
    rows, b_row, c_row, ahead, ahead_step = p.rows, p.b_row, p.c_row, p.ahead, p.ahead_step
    tiles, panels = (rows + TILE_ROWS - 1) // TILE_ROWS, (p.vectors + TILE_VECTORS - 1) // TILE_VECTORS
    first, end = part * panels // parts, (part + 1) * panels // parts
    for start in range(0, p.depth, p.stretch):
        depth, add = min(p.stretch, p.depth - start), p.add or start
        a, b, c, vectors = p.a + start * p.a_step, p.b + start * p.vectors * LANES, p.c, p.vectors
        for index in range(end):
            width = panel_vectors(vectors, TILE_VECTORS)
            floats = width * LANES
            following = b + (floats if b_row else depth * floats)
            step = ahead_step if ahead_step or b_row else min(16, floats // tiles + 1)
            if not ahead_step:
                ahead = following
            if index >= first:
                b_step, c_step = b_row if b_row else floats, c_row if c_row else floats
                panel(width, rows, a, p.a_row, p.a_step, b, b_step, c, c_step, depth, add, ahead, step)
            b, c = following, c + (floats if c_row else rows * floats)
            vectors, ahead = vectors - width, ahead + tiles * depth * step
        ahead_step = 0


def _do_part(board: int, part: int) -> None:
    """Do a part of the posted product, unless another thread has begun it."""
    line = board + BOARD_HEAD + part * BOARD_LINE
    if peek(line) == _OPEN and swap_if(line, _OPEN, _BEGUN):
        _product(word(board, _POSTED), part, word(board, 0))
        publish(line, _DONE)


def _lead(board: int, p: Product) -> None:
    if not board or max(p.rows, TILE_ROWS) * p.depth * p.vectors < TILE_ROWS * _WORTH_SHARING:
        _product(p, 0, 1)
    else:
        members = word(board, 0)
        set_words(board, _POSTED, p)
        for part in range(members):
            publish(board + BOARD_HEAD + part * BOARD_LINE, _OPEN)
        for part in range(members):
            _do_part(board, part)
        for part in range(members):
            turn = 0
            while peek(board + BOARD_HEAD + part * BOARD_LINE) != _DONE:
                wait(turn)
                turn += 1


def help_out(board: int, part: int) -> None:
    """Do this part of each product that is posted, until the team is dismissed."""
    turn = 0
    while not peek(board + _DISMISSED):
        _do_part(board, part)
        wait(turn)
        turn += 1


def dismiss(board: int) -> None:
    publish(board + _DISMISSED, 1)


def multiply(
    board: int,
    rows: int,
    a: int,
    a_row: int,
    depth: int,
    stretch: int,
    b: int,
    c: int,
    c_row: int,
    vectors: int,
    add: int,
    ahead: int,
    ahead_step: int,
) -> None:
    """c = a @ b, or +=, where b is packed panel after panel. `board` is 0 for a thread without a team."""
    ahead_step = 0 if board else ahead_step
    _lead(board, record(rows, a, a_row, 1, depth, stretch, b, 0, c, c_row, vectors, add, ahead, ahead_step))


def accumulate(
    board: int, rows: int, a: int, a_row: int, height: int, b: int, b_row: int, c: int, vectors: int
) -> None:
    """c += a.T @ b, where c is packed panel after panel."""
    _lead(board, record(height, a, 1, a_row, rows, max(rows, 1), b, b_row, c, 0, vectors, 1, 0, 0))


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


ROUTINES = [multiply, accumulate, help_out, dismiss, gather]
