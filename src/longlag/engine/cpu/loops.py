"""The time loops and matrix products that all cells share. They call a cell's step by its address.

A thread takes its own samples through all steps, so threads never wait for each other. Samples are sorted by
length, so those that are still going are always the first rows of a block. A block's tape starts with a
record per sample for its last state, followed by a record per sample and step.
"""

import inspect
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils

from longlag.engine.cpu import simd
from longlag.engine.cpu.compiler import OPTIONS
from longlag.engine.cpu.job import GATHER_CHUNK, Job
from longlag.engine.cpu.target import TILE_ROWS, panel_vectors, target
from longlag.engine.cpu.tiles import panel
from longlag.engine.cpu.vector import WORD, builtin, call, load, pointer, set_word, store, word

LANES, TILE_VECTORS = target().lanes, target().tile_vectors
_X86 = target().triple.startswith("x86")
# Subnormal numbers are many times slower, and a vanishing gradient is full of them.
_FLUSH_TO_ZERO = 0x8040 if _X86 else 1 << 24
_OUT, _IN = 0, 1
_JOB = types.NamedUniTuple(types.int64, len(Job._fields), Job)


def _inner(function: Any) -> Any:
    """Compile once, for integers and jobs, and without the wrappers that Python would call."""
    kinds = tuple(_JOB if name == "job" else types.int64 for name in inspect.signature(function).parameters)
    options: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return njit(kinds, **options)(function)


_panel_vectors = _inner(panel_vectors)


@builtin(lambda _: _JOB, types.Integer)
def _read_job(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()))


@builtin(lambda _: types.int64, types.Integer)
def _take_share(builder: Any, _: Any, address: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, WORD.as_pointer()), WORD(1), "monotonic")


@builtin(lambda _: types.int64, types.Integer)
def _index(builder: Any, _: Any, address: Any) -> Any:
    return builder.sext(builder.load(pointer(builder, address, simd.INT)), WORD)


@builtin(lambda: types.int64)
def _float_mode(builder: Any, _: Any) -> Any:
    if not _X86:
        return simd.call(builder, "llvm.aarch64.get.fpcr", WORD, [])
    slot = cgutils.alloca_once(builder, simd.INT)
    simd.call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [builder.bitcast(slot, cgutils.voidptr_t)])
    return builder.zext(builder.load(slot), WORD)


@builtin(lambda _: types.none, types.Integer)
def _set_float_mode(builder: Any, none: Any, mode: Any) -> Any:
    if _X86:
        slot = cgutils.alloca_once_value(builder, builder.trunc(mode, simd.INT))
        simd.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [builder.bitcast(slot, cgutils.voidptr_t)])
    else:
        simd.call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), [mode])
    return none(None)


@builtin(lambda *_: types.none, *[types.Integer] * 3)
def _copy(builder: Any, none: Any, to: Any, source: Any, count: Any) -> Any:
    """Copy floats, or write zeros if `source` is 0."""
    place, size = pointer(builder, to, ir.IntType(8)), builder.shl(count, WORD(2))
    with builder.if_else(builder.icmp_signed("==", source, WORD(0))) as (absent, present):
        with absent:
            cgutils.memset(builder, place, size, 0)
        with present:
            cgutils.raw_memcpy(builder, place, pointer(builder, source, ir.IntType(8)), size, 1)
    return none(None)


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
        width = _panel_vectors(vectors, TILE_VECTORS)
        following = b + depth * width * LANES
        if not ahead_step:
            ahead = following
        step = ahead_step if ahead_step else min(16, width * LANES // tiles + 1)
        panel(width, rows, a, a_row, 1, b, width * LANES, c, c_row, depth, add, ahead, step)
        b, c, vectors, ahead = following, c + width * LANES, vectors - width, ahead + tiles * depth * step


def accumulate(rows: int, a: int, a_row: int, height: int, b: int, b_row: int, c: int, vectors: int) -> None:
    """c += a.T @ b, where c is packed panel after panel."""
    while vectors > 0:
        width = _panel_vectors(vectors, TILE_VECTORS)
        panel(width, height, a, 1, a_row, b, b_row, c, width * LANES, rows, 1, c, 0)
        b, c, vectors = b + width * LANES, c + height * width * LANES, vectors - width


@_inner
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
        set_word(table, 4 * r, job.source + sample * job.source_batch)
        set_word(table, 4 * r + 1, result)
        set_word(table, 4 * r + 2, sample)
        set_word(table, 4 * r + 3, length)
        if job.result:
            _copy(result + length * job.result_width, 0, (job.time - length) * job.result_width)
    return rows


@_inner
def _move_state(job: Job, sample: int, row: int, inwards: int) -> None:
    for part in range(job.parts):
        width, source = word(job.states, 3 * part), word(job.states, 3 * part + 1)
        if inwards:
            _copy(row, source + sample * width if source else 0, width)
        else:
            _copy(word(job.states, 3 * part + 2) + sample * width, row, width)
        row += width


@_inner
def _longer(table: int, rows: int, time: int) -> int:
    """How many of the rows are longer than `time`."""
    while rows > 0 and word(table, 4 * rows - 1) <= time:
        rows -= 1
    return rows


@_inner
def _step_arguments(
    job: Job, t: int, live: int, going: int, tape: int, following: int, last: int, table: int
) -> Any:
    source_at, result_at, work = t * job.source_time, t * job.result_width, table + 16 * job.block
    return live, going, tape, following, last, table, source_at, result_at, work, job.weights, job.multiply


@_inner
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
        call(job.step, _step_arguments(job, t, live, going, tape, following, last, table))
        tape, live, t = following, going, t + 1
    for r in range(rows):
        _move_state(job, word(table, 4 * r + 2), last + r * width + job.state_at, _OUT)
    return tape if job.flag else last


@_inner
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
        shared = _step_arguments(job, t, live, going, tape, following, last, table)
        call(job.step, shared + (arriving, leaving, kept, job.flag))  # noqa: RUF005
        arriving, leaving, going = leaving, arriving, live
        # Weight gradients are summed every few steps, while their factors are still in cache.
        if t == 0 or waiting + rows > job.kept_rows:
            call(job.outer, (waiting, tape, kept, sums, job.accumulate))
            waiting = 0
    for r in range(rows):
        _move_state(job, word(table, 4 * r + 2), arriving + r * carry, _OUT)
    return end


def run(address: int) -> None:
    """What each thread does with the job at an address: forward, or backward if it has sums."""
    job, mode = _read_job(address), _float_mode()
    _set_float_mode(mode | _FLUSH_TO_ZERO)
    share = _take_share(address)
    while share < job.shares:
        table, tape = job.scratch + share * job.scratch_share, job.tape + share * job.tape_share
        sums = job.sums + share * job.sums_share
        if job.sums:
            _copy(sums, 0, job.sums_share)
        start = 0
        while start * job.shares + share < job.batch:
            rows = _open_block(job, share, start, table)
            start += rows
            if job.sums:
                tape = _backward_block(job, rows, table, tape, sums)
            else:
                tape = _forward_block(job, rows, table, tape)
        share = _take_share(address)
    _set_float_mode(mode)


def gather(address: int) -> None:
    """out[i] is the sum of source[index[i]] over several sources. The arguments are those of `Gather`."""
    job = address // 4
    out, source, index, size = word(job, 1), word(job, 2), word(job, 3), word(job, 4)
    sources, distance = word(job, 5), word(job, 6)
    start = _take_share(address) * GATHER_CHUNK
    while start < size:
        for i in range(start, min(size, start + GATHER_CHUNK)):
            place = source + _index(index + i)
            total = load(place, 1)
            for other in range(1, sources):
                total = total + load(place + other * distance, 1)
            store(out + i, total)
        start = _take_share(address) * GATHER_CHUNK


ROUTINES = [multiply, accumulate, run, gather]
