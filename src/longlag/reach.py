"""The search behind `longlag reach`: which runs decide the longest length that one setting can learn."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Trial(NamedTuple):
    """One run. The rate and the seed are as they were typed."""

    length: int
    rate: str
    seed: str


def default_lengths(first: int, last: int) -> list[int]:
    """`first`, then 20, 50, 100, 200 and so on, and `last`."""
    steps = {digit * 10**power for power in range(1, len(str(last))) for digit in (1, 2, 5)}
    return sorted(length for length in {first, last, *steps} if first <= length <= last)


def next_trials(
    lengths: Sequence[int], rates: Sequence[str], seeds: Sequence[str], solved: Mapping[Trial, bool | None]
) -> list[Trial]:
    """The runs that are needed next whatever their outcomes; none once the search has ended.

    `solved` has the runs so far, with None for one that crashed. A length is passed once most seeds solve it
    at one rate, and that rate is tried first at the next. The search ends at a length that no rate passes.
    """
    order = list(rates)
    for length in lengths:
        for rate in order:
            trials = [Trial(length, rate, seed) for seed in seeds]
            outcomes = [solved[trial] for trial in trials if trial in solved]
            wins, losses = outcomes.count(True), outcomes.count(False)
            # A majority of all seeds passes the length, and half of them fail it.
            deciding = min(len(seeds) // 2 + 1 - wins, (len(seeds) + 1) // 2 - losses)
            if deciding > 0 and (untried := [trial for trial in trials if trial not in solved]):
                return untried[:deciding]
            if wins > losses:
                order = [rate, *(other for other in rates if other != rate)]
                break
        else:
            break
    return []
