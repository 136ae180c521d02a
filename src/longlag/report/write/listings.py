"""What the page lists beside its findings: runs to look at, settings that names leave out, and every run."""

from collections.abc import Sequence

from longlag.report.analyse.configs import CELL, TASK, Config, as_typed, group_by, is_unused_size
from longlag.report.analyse.groups import Group, varying
from longlag.report.read.run import Run
from longlag.report.text import listed, number


def run_notes(groups: Sequence[Group]) -> list[str]:
    """A line for each run that a reader should look at."""
    notes = []
    for group in groups:
        for run in group.runs:
            remarks = run.damage.copy()
            if run.outcome not in ("finished", "unreadable"):
                at = "" if run.result.get("steps") is None else f" at step {number(run.number('steps'))}"
                error = f": {str(run.result['error']).strip()[:300]}" if run.result.get("error") else ""
                remarks.insert(0, f"{run.status}{'' if at in error else at}{error}")
            if remarks:
                notes.append(f"{run.path} ({group.name}, seed {as_typed(run.seed)}): {'; '.join(remarks)}")
        notes += [
            f"{run.path} repeats another run of {group.name}, and is counted once" for run in group.copies
        ]
        for same in group_by(group.runs, lambda run: as_typed(run.seed)):
            if len(same) > 1 and same[0].seed is not None:
                paths = listed([str(run.path) for run in same])
                notes.append(
                    f"{paths} share seed {same[0].seed} of {group.name}, but differ; each is counted"
                )
    return notes


def shared_settings(groups: Sequence[Group]) -> dict[str, list[str]]:
    """What the names leave out: the settings of all groups, then those of each cell and each task."""
    readable = [group for group in groups if group.runs[0].config]
    everywhere = _agreed(readable) if readable else {}
    settings: dict[str, Config] = {"all groups": everywhere}
    for kind in ("cell", "task"):
        for same in group_by(readable, lambda group: getattr(group, kind)):  # noqa: B023
            settings[f"{kind} {getattr(same[0], kind)}"] = {
                key: value
                for key, value in _agreed(same).items()
                if key not in everywhere
                and (key.startswith(f"{kind}.") or (kind == "task" and key in same[0].differs))
            }
    settings["unless named"] = {
        key: value
        for group in readable
        for key, value in group.differs.items()
        if key not in group.name_parts | settings[f"task {group.task}"] and not is_unused_size(key, value)
    }
    return {
        scope: [f"{key}={as_typed(value)}" for key, value in entries.items()]
        for scope, entries in settings.items()
        if entries
    }


def _agreed(groups: Sequence[Group]) -> Config:
    hidden = varying(groups) | {CELL, TASK}
    return {key: value for key, value in groups[0].config.items() if key not in hidden}


def run_row(group: Group, run: Run) -> list[str]:
    numbers = [run.number("steps"), run.number("solved_at_step"), run.metrics.get("test/loss")]
    return [group.name, str(run.path), as_typed(run.seed), run.status, *map(number, numbers)]
