"""Sorts runs into groups, and names each group by what sets it apart."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from longlag.report.analyse.configs import (
    CELL,
    LENGTH,
    RATE,
    TASK,
    UNREADABLE,
    VERSIONS,
    Config,
    defines_problem,
    differences,
    group_by,
    key_order,
    name_parts,
    named,
    value_order,
)
from longlag.report.analyse.groups import Group, varying
from longlag.report.read.run import Run

# Where a run is logged has no bearing on its result.
_IGNORED = {"seed", "logger", "loggers", "hydra"}
# For each of `VERSIONS`: its name among a run's versions, and the keys that choose the files.
_VERSIONED = {
    "cell.source": ("cell", (CELL, "cell.target", "block.name")),
    "task.source": ("task", (TASK,)),
    "training.source": ("training", ()),
    "task.data": ("data", (TASK, "task.path")),
}


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """Named groups, ordered by problem, cell and settings."""
    configs = {run: _config_of(run) for run in runs}
    for key in VERSIONS:
        _mark_versions(configs, key, *_VERSIONED[key])
    by_config = group_by(configs, lambda run: frozenset(configs[run].items()))
    groups = [_group(configs[same[0]], same) for same in by_config]
    for group, part in zip(groups, differences([group.config for group in groups]), strict=True):
        group.differs = part
    unsettled = {same[0].task: varying(same) for same in group_by(groups, lambda group: group.task)}
    shown = {group: named(group.differs, unsettled[group.task]) for group in groups}
    _drop_copies_of_length(shown)
    _name_by_choices(shown)
    for group, parts in zip(groups, name_parts([*shown.values()]), strict=True):
        group.name_parts = {CELL: group.cell} | parts
    keys = sorted({key for group in groups for key in group.differs} | {CELL}, key=key_order)
    groups.sort(key=lambda g: [(key in g.name_parts, value_order(g.config.get(key))) for key in keys])
    having = (group for group in groups if isinstance(group.config.get(RATE), int | float))
    for rates in group_by(having, lambda group: group.apart_from(RATE)):
        if len(rates) > 1:
            _mark_best_rate(rates)
    return groups


def _mark_best_rate(groups: list[Group]) -> None:
    best = min(groups, key=lambda group: group.rank)
    for group in groups:
        group.best_lr = group is best and math.isfinite(best.val_loss)
    rates = [group.config[RATE] for group in groups if group.ended]
    if best.best_lr and len(rates) > 1:
        best.lr_edge = {min(rates): "lowest", max(rates): "highest"}.get(best.config[RATE])


def _drop_copies_of_length(shown: dict[Group, Config]) -> None:
    """`cell.chrono=${task.length}` adds nothing to a name that has the length."""
    for same in group_by(shown, lambda group: (group.task, group.cell)):
        if LENGTH in varying(same):
            for key in varying(same) - {LENGTH}:
                if all(group.config.get(key) == group.config.get(LENGTH) for group in same):
                    for group in same:
                        shown[group].pop(key, None)


def _name_by_choices(shown: dict[Group, Config]) -> None:
    """Put a typed choice of a config file, such as `remedy=chrono`, in place of the keys that it sets."""
    typed = {group: {k: v for run in group.runs for k, v in run.typed.items()} for group in shown}
    keys = {key for group in shown for key in group.config}
    words = {key for own in typed.values() for key in own if "." not in key}
    for choice in sorted(words - keys - _IGNORED - {"cell", "task"}):
        having = [group for group in shown if choice in typed[group]]
        if len({typed[group][choice] for group in having}) < 2:
            continue
        for same in group_by(having, lambda group: (typed[group][choice], group.cell)):  # noqa: B023
            kept = (
                varying(same) | set(VERSIONS) | {key for key in words | keys if _is_typed(key, same, typed)}
            )
            for group in same:
                own = {k: v for k, v in shown[group].items() if k in kept or defines_problem(k)}
                shown[group] = own | {choice: typed[group][choice]}


def _is_typed(key: str, groups: list[Group], typed: dict[Group, dict[str, str]]) -> bool:
    for_cell = key.replace("cell.", f"cells.{groups[0].cell}.", 1)
    return any(key in typed[group] or for_cell in typed[group] for group in groups)


def _config_of(run: Run) -> Config:
    known = {CELL: str(run.result.get("cell") or "unknown"), TASK: str(run.result.get("task") or "unknown")}
    if not run.config:
        return known | {UNREADABLE: "unreadable"}
    return known | {key: value for key, value in run.config.items() if key.partition(".")[0] not in _IGNORED}


def _mark_versions(configs: dict[Run, Config], key: str, part: str, choosing: Sequence[str]) -> None:
    """Add `key` to all the configs that use some files, if those changed between any two runs.

    Their other settings play no part, or an edit would pass for the effect of a setting that changed with it.
    A run that ended before it recorded its version joins its fellow seeds, or else the majority.
    """
    labels = {
        run: "+".join(label[:8] for label in (run.versions.get(part) or "").split("+")) for run in configs
    }

    def files(run: Run) -> Hashable:
        targets = (
            item for item in configs[run].items() if part == "training" and item[0].endswith("_target_")
        )
        return *(configs[run].get(name) for name in choosing), frozenset(targets)

    for same in group_by(configs, files):
        everywhere = Counter(filter(None, map(labels.get, same)))
        if len(everywhere) < 2 and not any("+" in label for label in everywhere):
            continue
        for seeds in group_by(same, lambda run: frozenset(configs[run].items())):
            usual = Counter(filter(None, map(labels.get, seeds))) or everywhere
            for run in seeds:
                configs[run][key] = labels[run] or usual.most_common(1)[0][0]


def _group(config: Config, runs: list[Run]) -> Group:
    distinct = group_by(sorted(runs, key=lambda run: value_order(run.seed)), _identity)
    return Group(config, [twins[0] for twins in distinct], [copy for twins in distinct for copy in twins[1:]])


def _identity(run: Run) -> Hashable:
    """Equal for a copy or an exact repeat of a run, which would pass for another seed's evidence."""
    if not run.config or not run.result:
        return run.path
    return str((run.seed, run.status, run.result.get("steps"), run.metrics))
