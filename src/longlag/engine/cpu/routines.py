"""The compiled routines that all kernels share: matrix products, and moving floats by a table.

A product's columns can be shared out among a team of threads. Its leader posts the arguments on a board and
marks a part as open for each helper. It does its own part, then any that is still open, and waits only for
those that a helper has begun. So a helper without a core delays nothing, and who does a part changes no bit.
"""

from typing import NamedTuple

from longlag.engine.cpu.codegen.target import TILE_ROWS, panel_vectors, target
from longlag.engine.cpu.codegen.threads import peek, publish, swap_if, take_share, wait
from longlag.engine.cpu.codegen.tiles import panel
from longlag.engine.cpu.codegen.vector import LANES, entry, load, set_words, store, word

TILE_VECTORS = target().tile_vectors
GATHER_CHUNK = 1 << 15
# A board has the size of the team, the posted product, whether it is dismissed, and a line for each member.
BOARD_HEAD, BOARD_LINE = 64, 32
_POSTED, _DISMISSED = 2, 32
_DONE, _OPEN, _BEGUN = 0, 1, 2
# A product with fewer multiply-adds of vectors than this is over before a helper has heard of it.
_WORTH_SHARING = 2048


def _product(
    part: int,
    parts: int,
    rows: int,
    a: int,
    a_row: int,
    a_step: int,
    depth: int,
    stretch: int,
    b: int,
    b_row: int,
    c: int,
    c_row: int,
    vectors: int,
    add: int,
    ahead: int,
    ahead_step: int,
) -> None:
    """One part of the panels of c = a @ b, or +=.

    A row distance of 0 says that b, or c, is packed panel after panel. A packed b is cut into stretches of
    depth, each with panels of its own. The memory bus would be idle, so it fetches from `ahead` on: the next
    step's tape, or else b's next panel.
    """
    tiles, panels = (rows + TILE_ROWS - 1) // TILE_ROWS, (vectors + TILE_VECTORS - 1) // TILE_VECTORS
    first, end = part * panels // parts, (part + 1) * panels // parts
    for start in range(0, depth, stretch):
        length, adding = min(stretch, depth - start), add or start
        a_at, b_at, c_at, left = a + start * a_step, b + start * vectors * LANES, c, vectors
        for index in range(end):
            width = panel_vectors(left, TILE_VECTORS)
            floats = width * LANES
            following = b_at + (floats if b_row else length * floats)
            step = ahead_step if ahead_step or b_row else min(16, floats // tiles + 1)
            if not ahead_step:
                ahead = following
            if index >= first:
                b_step, c_step = b_row if b_row else floats, c_row if c_row else floats
                panel(
                    width, rows, a_at, a_row, a_step, b_at, b_step, c_at, c_step, length, adding, ahead, step
                )
            b_at, c_at = following, c_at + (floats if c_row else rows * floats)
            left, ahead = left - width, ahead + tiles * length * step
        ahead_step = 0


def do_part(board: int, part: int) -> None:
    """Do a part of the posted product, unless another thread has begun it."""
    line, p = board + BOARD_HEAD + part * BOARD_LINE, board + _POSTED
    if peek(line) == _OPEN and swap_if(line, _OPEN, _BEGUN):
        _product(
            part, word(board, 0), word(p, 0), word(p, 1), word(p, 2), word(p, 3), word(p, 4), word(p, 5),
            word(p, 6), word(p, 7), word(p, 8), word(p, 9), word(p, 10), word(p, 11), 0, 0,
        )  # fmt: skip
        publish(line, _DONE)


def _lead(
    board: int,
    rows: int,
    a: int,
    a_row: int,
    a_step: int,
    depth: int,
    stretch: int,
    b: int,
    b_row: int,
    c: int,
    c_row: int,
    vectors: int,
    add: int,
    ahead: int,
    ahead_step: int,
) -> None:
    if not board or max(rows, TILE_ROWS) * depth * vectors < TILE_ROWS * _WORTH_SHARING:
        _product(
            0, 1, rows, a, a_row, a_step, depth, stretch, b, b_row, c, c_row, vectors, add, ahead, ahead_step
        )
    else:
        members = word(board, 0)
        set_words(
            board + _POSTED, 0, rows, a, a_row, a_step, depth, stretch, b, b_row, c, c_row, vectors, add
        )
        for part in range(members):
            publish(board + BOARD_HEAD + part * BOARD_LINE, _OPEN)
        for part in range(members):
            do_part(board, part)
        for part in range(members):
            turn = 0
            while peek(board + BOARD_HEAD + part * BOARD_LINE) != _DONE:
                wait(turn)
                turn += 1


def help_out(board: int, part: int) -> None:
    """Do this part of each product that is posted, until the team is dismissed."""
    turn = 0
    while not peek(board + _DISMISSED):
        do_part(board, part)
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
    _lead(board, rows, a, a_row, 1, depth, stretch, b, 0, c, c_row, vectors, add, ahead, ahead_step)


def accumulate(
    board: int, rows: int, a: int, a_row: int, height: int, b: int, b_row: int, c: int, vectors: int
) -> None:
    """c += a.T @ b, where c is packed panel after panel."""
    _lead(board, height, a, 1, a_row, rows, max(rows, 1), b, b_row, c, 0, vectors, 1, 0, 0)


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


ROUTINES = [multiply, accumulate, do_part, help_out, dismiss, gather]
