"""The longest length that a cell learns at, and the longest that a trained model copes with."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from longlag.report.analyse.configs import LENGTH, RATE, VERSIONS, group_by
from longlag.report.analyse.groups import Group, median, pooled, varying
from longlag.report.analyse.summary import baseline, has_criterion, typical
from longlag.report.text import listed, number

KEPT = 0.9
"""A model copes with a length if it keeps this share of its lead over the model without memory."""


class Attempt(NamedTuple):
    """One length at its `best` rate. `solves` is None where runs without a result could still decide it."""

    length: int
    best: Group
    solves: bool | None


class LengthSeries(NamedTuple):
    """One setting, named by `group`, at rising lengths."""

    group: Group
    attempts: list[Attempt]

    @property
    def longest(self) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts) if attempt.solves), None)

    @property
    def witness(self) -> Attempt:
        """Where its horizon is read: at the longest length that it solves, or else at the shortest tried."""
        return self.longest or self.attempts[0]

    @property
    def beyond(self) -> list[Attempt]:
        shortest = self.longest.length if self.longest else 0
        return [attempt for attempt in self.attempts if attempt.length > shortest]

    @property
    def verdict(self) -> str:
        """The longest length that most seeds solve, which a length without a result never cuts short."""
        length = number(self.longest.length) if self.longest else "none"
        if missing := [number(attempt.length) for attempt in self.beyond if attempt.solves is None]:
            return (
                f"{f'at least {length}' if self.longest else 'unknown'} (no result at {listed(missing, 2)})"
            )
        return length if self.beyond else f"{length} (the longest tried)"


def length_series(groups: Sequence[Group]) -> list[LengthSeries]:
    """Each setting of the tasks that can be solved, over lengths and rates. The longest reach comes first."""
    found = []
    having = (group for group in groups if isinstance(group.config.get(LENGTH), int))
    for task in filter(has_criterion, group_by(having, lambda group: group.task)):
        for cell in group_by(task, lambda group: group.cell):
            values = [_unless_following_length(cell, key) for key in varying(cell) - {LENGTH, RATE}]
            for same in group_by(cell, lambda group: tuple(value[group] for value in values)):  # noqa: B023
                attempts = map(_attempt, group_by(same, lambda group: group.config[LENGTH]))
                found.append(
                    LengthSeries(pooled(same, LENGTH, RATE), sorted(attempts, key=lambda a: a.length))
                )
    return sorted(found, key=_merit)


def swept_lengths(groups: Sequence[Group]) -> list[list[LengthSeries]]:
    """For each problem that some setting tried at several lengths, the series of all its settings."""
    problems = group_by(length_series(groups), lambda series: series.group.problem)
    return [same for same in problems if any(len(series.attempts) > 1 for series in same)]


def scores_by_test_length(group: Group) -> dict[int, list[float]]:
    """The main test metric of each finished run at rising lengths; empty if only one length was tested."""
    scores: dict[int, list[float]] = {}
    pattern = re.compile(rf"test/(?:length_(\d+)/)?{re.escape(group.headline)}")
    for run in group.finished:
        own = {
            int(found[1]) if found[1] else group.config.get(LENGTH): value
            for key, value in sorted(run.metrics.items(), key=lambda item: -len(item[0]))
            if (found := pattern.fullmatch(key))
        }
        for length, value in own.items():
            if isinstance(length, int):
                scores.setdefault(length, []).append(value)
    return dict(sorted(scores.items())) if len(scores) > 1 else {}


def generalisation(groups: Sequence[Group]) -> str | None:
    """A few sentences on how the groups of one problem do at lengths beyond that of their training."""
    trained = groups[0].config.get(LENGTH, 0)
    scores = {group: found for group in groups if trained in (found := scores_by_test_length(group))}
    scores = {group: found for group, found in scores.items() if max(found) > trained}
    if not scores:
        return None
    metric = next(iter(scores)).headline
    verdicts = {group: _copes(group, found) for group, found in scores.items()}
    parts = []
    for same in group_by(sorted(scores, key=lambda group: -verdicts[group][0]), lambda g: verdicts[g][1]):
        ends = [f"{group.setting} ({_from_to(scores[group], group.config[LENGTH])})" for group in same]
        parts.append(f"{verdicts[same[0]][1]}: {listed(ends, 8)}.")
    return (
        f"{' '.join(parts)} The figures are the median test {metric}. To hold is to keep {KEPT:.0%} of the "
        "lead that the training length shows over a model without memory."
    )


def _copes(group: Group, scores: dict[int, list[float]]) -> tuple[float, str]:
    """A key that sorts the better first, and the verdict."""
    trained, chance = group.config[LENGTH], baseline(group, group.headline)
    lead = median(scores[trained]) - chance
    if math.isnan(lead):
        return -2, "With no baseline to judge by"
    loss, memoryless = (
        median(run.metrics.get("test/loss", math.nan) for run in group.finished),
        baseline(group),
    )
    if not lead or not (group.solves or loss < memoryless - (1 - KEPT) * abs(memoryless)):
        return -1, "Has learnt too little at the training length"
    held = trained
    for length in (length for length in scores if length > trained):
        # A score that is not finite counts against the length, where a median would skip it.
        if 2 * sum((value - chance) / lead >= KEPT for value in scores[length]) <= len(scores[length]):
            return held, f"Holds up to {number(held)}" if held > trained else f"Falls by {number(length)}"
        held = length
    return held + 1, f"Holds up to {number(held)}, the longest tested"


def _from_to(scores: dict[int, list[float]], trained: int) -> str:
    return ", ".join(f"{number(median(scores[n]))} at {number(n)}" for n in (trained, max(scores)))


def _merit(series: LengthSeries) -> tuple[float, float]:
    longest = series.longest
    return (-longest.length, typical(longest.best, "solved_at_step")) if longest else (0, 0)


def _attempt(rates: list[Group]) -> Attempt:
    best = min(rates, key=lambda group: (not group.ended, group.rank))
    verdicts = {group.solves for group in rates}
    return Attempt(
        best.config[LENGTH], best, True if True in verdicts else None if None in verdicts else False
    )


def _unless_following_length(groups: Sequence[Group], key: str) -> dict[Group, Any]:
    """Each group's value of `key`, but one mark for values that suit each length, as `cell.chrono` does."""
    values = {group: group.config.get(key) for group in groups}
    pairs = {(group.config[LENGTH], value) for group, value in values.items()}
    lengths = {length for length, _ in pairs}
    if key in VERSIONS:
        return values
    if len(pairs) == len(lengths):
        return dict.fromkeys(groups, ...)
    tied = {pair for pair in pairs if pair[1] in lengths}
    if len(tied) > 1 and all(length == value for length, value in tied):
        return {group: ... if value in lengths else value for group, value in values.items()}
    return values
