"""What Python hands to the compiled loop over samples and chunks. Addresses and strides count floats."""

from typing import NamedTuple

# A recurrence stores its state at every this many steps. The backward pass computes the others again.
SPAN = 16


class Job(NamedTuple):
    next_share: int
    """Threads take shares of the batch by counting this up."""
    shares: int
    batch: int
    time: int
    chunk: int
    """The most steps that go through the stages together."""
    lengths: int
    """A table of the samples' lengths, or 0."""
    order: int
    """A table of the samples from longest to shortest, or 0."""
    enter: int
    """The generated routines: they take a sample's state in, run a chunk, and give the state out."""
    step: int
    leave: int
    multiply: int
    accumulate: int
    weights: int
    tables: int
    flag: int
    """Forward, whether to keep the tape; backward, whether the input needs a gradient."""
    x: int
    x_batch: int
    x_time: int
    d_y: int
    d_y_batch: int
    d_y_time: int
    result: int
    """The output; backward, the input's gradient, or 0."""
    result_width: int
    states: int
    """For each part of the state, a table of where it comes from (or 0) and where it goes."""
    tape: int
    tape_chunk: int
    scratch: int
    scratch_share: int
    sums: int
    sums_share: int
