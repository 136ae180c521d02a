"""Why a group does not solve its task, as far as the groups that do solve it can show.

A cause is named only from a comparison in which nothing else that bears on training differs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longlag.report.analyse.configs import CELL, RATE, TRUNCATE, as_typed, group_by, key_order
from longlag.report.analyse.groups import Group, median, varying
from longlag.report.analyse.significance import compare
from longlag.report.analyse.summary import gradient_at, relevant_lag, typical
from longlag.report.text import listed, number, power

# In log10: the share of the gradient below which it has vanished, the growth above which it has exploded,
# and the gap between two groups that counts as a difference.
VANISHED, EXPLODED, GAP = -3.0, 3.0, 2.0

_SIZE = {"model.hidden_size", "model.parameter_budget", "model.num_layers"}
_CLIPPING = {"trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"}
_WITHOUT_EFFECT = ("probe.", "test_lengths", "threads", "engine", "loggers.", "trainer.enable_")
_ARCHITECTURE = ("cell.", "cells.", "block.", "model.layers")
_CLAIMS = {
    "truncation": "truncation cuts the gradient of {}",
    "high rate": "the learning rate of {} is too high",
    "low rate": "the learning rate of {} is too low",
    "capacity": "the capacity of {} is too small",
    "vanishing": "the gradient of {} vanishes",
    "exploding": "the gradient of {} explodes",
    "setting": "one setting holds {} back",
}


class Cause(NamedTuple):
    """`kind` is a key of `_CLAIMS`, or None where the sweep cannot tell. `sure` needs significance."""

    group: Group
    kind: str | None
    evidence: str
    sure: bool = False


def causes(groups: Sequence[Group], level: float) -> list[Cause]:
    """What can be said of each failing group of one problem. A setting that no rate saves is judged once."""
    winners = [group for group in groups if group.solves]
    found = []
    for rates in group_by(groups, lambda group: group.apart_from(RATE)):
        failing = sorted((group for group in rates if group.solves is False), key=lambda group: group.rank)
        if solving := [group for group in rates if group.solves]:
            found += [_by_rate(group, solving, level) for group in failing]
        elif failing:
            found.append(_by_comparison(failing, winners, level) if winners else _alone(failing[0]))
    # A group that solves the task on some seeds may only have been unlucky on the others.
    return [cause for cause in found if cause.sure or not cause.group.solved]


def sentences(found: Sequence[Cause]) -> list[str]:
    """A line for each kind of cause. Rates that another rate makes up for come last."""
    lines = []
    ordered = sorted(found, key=lambda c: (c.kind in ("high rate", "low rate"), c.kind is None, not c.sure))
    for same in group_by(ordered, lambda cause: (cause.kind, cause.sure)):
        names, first = listed([cause.group.setting for cause in same]), same[0]
        if first.kind is None:
            claim = f"This sweep does not show what holds back {names}"
        else:
            claim = f"{'Why' if first.sure else 'A possible cause'}: {_CLAIMS[first.kind].format(names)}"
        # Where a cause is named, one example will do. Where none is, each group has a reason of its own.
        evidence = list(dict.fromkeys(cause.evidence for cause in same if cause.evidence))
        lines.append(" ".join([f"{claim}.", *evidence[: 1 if first.kind else 3]]))
    return lines


def _by_rate(group: Group, solving: list[Group], level: float) -> Cause:
    rate, rates = group.config[RATE], [other.config[RATE] for other in solving]
    nearest = min(solving, key=lambda other: abs(other.config[RATE] - rate))
    if min(rates) < rate < max(rates):
        return Cause(group, None, f"Rates on both sides of {group.setting} solve it.")
    return _controlled(group, nearest, "high rate" if rate > max(rates) else "low rate", level)


def _by_comparison(rates: list[Group], winners: list[Group], level: float) -> Cause:
    """`rates` is one setting at each rate that was tried. The pair that differs least is the evidence."""
    pairs = [(group, winner) for group in rates for winner in winners]
    group, winner = min(pairs, key=lambda pair: (len(_confounders(*pair)), len(_differing(*pair))))
    twins = sorted(pairs, key=lambda pair: _differing(*pair) != {TRUNCATE})
    for failing, twin in twins:
        if kind := _single_change(failing, twin):
            return _controlled(failing, twin, kind, level)
    kind, evidence = _by_gradient(group, winners)
    keys, confounders = _differing(group, winner), _confounders(group, winner)
    if kind == "truncation":
        return Cause(group, kind, evidence)
    if kind and not confounders and CELL in keys:
        return Cause(group, kind, f"{evidence} They are different cells, so there may be other causes.")
    if kind and not confounders:
        controlled = _controlled(group, winner, kind, level)
        return controlled._replace(evidence=f"{evidence} {controlled.evidence}")
    for failing, twin in pairs:
        if len(changed := _differing(failing, twin)) == 1 and CELL not in changed:
            return _controlled(failing, twin, "setting", level)
    if confounders:
        others = listed(sorted(confounders | (keys & {CELL}) or keys, key=key_order)).replace(
            CELL, "its cell"
        )
        evidence += (
            f" {group.setting} differs from {winner.setting} in several ways at once, such as {others}."
        )
    return Cause(group, None, evidence.strip())


def _single_change(group: Group, twin: Group) -> str | None:
    """The cause that is implied if the two differ only in truncation, size or clipping."""
    keys = _differing(group, twin)
    if keys == {TRUNCATE} and group.truncate < twin.truncate:
        return "truncation"
    if keys and keys <= _SIZE and typical(group, "parameters") < typical(twin, "parameters"):
        return "capacity"
    if keys and keys <= _CLIPPING and not group.config.get("trainer.gradient_clip_val"):
        return "exploding" if _at_start(group) > EXPLODED or _largest_spike(group) > 10**GAP else None
    return None


def _controlled(group: Group, twin: Group, kind: str, level: float) -> Cause:
    keys = sorted(_differing(group, twin), key=key_order)
    old, new = (" ".join(f"{key}={as_typed(one.config.get(key))}" for key in keys) for one in (group, twin))
    evidence = (
        f"With {old}, {group.solved} of {len(group.ended)} seeds of {group.cell} solve it; "
        f"with {new} and all else equal, {twin.solved} of {len(twin.ended)} do."
    )
    return Cause(group, kind, evidence, compare(twin, group, level).significant)


def _alone(group: Group) -> Cause:
    kind, evidence = _by_gradient(group, [])
    if kind == "truncation":
        return Cause(group, kind, evidence)
    return Cause(group, None, "No group solves it, so there is nothing to compare with.")


def _by_gradient(group: Group, winners: list[Group]) -> tuple[str | None, str]:
    """Judges the gradient at the first probe: any later one is shaped by learning, or by a bad rate."""
    lag, own = relevant_lag(group), _at_start(group)
    if group.trains_on_shorter:
        return None, "Training uses shorter sequences than the probe does, so its gradient is not judged."
    if group.config.get("model.bidirectional"):
        return None, "A bidirectional model reaches a step from either end, so its gradient is not judged."
    if lag is None:
        unsaid = "The runs do not record which steps matter (Batch.relevant), so the gradient is not judged."
        return None, unsaid if group.profiles else ""
    if group.truncate <= lag and all(winner.truncate > lag for winner in winners):
        return "truncation", f"It goes back {group.truncate} steps, and the task needs a lag of {lag}."
    others = {winner.setting: value for winner in winners if not math.isnan(value := _at_start(winner))}
    if math.isnan(own) or not others:
        return None, ""
    start = f"Before training, {group.setting} carries {power(own)} of its gradient to lag {number(lag)}"
    start += ", which the task needs"
    if VANISHED <= own <= EXPLODED:
        return None, f"{start}: neither too little nor too much."
    sign = math.copysign(1, own)
    closest = max(others, key=lambda name: sign * others[name])
    if sign * own > sign * others[closest] + GAP:
        evidence = f"{start}, against {power(others[closest])} for {closest}, which solves it."
        return "vanishing" if own < 0 else "exploding", evidence
    return None, f"{start}, but {closest} solves it with {power(others[closest])}."


def _at_start(group: Group) -> float:
    lag = relevant_lag(group)
    return math.nan if lag is None else gradient_at(group, lag).before


def _largest_spike(group: Group) -> float:
    """How many times its usual size the gradient of the weights gets, as a median over runs."""
    spikes = []
    for run in group.ended:
        usual, largest = run.curve("train/grad_norm")[1], run.curve("train/grad_norm_max")[1]
        if run.status == "diverged":
            spikes.append(math.inf)
        elif len(largest) and len(usual) and np.median(usual) > 0:
            spikes.append(largest.max() / np.median(usual))
    return median(spikes)


def _differing(group: Group, other: Group) -> set[str]:
    return {key for key in varying([group, other]) if not key.startswith(_WITHOUT_EFFECT)}


def _confounders(group: Group, other: Group) -> set[str]:
    """The differences that could decide the outcome without showing in the gradient at the first probe."""
    return {key for key in _differing(group, other) if not key.startswith(_ARCHITECTURE)}
