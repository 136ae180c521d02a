"""Says in words which cell did best, whether that is more than luck, and why the others failed."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from longlag.report.analyse import causes, significance
from longlag.report.analyse.configs import RATE, VERSIONS, as_typed, group_by
from longlag.report.analyse.groups import Group, at_best_rates, varying
from longlag.report.analyse.lengths import LengthSeries, generalisation, swept_lengths
from longlag.report.analyse.significance import Comparison, compare, pair_level
from longlag.report.analyse.summary import baseline, estimates, has_criterion, horizon, shortcut, typical
from longlag.report.text import counted, interval, listed, number

_MOST_COMPARED, _MOST_NAMED = 12, 12


class Finding(NamedTuple):
    subject: str
    result: str
    reasons: list[str]


def findings(groups: Sequence[Group]) -> list[Finding]:
    """A finding for each task whose length was swept, and then one or two for each problem."""
    found, level = list(map(_on_length, swept_lengths(groups))), pair_level(groups)
    for problem in group_by(groups, lambda group: group.problem):
        found.append(_on_problem(problem, level))
        if text := generalisation(at_best_rates(problem)):
            found.append(Finding(f"{problem[0].title}, tested at longer lengths", text, []))
    return found


def comparisons(groups: Sequence[Group]) -> list[Comparison]:
    """A test of each pair of the groups that the findings rank."""
    level = pair_level(groups)
    return [
        compare(first, second, level)
        for problem in group_by(groups, lambda group: group.problem)
        for first, second in itertools.combinations(_ranked(problem), 2)
    ]


def _on_length(rivals: list[LengthSeries]) -> Finding:
    parts = [
        f"{same[0].verdict} for {listed([series.group.setting for series in same], _MOST_NAMED)}"
        for same in group_by(rivals, lambda series: series.verdict)
    ]
    rates = [run.config.get(RATE) for series in rivals for run in series.group.runs]
    at = ", at the best rate for each" if len(set(rates)) > 1 else ""
    result = f"The longest length that most seeds solve{at}: {'; '.join(parts)}."
    return Finding(f"{rivals[0].group.title} by length", result, [])


def _ranked(groups: Sequence[Group]) -> list[Group]:
    """The groups that stand for one problem's settings, the best first. Test results play no part."""

    def merit(group: Group) -> tuple[float, ...]:
        return group.rank[0], typical(group, "solved_at_step") if group.solves else 0, group.rank[1]

    ranked = sorted((group for group in at_best_rates(groups) if group.ended), key=merit)
    if len(ranked) > _MOST_COMPARED:
        cells = group_by(ranked, lambda group: group.cell)
        return [same[0] for same in cells] if len(cells) > 1 else ranked[:_MOST_COMPARED]
    return ranked


def _on_problem(groups: list[Group], level: float) -> Finding:
    subject, ranked = groups[0].title, _ranked(groups)
    if not ranked:
        return Finding(subject, "No run has a result.", _cautions(groups, ranked))
    tests = significance.sentences([compare(ranked[0], other, level) for other in ranked[1:]])
    if not has_criterion(groups):
        return Finding(subject, _by_loss(ranked), tests + _horizons(ranked) + _cautions(groups, ranked))
    reasons = causes.sentences(causes.causes(groups, level))
    return Finding(subject, _by_success(ranked), reasons + tests + _cautions(groups, ranked))


def _cautions(groups: list[Group], ranked: list[Group]) -> list[str]:
    lines = []
    for same in group_by((group for group in groups if not group.ended), _without_result):
        lines.append(
            f"No run of {listed([g.setting for g in same])} has a result: {_without_result(same[0])}"
        )
    edited = [same[0].cell for same in group_by(groups, lambda g: g.cell) if varying(same) & set(VERSIONS)]
    if edited:
        lines.append(f"The code changed between runs of {listed(edited)}, so each version is a group.")
    if len(ranked) < sum(bool(group.ended) for group in groups):
        lines.append("Only the best settings by validation are ranked; the table has the others.")
    for edge, beyond in (("lowest", "lower"), ("highest", "higher")):
        if at_edge := [group.setting for group in ranked if group.lr_edge == edge]:
            lines.append(
                f"The best rate is the {edge} tried for {listed(at_edge)}: a {beyond} one may do better."
            )
    return lines


def _without_result(group: Group) -> str:
    if crashed := [run for run in group.runs if run.status == "failed"]:
        error = as_typed(crashed[0].result.get("error") or "no message")[:160].rstrip(".")
        return f"a crash ({error}), which says nothing about what can be learnt."
    return f"{listed(sorted({run.status for run in group.runs}))}."


def _by_success(ranked: list[Group]) -> str:
    few = sum(not group.solves for group in ranked) <= 2

    def record(group: Group) -> str:
        facts = [f"{group.solved} of {counted(len(group.ended), 'seed')}"]
        if diverged := sum(run.status == "diverged" for run in group.runs):
            facts.append(f"{diverged} diverged")
        if undecided := len(group.runs) - len(group.ended):
            facts.append(f"{undecided} more without a result")
        if group.solves:
            facts.append(f"median {number(typical(group, 'solved_at_step'))} steps")
        elif few and (score := estimates(group).get(f"test/{group.headline}")):
            facts.append(f"test {group.headline} {number(score.mean)}{_beside_baseline(group)}")
        return f"{group.setting} ({', '.join(facts)})"

    failing = [group for group in ranked if group.solves is False]
    verdicts = {
        "Solved by": [group for group in ranked if group.solves],
        "Solved only sometimes by": [group for group in failing if group.solved],
        "Not solved by": [group for group in failing if not group.solved],
        "Undecided for": [group for group in ranked if group.solves is None],
    }
    return " ".join(
        f"{verdict} {listed([*map(record, those)], _MOST_NAMED)}."
        for verdict, those in verdicts.items()
        if those
    )


def _by_loss(ranked: list[Group]) -> str:
    metric = ranked[0].headline
    scores = [(group, score) for group in ranked if (score := estimates(group).get(f"test/{metric}"))]
    if not scores:
        return "No run has a test result."
    (best, first), *others = scores
    lead = f"{best.setting} has the lowest validation loss, and" if others else f"{best.setting} has"
    text = f"{lead} test {metric} {interval(*first[:3])}{_beside_baseline(best)}."
    if others:
        text += (
            f" Then: {listed([f'{g.setting} {interval(*score[:3])}' for g, score in others], _MOST_NAMED)}."
        )
    if diverged := [g.setting for g in ranked if any(run.status == "diverged" for run in g.runs)]:
        text += f" Some runs of {listed(diverged)} diverged, and are in no mean."
    return text


def _beside_baseline(group: Group) -> str:
    name, score = shortcut(group, group.headline)
    marks = {"without memory": baseline(group, group.headline), f"from {name}": score}
    known = [f"{number(value)} {label}" for label, value in marks.items() if not math.isnan(value)]
    return f" against {' and '.join(known)}" if known else ""


def _horizons(groups: list[Group]) -> list[str]:
    horizons = [(group.setting, horizon(group)) for group in groups]
    parts = [f"{number(steps)} for {name}" for name, steps in horizons if not math.isnan(steps)]
    return [f"Steps that the gradient reaches back after training: {listed(parts)}."] if parts else []
