"""The time loops that all row plans share. They call a cell's step by its address.

A thread takes its own samples through all steps, and threads that are left over help with its products.
Samples are sorted by length, so those that are still going are always the first rows of a block. A block's
tape starts with a record per sample for its last state, followed by a record per sample and step.
"""

from longlag.engine.cpu.codegen.threads import FLUSH_TO_ZERO, float_mode, set_float_mode, take_share
from longlag.engine.cpu.codegen.vector import call, clear, copy, set_words, word
from longlag.engine.cpu.rows.job import Job

_OUT, _IN = 0, 1


def _open_block(job: Job, share: int, start: int, table: int) -> int:
    """Fill the table with each row's source, result, sample and length, and return the number of rows."""
    rows = min(job.block, (job.batch - share + job.shares - 1) // job.shares - start)
    for r in range(rows):
        sample = (start + r) * job.shares + share
        length = job.time
        if job.lengths:
            sample = word(job.order, sample)
            length = word(job.lengths, sample)
        result = job.result + sample * job.time * job.result_width
        set_words(table, 4 * r, job.source + sample * job.source_batch, result, sample, length)
        if job.result:
            clear(result + length * job.result_width, (job.time - length) * job.result_width)
    return rows


def _move_state(job: Job, sample: int, row: int, inwards: int) -> None:
    for part in range(job.parts):
        width, source = word(job.states, 3 * part), word(job.states, 3 * part + 1)
        if not inwards:
            copy(word(job.states, 3 * part + 2) + sample * width, row, width)
        elif source:
            copy(row, source + sample * width, width)
        else:
            clear(row, width)
        row += width


def _longer(table: int, rows: int, time: int) -> int:
    """How many of the rows are longer than `time`."""
    while rows > 0 and word(table, 4 * rows - 1) <= time:
        rows -= 1
    return rows


def _step(
    job: Job,
    t: int,
    live: int,
    going: int,
    tape: int,
    following: int,
    last: int,
    table: int,
    arriving: int,
    leaving: int,
    kept: int,
) -> None:
    source_at, result_at, work = t * job.source_time, t * job.result_width, table + 16 * job.block
    call(
        job.step, live, going, tape, following, last, table, source_at, result_at, work, job.weights,
        job.tables, job.multiply, word(table, -1), arriving, leaving, kept, job.flag,
    )  # fmt: skip


def _forward_block(job: Job, rows: int, table: int, last: int) -> int:
    """Returns where the next block's tape starts."""
    width, t = job.tape_width, 0
    tape, live = last + rows * width, _longer(table, rows, t)
    for r in range(rows):
        record = (tape if r < live else last) + r * width
        _move_state(job, word(table, 4 * r + 2), record + job.state_at, _IN)
    while live > 0:
        going = _longer(table, live, t + 1)
        following = tape + live * width if job.flag else last + (2 - t % 2) * rows * width
        _step(job, t, live, going, tape, following, last, table, 0, 0, 0)
        tape, live, t = following, going, t + 1
    for r in range(rows):
        _move_state(job, word(table, 4 * r + 2), last + r * width + job.state_at, _OUT)
    return tape if job.flag else last


def _backward_block(job: Job, rows: int, table: int, last: int, sums: int) -> int:
    width, carry = job.tape_width, job.carry_width
    arriving = table + job.block * (16 + job.work_width)
    leaving = arriving + job.block * carry
    kept_end = leaving + job.block * carry + job.kept_rows * job.kept_width
    tape = last + rows * width
    for r in range(rows):
        tape += word(table, 4 * r + 3) * width
        # A short sample joins late, when either buffer may be the one that is read.
        _move_state(job, word(table, 4 * r + 2), arriving + r * carry, _IN)
        _move_state(job, word(table, 4 * r + 2), leaving + r * carry, _IN)
    end, going, waiting = tape, 0, 0
    for t in range(word(table, 3) - 1, -1, -1):
        live = _longer(table, rows, t)
        following, tape, waiting = tape, tape - live * width, waiting + live
        kept = kept_end - waiting * job.kept_width
        _step(job, t, live, going, tape, following, last, table, arriving, leaving, kept)
        arriving, leaving, going = leaving, arriving, live
        # Weight gradients are summed every few steps, while their factors are still in cache.
        if t == 0 or waiting + rows > job.kept_rows:
            call(job.outer, waiting, tape, kept, sums, job.accumulate, word(table, -1))
            waiting = 0
    for r in range(rows):
        _move_state(job, word(table, 4 * r + 2), arriving + r * carry, _OUT)
    return end


def run(job: Job) -> None:
    """What each thread does with a job: forward, or backward if it has sums."""
    mode = float_mode()
    set_float_mode(mode | FLUSH_TO_ZERO)
    share = take_share(job)
    while share < job.shares:
        # The address of the team's board goes in front of the table.
        table, tape = job.scratch + share * job.scratch_share + 16, job.tape + share * job.tape_share
        board = job.boards + share * job.board_size if job.boards else 0
        set_words(table, -1, board)
        sums = job.sums + share * job.sums_share
        if job.sums:
            clear(sums, job.sums_share)
        start = 0
        while start * job.shares + share < job.batch:
            rows = _open_block(job, share, start, table)
            start += rows
            if job.sums:
                tape = _backward_block(job, rows, table, tape, sums)
            else:
                tape = _forward_block(job, rows, table, tape)
        if board:
            call(job.dismiss, board)
        share = take_share(job)
    if job.boards and share < job.shares * word(job.boards, 0):
        call(job.help_out, job.boards + share % job.shares * job.board_size, share // job.shares)
    set_float_mode(mode)


ROUTINES = [run]
