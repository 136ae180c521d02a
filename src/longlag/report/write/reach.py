"""The ranking by reach: each setting's longest solved length, beside how far its gradient goes."""

from collections.abc import Sequence

from longlag.report.analyse.configs import RATE, as_typed, group_by
from longlag.report.analyse.groups import Group
from longlag.report.analyse.lengths import LengthSeries, length_series
from longlag.report.analyse.summary import horizon, typical
from longlag.report.text import ABSENT, number

HEADINGS = (
    "group",
    "reach",
    "rate",
    "solved",
    "steps to solve",
    "fails at",
    "horizon before",
    "horizon after",
)
LEGEND = (
    "Reach is the longest length that most seeds solve. The horizon is the longest lag at which a thousandth "
    "of the gradient arrives, before and after training at that length, or at the shortest if none is "
    "solved. A + means that the sequence ended first."
)


def reach_tables(groups: Sequence[Group]) -> dict[str, list[list[str]]]:
    """For each problem by name, a row of `HEADINGS` for each setting."""
    problems = group_by(length_series(groups), lambda series: series.group.problem)
    return {same[0].group.title: list(map(_row, same)) for same in problems}


def _row(series: LengthSeries) -> list[str]:
    best = series.witness.best
    record = [as_typed(best.config.get(RATE)), f"{best.solved}/{len(best.ended)}"]
    record.append(number(typical(best, "solved_at_step")))
    failed = [attempt.length for attempt in series.beyond if attempt.solves is False]
    horizons = [horizon(best, trained) for trained in (False, True)]
    longest = min((profiles.lags[-1] for profiles in best.profiles), default=series.witness.length - 1)
    return [
        series.group.setting,
        series.verdict,
        *(record if series.longest else [ABSENT] * len(record)),
        number(min(failed, default=None)),
        *(number(lag) + "+" * bool(lag >= longest) for lag in horizons),
    ]
