"""What Python hands to the compiled time loop. Addresses and strides count floats."""

from typing import NamedTuple


class Job(NamedTuple):
    next_share: int
    """Threads take shares of the batch by counting this up."""
    shares: int
    block: int
    """The most samples that go through time together."""
    batch: int
    time: int
    lengths: int
    """A table of the samples' lengths, or 0."""
    order: int
    """A table of the samples from longest to shortest, or 0."""
    step: int
    """The cell's compiled step, and its sum of weight gradients."""
    outer: int
    multiply: int
    accumulate: int
    help_out: int
    dismiss: int
    boards: int
    """One for the team of each share, or 0."""
    board_size: int
    weights: int
    tables: int
    flag: int
    """Forward, whether to keep the tape; backward, whether the input needs a gradient."""
    source: int
    """The input; backward, the output's gradient."""
    source_batch: int
    source_time: int
    result: int
    """The output; backward, the input's gradient."""
    result_width: int
    parts: int
    states: int
    """For each part of the state, a table of its width, where it comes from (or 0), and where it goes."""
    state_at: int
    tape: int
    tape_share: int
    tape_width: int
    scratch: int
    scratch_share: int
    work_width: int
    carry_width: int
    kept_width: int
    kept_rows: int
    sums: int
    sums_share: int


# The arguments of a generated step: how many samples take it and how many go on after it; the tape records
# of this step, the next, and the samples' last; a table of source and result rows, and this step's offsets.
# Only the backward step uses the last four.
STEP = (
    "rows, going, tape, following, last, table, source_at, result_at, work, weights, tables, multiply, "
    "board, arriving, leaving, kept, with_input"
)
OUTER = "rows, tape, kept, sums, accumulate, board"
