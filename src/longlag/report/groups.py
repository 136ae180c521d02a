"""Groups runs by config less the seed, and names each group by what sets it apart."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from longlag.report.profiles import Profiles
from longlag.report.runs import Run

T = TypeVar("T")

CELL, TASK, LENGTH, RATE = "cell.name", "task.name", "task.length", "optimizer.lr"
# Where a run is logged has no bearing on its result, and `cells` holds the options of other cells.
_IGNORED = {"seed", "logger", "hydra", "cells"}
# Entries of result.json that tell apart runs whose configs agree: a plugin was edited between them.
_SOURCES = {"source_hash": "cell.source", "task_source_hash": "task.source"}


@dataclass(eq=False)
class Group:
    """Runs that differ in their seed alone. `differs` is the part of `config` that sets them apart."""

    config: dict[str, Any]
    runs: list[Run]
    copies: list[Run] = field(default_factory=list)
    differs: dict[str, Any] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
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
        return " ".join(word for key, word in self.words.items() if wanted(key))

    @property
    def problem(self) -> frozenset[tuple[str, Any]]:
        """What groups must share for their losses to be comparable."""
        return frozenset(item for item in self.config.items() if poses_problem(item[0]))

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
        return -self.solved / max(len(self.ended), 1), math.inf if math.isnan(
            self.val_loss
        ) else self.val_loss

    @property
    def profiles(self) -> list[Profiles]:
        return [run.profiles for run in self.runs if run.profiles]


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """Named groups, ordered by problem, cell and settings."""
    by_config = split(runs, lambda run: frozenset(_config_of(run).items()))
    groups = [group for same in by_config for group in _by_source(same)]
    _name(groups)
    keys = sorted({key for group in groups for key in group.differs} | {CELL}, key=_key_order)
    groups.sort(key=lambda group: [_value_order(group.config.get(key)) for key in keys])
    for family in families(groups, RATE):
        best = min(family, key=lambda group: group.rank)
        for group in family:
            group.best_lr = group is best and math.isfinite(best.val_loss)
    return groups


def families(groups: Iterable[Group], swept: str) -> list[list[Group]]:
    """Sets of two or more groups that differ only in `swept`, and in keys that follow it."""
    found = []
    having = (group for group in groups if isinstance(group.config.get(swept), int | float))
    for alike in split(having, lambda group: (group.cell, group.task)):
        settings = [_setting(alike, key, swept) for key in varying(alike) - {swept}]
        found += split(alike, lambda group: tuple(setting[group] for setting in settings))  # noqa: B023
    return [family for family in found if len(family) > 1]


def poses_problem(key: str) -> bool:
    return key.startswith("task.") and key != "task.batch_size"


def varying(groups: Sequence[Group]) -> set[str]:
    """The keys on which `groups` do not all agree."""
    keys = {key for group in groups for key in group.config}
    return {key for key in keys if len({group.config.get(key, ...) for group in groups}) > 1}


def split(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Lists of the items with equal keys, in order of first appearance."""
    parts: dict[Hashable, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def median(values: Iterable[float]) -> float:
    """The median of the values that are not nan, or nan."""
    known = [value for value in values if not math.isnan(value)]
    return float(np.median(known)) if known else math.nan


def _config_of(run: Run) -> dict[str, Any]:
    named = {CELL: str(run.result.get("cell") or "unknown"), TASK: str(run.result.get("task") or "unknown")}
    if not run.config:
        return named | {"config": "unreadable"}
    return named | {key: value for key, value in run.config.items() if key.partition(".")[0] not in _IGNORED}


def _by_source(runs: list[Run]) -> list[Group]:
    """One group, unless a plugin's source changed. A run that recorded no hash joins the majority."""
    usual = {}
    for entry in _SOURCES:
        hashes = Counter(str(run.result[entry]) for run in runs if run.result.get(entry))
        if len(hashes) > 1:
            usual[entry] = hashes.most_common(1)[0][0]

    def source(run: Run) -> dict[str, str]:
        return {_SOURCES[entry]: str(run.result.get(entry) or usual[entry])[:8] for entry in usual}

    groups = []
    for same in split(runs, lambda run: tuple(source(run).values())):
        distinct = split(sorted(same, key=lambda run: _value_order(run.seed)), _identity)
        copies = [copy for twins in distinct for copy in twins[1:]]
        groups.append(Group(_config_of(same[0]) | source(same[0]), [twins[0] for twins in distinct], copies))
    return groups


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


def _name(groups: list[Group]) -> None:
    readable = [group for group in groups if "config" not in group.config]
    shared = varying(readable)
    own = {key for key in shared if key.startswith(("cell.", "task.")) and key not in (CELL, TASK)}
    for group in groups:
        group.differs = {key: group.config[key] for key in (shared - own) | {"config"} if key in group.config}
    # An option tells groups apart only where it varies for one plugin; otherwise the plugin's name does.
    for prefix, name in (("cell.", CELL), ("task.", TASK)):
        for alike in split(readable, lambda group: group.config[name]):  # noqa: B023
            keys = {key for key in varying(alike) & own if key.startswith(prefix)}
            for group in alike:
                group.differs |= {key: group.config[key] for key in keys if key in group.config}
    order = sorted({key for group in groups for key in group.differs} - {CELL}, key=_key_order)
    endings = Counter(key.rpartition(".")[2] for key in order)
    for group in groups:
        group.words = {CELL: group.cell}
    for key in order:
        ending = key.rpartition(".")[2]
        short = "" if key == TASK else f"{ending if endings[ending] == 1 else key}="
        having = [group for group in groups if key in group.differs]
        for group, text in zip(having, _texts([group.differs[key] for group in having]), strict=True):
            group.words[key] = short + text


def _texts(values: list[Any]) -> list[str]:
    """The values as a command line has them, with floats as short as keeps them apart."""
    for style in (".3g", ".6g", ""):
        texts = [format(v, style) if isinstance(v, float) else spelled(v) for v in values]
        if len(set(texts)) >= len(set(values)):
            break
    return texts


def spelled(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _key_order(key: str) -> tuple[bool, bool, bool, bool, bool, str]:
    return key != TASK, not poses_problem(key), key != CELL, not key.startswith("cell."), key == RATE, key


def _value_order(value: Any) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, spelled(value))
