"""How often the default probe runs, and on how many sequences.

Both follow from sizes and never from the clock, so that a run repeats exactly. The times here are estimates
for an LSTM on two cores. Only their ratio to `BUDGET` matters, and `scripts/benchmark.py share` checks it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

FIRST_GAP = 100
BATCH_SIZES = 16, 8, 4
MINUTE, BUDGET = 60.0, 3.5
"""The probes of a run that lasts `MINUTE` seconds may take `BUDGET` seconds."""
WANTED = 5
"""The batch shrinks if the budget would not pay for this many probes."""


class Workload(NamedTuple):
    """`weights` is the count over all cells, `length` that of the probe's longest sequence, and `timesteps`
    the sum of the lengths of the sequences in one training step. `matrices` counts the numbers in one
    sample's matrix states."""

    layers: int
    weights: int
    length: int
    timesteps: int
    matrices: int = 0

    def step_seconds(self) -> float:
        return 1e-3 + self.timesteps * (1.2e-7 * self.layers + 2e-11 * self.weights + 5e-10 * self.matrices)

    def probe_seconds(self, batch_size: int) -> float:
        """With its charts. Most of a narrow cell's time is that of calling torch, whatever the batch."""
        calls, per_sample = (
            9e-5 * self.layers + 5e-10 * self.weights,
            4e-6 * self.layers + 1e-10 * self.weights + 5e-8 * self.matrices,
        )
        charts = 0.03 + 6e-5 * self.layers * min(self.length, 2000)
        return self.length * (calls + batch_size * per_sample) + charts


def default_batch_size(work: Workload) -> int:
    return next((n for n in BATCH_SIZES if WANTED * work.probe_seconds(n) <= BUDGET), BATCH_SIZES[-1])


def first_gap(work: Workload, batch_size: int) -> int:
    """The least multiple of `FIRST_GAP` that keeps to the budget, or that leaves only the first and last."""
    between = max(int(BUDGET / work.probe_seconds(batch_size)) - 2, 0)
    one_too_many = next(itertools.islice(_thinning(FIRST_GAP), between + 1, None))
    return FIRST_GAP * (int(MINUTE / work.step_seconds() / one_too_many) + 1)


def is_probe_step(step: int, every: int | None, gap: int = FIRST_GAP) -> bool:
    """Without `every`, the gap grows to half the steps so far: 0, 100, 200, 300, 400, 600, 900 and so on.

    This keeps the probes' share falling without knowing the run's length.
    """
    if every:
        return step % every == 0
    return next(due for due in _thinning(gap) if due >= step) == step


def _thinning(gap: int) -> Iterator[int]:
    due = 0
    while True:
        yield due
        due += max(due // 2 // gap, 1) * gap
