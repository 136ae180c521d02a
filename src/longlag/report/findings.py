"""Says in words which cell did best and whether its gradient is the reason. It assumes no ranking."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from longlag.report.groups import LENGTH, TASK, Group, families, poses_problem, split, varying
from longlag.report.summary import Reach, estimates, has_criterion, reach, typical
from longlag.report.wording import counted, interval, listed, number, power

# In log10: the share of the gradient below which it has vanished, the growth above which it has exploded,
# and the gap between two cells that counts as a difference.
VANISHED, EXPLODED, GAP = -3.0, 3.0, 2.0
_MOMENTS = {"before": "before training", "during": "during training", "after": "after training"}
_MOST_COMPARED = 6


class Finding(NamedTuple):
    subject: str
    result: str
    reasons: list[str]


def findings(groups: Sequence[Group]) -> list[Finding]:
    """One finding on length if it was swept, and one for each problem."""
    problems = split(groups, lambda group: group.problem)
    return [*_on_length(groups), *map(_on_problem, problems)]


def length_series(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """By name, the sets of groups that tried to solve one task at several lengths."""
    series = {}
    for family in families(groups, LENGTH):
        if has_criterion(family):
            changing = varying(family)
            name = family[0].label(lambda key: key not in changing)  # noqa: B023
            series[name] = sorted(family, key=lambda group: group.config[LENGTH])
    return series


def title(group: Group) -> str:
    """The name of the group's problem."""
    options = group.label(lambda key: poses_problem(key) and key not in (TASK, LENGTH))
    length = "" if group.config.get(LENGTH) is None else f"at length {group.config[LENGTH]}"
    return " ".join(filter(None, (group.task, options, length)))


def _name(group: Group) -> str:
    return group.label(lambda key: not poses_problem(key))


def _succeeds(group: Group) -> bool:
    return 2 * group.solved > len(group.ended)


def _on_length(groups: Sequence[Group]) -> list[Finding]:
    longest = {
        name: max((group.config[LENGTH] for group in family if _succeeds(group)), default=0)
        for name, family in length_series(groups).items()
    }
    ranked = sorted(longest, key=lambda name: -longest[name])
    parts = [f"{number(longest[name]) if longest[name] else 'none'} for {name}" for name in ranked]
    result = f"The longest length that most seeds solve is {listed(parts, 8)}."
    return [Finding("Length", result, [])] if parts else []


def _on_problem(groups: list[Group]) -> Finding:
    subject, notes = title(groups[0]), []
    known = sorted((group for group in groups if group.ended), key=lambda group: group.rank)
    if not known:
        return Finding(subject, "No run has finished.", [])
    if pending := [_name(group) for group in groups if not group.ended]:
        notes.append(f"No run of {listed(pending)} has finished.")
    compared = [group for group in known if group.best_lr is not False or not _has_best(known, group)]
    if len(compared) > _MOST_COMPARED and len({group.cell for group in compared}) > 1:
        compared = [same[0] for same in split(compared, lambda group: group.cell)]
    if len(compared) < len(known):
        notes.append("Each cell is judged at its best settings by validation; the table has the others.")
    if not has_criterion(groups):
        return Finding(subject, _by_loss(compared), _gradients(compared) + notes)
    winners = sorted(filter(_succeeds, compared), key=lambda g: (g.rank[0], typical(g, "solved_at_step")))
    losers = [group for group in compared if not _succeeds(group)]
    reasons = _explanations(winners, losers) + _gradients(winners + losers)
    return Finding(subject, _by_success(winners, losers), reasons + notes)


def _has_best(groups: list[Group], group: Group) -> bool:
    return any(other.best_lr and other.cell == group.cell for other in groups)


def _by_success(winners: list[Group], losers: list[Group]) -> str:
    def record(group: Group) -> str:
        facts = [f"{group.solved} of {counted(len(group.runs), 'seed')}"]
        if diverged := sum(run.status == "diverged" for run in group.runs):
            facts.append(f"{diverged} diverged")
        if undecided := len(group.runs) - len(group.ended):
            facts.append(f"{undecided} without a result")
        if _succeeds(group):
            facts.append(f"median {number(typical(group, 'solved_at_step'))} steps")
        elif loss := estimates(group).get("test/loss"):
            facts.append(f"test loss {number(loss.mean)}{_beside_baseline(group)}")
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
    losses = [(group, loss) for group in ranked if (loss := estimates(group).get("test/loss"))]
    if not losses:
        return "No run has a test loss."
    (best, first), *others = losses
    lead = f"{_name(best)} is best by validation, with" if others else f"{_name(best)} has"
    text = f"{lead} test loss {interval(first.mean, first.margin)}{_beside_baseline(best)}."
    if not others:
        return text
    text += f" Then: {listed([f'{_name(g)} ({interval(loss.mean, loss.margin)})' for g, loss in others])}."
    runner_up, second = others[0]
    if min(first.seeds, second.seeds) < 2:
        return f"{text} One seed cannot show whether that order holds."
    if abs(first.mean - second.mean) <= first.margin + second.margin:
        return f"{text} The intervals of {_name(best)} and {_name(runner_up)} overlap."
    return text


def _beside_baseline(group: Group) -> str:
    baseline = typical(group, "baseline")
    return "" if math.isnan(baseline) else f" against {number(baseline)} without memory"


def _explanations(winners: list[Group], losers: list[Group]) -> list[str]:
    """For the groups that do not solve the task: whether their gradient sets them apart."""
    good = [found for group in winners if (found := reach(group))]
    causes = [(_name(group), _cause(found, good)) for group in losers if (found := reach(group))]
    return [
        same[0][1].format(listed([name for name, _ in same])) for same in split(causes, lambda pair: pair[1])
    ]


def _cause(own: Reach, good: list[Reach]) -> str:
    """A sentence with a place for names. The last probe is no evidence: solving a task shapes the gradient."""
    faults, shared = [], False
    for verb, sign, limit in (("vanishes", -1, VANISHED), ("explodes", 1, EXPLODED)):
        moments = []
        for moment in ("before", "during"):
            value = sign * getattr(own, moment)
            if value > sign * limit:
                others = [sign * getattr(other, moment) for other in good]
                if any(value <= other + GAP for other in others):
                    shared = True
                else:
                    moments.append(moment)
        if moments:
            faults.append(f"{verb} {' and '.join(moments)} training")
    fault = " and ".join(faults)
    if faults and good:
        return f"Why: the gradient of {{}} {fault}, far more than in any group that solves the task."
    if faults:
        return (
            f"A likely cause: the gradient of {{}} {fault}. No group solves the task, so none can confirm it."
        )
    if shared:
        return "The gradient alone does not explain {}: a group that solves the task has as poor a gradient."
    return "The gradient does not explain {}: it neither vanishes nor explodes."


def _gradients(groups: list[Group]) -> list[str]:
    """The measurements behind an explanation."""
    measured = [(_name(group), found) for group in groups if (found := reach(group))]
    lines = []
    for same in split(measured, lambda pair: pair[1].lag):
        parts = []
        for moment, words in _MOMENTS.items():
            values = [(name, getattr(found, moment)) for name, found in same]
            if texts := [f"{power(value)} in {name}" for name, value in values if not math.isnan(value)]:
                parts.append(f"{listed(texts, _MOST_COMPARED)} {words}")
        if parts:
            back = counted(same[0][1].lag, "step")
            lines.append(f"Share of the gradient that arrives {back} back: {'; '.join(parts)}.")
    return lines
