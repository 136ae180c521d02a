"""Says in words which cell did best and whether its gradient is the reason. It assumes no ranking."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from longlag.report.analyse.causes import explanations
from longlag.report.analyse.configs import LENGTH, TASK, defines_problem, group_by
from longlag.report.analyse.groups import Group, families, varying
from longlag.report.analyse.summary import Reach, estimates, has_criterion, last_logged, reach, typical
from longlag.report.text import counted, interval, listed, number

_MOST_COMPARED = 6


class Finding(NamedTuple):
    subject: str
    result: str
    reasons: list[str]


def findings(groups: Sequence[Group]) -> list[Finding]:
    """A finding for each task whose length was swept, and then one for each problem."""
    problems = group_by(groups, lambda group: group.problem)
    return [*_on_length(groups), *map(_on_problem, problems)]


def length_series(groups: Sequence[Group]) -> dict[Group, list[Group]]:
    """The sets of groups that tried one task at several lengths, each under a group that pools it."""
    series = {}
    tasks = filter(has_criterion, group_by(groups, lambda group: group.task))
    for family in families([group for same in tasks for group in same], LENGTH):
        changing, first = varying(family), family[0]
        pooled = Group(
            {key: value for key, value in first.config.items() if key not in changing},
            [run for group in family for run in group.runs],
            name_parts={key: word for key, word in first.name_parts.items() if key not in changing},
        )
        series[pooled] = sorted(family, key=lambda group: group.config[LENGTH])
    return series


def title(group: Group) -> str:
    """The name of the group's problem."""
    options = group.label(lambda key: defines_problem(key) and key not in (TASK, LENGTH))
    length = "" if group.config.get(LENGTH) is None else f"at length {group.config[LENGTH]}"
    return " ".join(filter(None, (group.task, options, length)))


def _name(group: Group) -> str:
    return group.label(lambda key: not defines_problem(key))


def _succeeds(group: Group) -> bool:
    return 2 * group.solved > len(group.ended)


def _on_length(groups: Sequence[Group]) -> list[Finding]:
    longest = {
        pooled: max((group.config[LENGTH] for group in family if _succeeds(group)), default=0)
        for pooled, family in length_series(groups).items()
    }
    found = []
    for rivals in group_by(
        sorted(longest, key=lambda pooled: -longest[pooled]), lambda pooled: pooled.problem
    ):
        lengths = {_name(pooled): longest[pooled] for pooled in rivals}
        cells = group_by(rivals, lambda pooled: pooled.cell)
        if len(rivals) > _MOST_COMPARED and len(cells) > 1:
            lengths = {best.cell: longest[best] for best, *_ in cells}
        parts = [
            f"{number(lengths[names[0]]) if lengths[names[0]] else 'none'} for {listed(names)}"
            for names in group_by(lengths, lengths.get)
        ]
        result = f"The longest length that most seeds solve: {'; '.join(parts)}."
        found.append(Finding(f"{title(rivals[0])} by length", result, []))
    return found


def _on_problem(groups: list[Group]) -> Finding:
    subject, notes = title(groups[0]), []
    known = sorted((group for group in groups if group.ended), key=lambda group: group.rank)
    if not known:
        return Finding(subject, "No run has finished.", [])
    if pending := [_name(group) for group in groups if not group.ended]:
        notes.append(f"No run of {listed(pending)} has finished.")
    compared = [group for group in known if group.best_lr is not False or not _has_best(known, group)]
    if len(compared) > _MOST_COMPARED and len({group.cell for group in compared}) > 1:
        compared = [same[0] for same in group_by(compared, lambda group: group.cell)]
    if len(compared) < len(known):
        notes.append("Each cell is judged at its best settings by validation; the table has the others.")
    if not has_criterion(groups):
        return Finding(subject, _by_loss(compared), _horizons(compared) + notes)
    winners = sorted(filter(_succeeds, compared), key=lambda g: (g.rank[0], typical(g, "solved_at_step")))
    losers = [group for group in compared if not _succeeds(group)]
    reasons = explanations(_reaches(winners), _reaches(losers)) or _horizons(winners + losers)
    return Finding(subject, _by_success(winners, losers), reasons + notes)


def _has_best(groups: list[Group], group: Group) -> bool:
    return any(other.best_lr and other.cell == group.cell for other in groups)


def _by_success(winners: list[Group], losers: list[Group]) -> str:
    def record(group: Group) -> str:
        metric = _headline(group)
        facts = [f"{group.solved} of {counted(len(group.runs), 'seed')}"]
        if diverged := sum(run.status == "diverged" for run in group.runs):
            facts.append(f"{diverged} diverged")
        if undecided := len(group.runs) - len(group.ended):
            facts.append(f"{undecided} without a result")
        if _succeeds(group):
            facts.append(f"median {number(typical(group, 'solved_at_step'))} steps")
        elif len(losers) <= 2 and (score := estimates(group).get(f"test/{metric}")):
            facts.append(f"test {metric} {number(score.mean)}{_beside_baseline(group, metric)}")
        return f"{_name(group)} ({', '.join(facts)})"

    verdicts = {
        "Solved by": winners,
        "Solved only sometimes by": [group for group in losers if group.solved],
        "Not solved by": [group for group in losers if not group.solved],
    }
    return " ".join(
        f"{verdict} {listed([*map(record, those)])}." for verdict, those in verdicts.items() if those
    )


def _by_loss(ranked: list[Group]) -> str:
    metric = _headline(ranked[0])
    scores = [(group, score) for group in ranked if (score := estimates(group).get(f"test/{metric}"))]
    if not scores:
        return "No run has a test result."
    (best, first), *others = scores
    lead = f"{_name(best)} has the lowest validation loss, and" if others else f"{_name(best)} has"
    text = f"{lead} test {metric} {interval(first.mean, first.margin)}{_beside_baseline(best, metric)}."
    if not others:
        return text
    text += f" Then: {listed([f'{_name(g)} ({interval(score.mean, score.margin)})' for g, score in others])}."
    runner_up, second = others[0]
    if min(first.seeds, second.seeds) < 2:
        return f"{text} One seed cannot show whether that order holds."
    if abs(first.mean - second.mean) <= first.margin + second.margin:
        return f"{text} The intervals of {_name(best)} and {_name(runner_up)} overlap."
    return text


def _headline(group: Group) -> str:
    """The metric by which the group's task is usually judged."""
    metric = str(group.ended[0].result.get("headline"))
    return metric if f"test/{metric}" in estimates(group) else "loss"


def _beside_baseline(group: Group, metric: str) -> str:
    baseline = typical(group, "baseline" if metric == "loss" else f"baseline_metrics.{metric}")
    return "" if math.isnan(baseline) else f" against {number(baseline)} without memory"


def _reaches(groups: list[Group]) -> dict[str, Reach]:
    return {_name(group): found for group in groups if (found := reach(group))}


def _horizons(groups: list[Group]) -> list[str]:
    horizons = [(_name(group), last_logged(group, "gradient_flow/horizon")) for group in groups]
    parts = [f"{number(steps)} for {name}" for name, steps in horizons if not math.isnan(steps)]
    return [f"Steps that the gradient reaches back after training: {listed(parts)}."] if parts else []
