"""The loop over samples and chunks that all staged plans share. Threads never wait for each other."""

from longlag.engine.cpu.codegen.threads import FLUSH_TO_ZERO, float_mode, set_float_mode, take_share
from longlag.engine.cpu.codegen.vector import call, clear, word
from longlag.engine.cpu.stages.job import Job


def _run_sample(job: Job, share: int, sample: int) -> None:
    """Forward, or from the last chunk to the first if the job has sums."""
    length = word(job.lengths, sample) if job.lengths else job.time
    fixed, sums = job.scratch + share * job.scratch_share, job.sums + share * job.sums_share
    result = job.result + sample * job.time * job.result_width
    chunks, most = (length + job.chunk - 1) // job.chunk, (job.time + job.chunk - 1) // job.chunk
    call(job.enter, job, fixed, sample)
    for turn in range(chunks):
        index = chunks - 1 - turn if job.sums else turn
        start = index * job.chunk
        tape = job.tape + (sample * most + index if job.sums or job.flag else share) * job.tape_chunk
        x = job.x + sample * job.x_batch + start * job.x_time
        d_y = job.d_y + sample * job.d_y_batch + start * job.d_y_time
        steps = min(job.chunk, length - start)
        call(job.step, job, fixed, tape, sums, steps, x, d_y, result + start * job.result_width)
    call(job.leave, job, fixed, sample)
    if job.result:
        clear(result + length * job.result_width, (job.time - length) * job.result_width)


def run(job: Job) -> None:
    mode = float_mode()
    set_float_mode(mode | FLUSH_TO_ZERO)
    share = take_share(job)
    while share < job.shares:
        if job.sums:
            clear(job.sums + share * job.sums_share, job.sums_share)
        for rank in range(share, job.batch, job.shares):
            _run_sample(job, share, word(job.order, rank) if job.order else rank)
        share = take_share(job)
    set_float_mode(mode)


ROUTINES = [run]
