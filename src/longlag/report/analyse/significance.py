"""Whether two groups differ by more than their seeds do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from longlag.report.analyse.configs import group_by
from longlag.report.analyse.groups import Group
from longlag.report.read.run import Run
from longlag.report.text import counted, listed

LEVEL = 0.05
"""The most that a whole report risks of calling some difference significant where there is none."""
SOLVING = "steps to solve"
_POWER = 0.8
_NEVER = 1e15  # later than any step, and unlike infinity it cancels where neither run solves the task


class Comparison(NamedTuple):
    """On how many of the `seeds` that both groups have `first` is `lower` or `higher` in `measure`."""

    first: Group
    second: Group
    measure: str
    seeds: int
    lower: int
    higher: int
    p: float
    significant: bool
    enough: int | None
    """The seeds that would make a difference like this one significant; None if it is, or there is none."""


def pair_level(groups: Sequence[Group]) -> float:
    """`LEVEL`, divided among all pairs of groups that share a problem.

    Pairs that are never shown count too, because the best rate and the best cell are picked from them.
    """
    problems = group_by((group for group in groups if group.ended), lambda group: group.problem)
    return LEVEL / max(sum(math.comb(len(same), 2) for same in problems), 1)


def compare(first: Group, second: Group, level: float) -> Comparison:
    """Wilcoxon's exact signed-rank test, paired by seed. It assumes no shape of the outcomes.

    It tests the steps to solve the task if some run solves it, and else the main test metric.
    """
    ours, theirs = ({run.seed: run for run in group.ended} for group in (first, second))
    pairs = [(run, theirs[seed]) for seed, run in ours.items() if seed in theirs]
    solving = any(run.solved for pair in pairs for run in pair)
    metric = first.headline

    def score(run: Run) -> float:
        if solving:
            return run.number("solved_at_step") if run.solved else _NEVER
        return run.metrics.get(f"test/{metric}", math.nan) if run.status == "finished" else math.nan

    gaps = np.array([score(one) - score(other) for one, other in pairs])
    gaps = gaps[~np.isnan(gaps)]
    untied = gaps[gaps != 0]
    p = float(stats.wilcoxon(untied, method="exact").pvalue) if len(untied) else 1.0
    enough = _enough(untied, len(gaps), level) if len(untied) and p > level else None
    signs = int((gaps < 0).sum()), int((gaps > 0).sum())
    measure = SOLVING if solving else f"test {metric}"
    return Comparison(first, second, measure, len(gaps), *signs, p, p <= level, enough)


def sentences(comparisons: Sequence[Comparison]) -> list[str]:
    """What the comparisons of one group with some others show."""
    if not comparisons:
        return []
    name, lines = comparisons[0].first.setting, []
    for same in group_by((found for found in comparisons if found.significant), _relation):
        others = listed([f"{found.second.setting} (p = {found.p:.2g})" for found in same])
        lines.append(f"Significant, paired by seed: {name} {_relation(same[0])} {others}.")
    if undecided := sorted((found for found in comparisons if found.enough), key=lambda c: c.enough or 0):
        needs = group_by(undecided, lambda found: _count(found.enough))
        enough = f"{_count(undecided[0].enough)} would be enough"
        if needs[1:]:
            more = [f"{_count(same[0].enough)} for {_others(same)}" for same in needs[1:3]]
            more += ["more for the rest"] if needs[3:] else []
            enough += f" for {_others(needs[0])}; {'; '.join(more)}"
        seeds = max(found.seeds for found in undecided)
        lines.append(
            f"{counted(seeds, 'seed')} {'is' if seeds == 1 else 'are'} too few to tell {name} from "
            f"{_others(undecided)}. If the seeds go on like these, {enough}."
        )
    rest = [found for found in comparisons if not found.significant and not found.enough]
    for tied in group_by((found for found in rest if found.seeds), lambda found: found.measure):
        lines.append(f"{name} ties with {_others(tied)} in {tied[0].measure} on every seed.")
    if unpaired := [found for found in rest if not found.seeds]:
        lines.append(f"{name} has no seed with a result in common with {_others(unpaired)}, so no test.")
    return lines


def _count(seeds: int | None) -> str:
    return "over 1,000" if (seeds or 0) > 1000 else str(seeds)


def _others(comparisons: Sequence[Comparison]) -> str:
    return listed([found.second.setting for found in comparisons])


def _relation(found: Comparison) -> str:
    lower = found.lower > found.higher
    if found.measure == SOLVING:
        return f"solves it {'sooner or more' if lower else 'later or less'} often than"
    return f"has a {'lower' if lower else 'higher'} {found.measure} than"


def _enough(untied: np.ndarray, seeds: int, level: float) -> int:
    needed = math.log2(2 / level)  # n seeds that all agree give p = 2 / 2**n
    if abs(np.sign(untied).sum()) < len(untied):
        # Noether's (1987) sample size for this test, from the chance that two differences sum to over zero.
        sums = np.add.outer(untied, untied)[np.triu_indices(len(untied))]
        edge = max(abs(np.sign(sums).mean()) / 2, 0.01)
        needed = max(needed, (stats.norm.isf(level / 2) + stats.norm.ppf(_POWER)) ** 2 / (3 * edge**2))
    return max(math.ceil(math.ceil(needed) * seeds / len(untied)), seeds + 1)
