"""Groups runs by config less the seed, and names each group by what sets it apart."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from longlag.report.analyse.configs import (
    CELL,
    LENGTH,
    RATE,
    TASK,
    UNREADABLE,
    Config,
    defines_problem,
    differences,
    differing,
    group_by,
    key_order,
    name_parts,
    named,
    value_order,
)
from longlag.report.read.profiles import Profiles
from longlag.report.read.runs import Run

# Where a run is logged has no bearing on its result, and `cells` holds the options of other cells.
_IGNORED = {"seed", "logger", "hydra", "cells"}


@dataclass(eq=False)
class Group:
    """Runs that differ in their seed alone. `differs` is the part of `config` that sets them apart."""

    config: Config
    runs: list[Run]
    copies: list[Run] = field(default_factory=list)
    differs: Config = field(default_factory=dict)
    name_parts: dict[str, str] = field(default_factory=dict)
    best_lr: bool | None = None
    """Whether it is the best by validation of its learning rates; None where they were not swept."""

    @property
    def cell(self) -> str:
        return str(self.config[CELL])

    @property
    def task(self) -> str:
        return str(self.config[TASK])

    @property
    def name(self) -> str:
        return self.label(lambda _: True)

    def label(self, wanted: Callable[[str], bool]) -> str:
        """The part of the name that comes from the wanted keys."""
        return " ".join(word for key, word in self.name_parts.items() if wanted(key))

    @cached_property
    def problem(self) -> frozenset[tuple[str, Any]]:
        """What groups must share for their losses to be comparable."""
        return frozenset(item for item in self.config.items() if defines_problem(item[0]))

    @cached_property
    def solved(self) -> int:
        return sum(run.solved for run in self.runs)

    @cached_property
    def ended(self) -> list[Run]:
        """The runs that say whether the task gets solved. A crash or an interruption does not."""
        return [run for run in self.runs if run.solved or run.status in ("finished", "diverged")]

    @cached_property
    def val_loss(self) -> float:
        return median(run.val_loss for run in self.runs)

    @cached_property
    def rank(self) -> tuple[float, float]:
        """Sorts the better group first, by validation alone: the share solved, then the median loss."""
        loss = math.inf if math.isnan(self.val_loss) else self.val_loss
        return -self.solved / max(len(self.ended), 1), loss

    @property
    def profiles(self) -> list[Profiles]:
        return [run.profiles for run in self.runs if run.profiles]


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """Named groups, ordered by problem, cell and settings."""
    configs = {run: _config_of(run) for run in runs}
    _mark_versions(configs, "task.data", "fingerprint", defines_problem)
    _mark_versions(configs, "task.source", "task_source_hash", lambda _: True)
    _mark_versions(configs, "cell.source", "source_hash", lambda _: True)
    by_config = group_by(configs, lambda run: frozenset(configs[run].items()))
    groups = [_group(configs[same[0]], same) for same in by_config]
    parts = differences([group.config for group in groups])
    unsettled = {same[0].task: varying(same) for same in group_by(groups, lambda group: group.task)}
    names = name_parts(
        [named(part, unsettled[group.task]) for group, part in zip(groups, parts, strict=True)]
    )
    for group, part, words in zip(groups, parts, names, strict=True):
        group.differs, group.name_parts = part, {CELL: group.cell} | words
    keys = sorted({key for group in groups for key in group.differs} | {CELL}, key=key_order)
    groups.sort(
        key=lambda group: [(key in group.name_parts, value_order(group.config.get(key))) for key in keys]
    )
    for family in families(groups, RATE):
        best = min(family, key=lambda group: group.rank)
        for group in family:
            group.best_lr = group is best and math.isfinite(best.val_loss)
    return groups


def families(groups: Iterable[Group], swept: str) -> list[list[Group]]:
    """Sets of two or more groups that differ only in `swept`, and in keys that follow it."""
    found = []
    having = (group for group in groups if isinstance(group.config.get(swept), int | float))
    for alike in group_by(having, lambda group: (group.cell, group.task)):
        settings = [_setting(alike, key, swept) for key in varying(alike) - {swept}]
        found += group_by(alike, lambda group: tuple(setting[group] for setting in settings))  # noqa: B023
    return [family for family in found if len(family) > 1]


def varying(groups: Sequence[Group]) -> set[str]:
    """The keys on which `groups` do not all agree."""
    return differing([group.config for group in groups])


def median(values: Iterable[float]) -> float:
    """The median of the values that are not nan, or nan."""
    known = [value for value in values if not math.isnan(value)]
    return float(np.median(known)) if known else math.nan


def _config_of(run: Run) -> Config:
    known = {CELL: str(run.result.get("cell") or "unknown"), TASK: str(run.result.get("task") or "unknown")}
    if not run.config:
        return known | {UNREADABLE: "unreadable"}
    return known | {key: value for key, value in run.config.items() if key.partition(".")[0] not in _IGNORED}


def _mark_versions(configs: dict[Run, Config], key: str, entry: str, scope: Callable[[str], bool]) -> None:
    """Add `key` to configs that agree within `scope` although a file's hash, `entry` of the result, changed.

    A run that ended before it recorded the hash joins the majority.
    """
    for same in group_by(
        configs, lambda run: frozenset(item for item in configs[run].items() if scope(item[0]))
    ):
        hashes = Counter(run.result[entry] for run in same if run.result.get(entry))
        for run in same if len(hashes) > 1 else ():
            configs[run][key] = str(run.result.get(entry) or hashes.most_common(1)[0][0])[:8]


def _group(config: Config, runs: list[Run]) -> Group:
    distinct = group_by(sorted(runs, key=lambda run: value_order(run.seed)), _identity)
    return Group(config, [twins[0] for twins in distinct], [copy for twins in distinct for copy in twins[1:]])


def _identity(run: Run) -> Hashable:
    """Equal for a copy or an exact repeat of a run, which would pass for another seed's evidence."""
    if not run.config or not run.result:
        return run.path
    return str((run.seed, run.status, run.result.get("steps"), run.metrics))


def _setting(groups: Sequence[Group], key: str, swept: str) -> dict[Group, Any]:
    """Each group's value of `key`, but one mark for values that suit each length, as `cell.chrono` does."""
    values = {group: group.config.get(key) for group in groups}
    if swept != LENGTH:
        return values
    pairs = {(group.config[LENGTH], value) for group, value in values.items()}
    lengths = {length for length, _ in pairs}
    if len(pairs) == len(lengths):
        return dict.fromkeys(groups, ...)
    if {pair for pair in pairs if pair[1] in lengths} == {(length, length) for length in lengths}:
        return {group: ... if value in lengths else value for group, value in values.items()}
    return values
