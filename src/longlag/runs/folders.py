"""Which numbered folder each job of a sweep gets, so that a sweep can grow."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.comparison import changes, limits_of, settings_of
from longlag.runs.continuing import why_not_these_limits
from longlag.runs.directory import RunDirectory


def assign_folders(path: Path, jobs: Sequence[Config]) -> list[Path]:
    """A job goes to the folder that holds its run, and a new job to the lowest free number.

    New jobs may join only a sweep that still has all its old ones. Otherwise its config has changed.
    """
    numbered = sorted((folder for folder in path.glob("*") if folder.name.isdecimal()), key=_number)
    stored = {folder: config for folder in numbered if (config := RunDirectory(folder).config())}
    left = {folder: settings_of(config) for folder, config in stored.items()}
    wanted = [settings_of(job) for job in jobs]

    def same_limits(folder: Path, job: int) -> bool:
        return limits_of(stored[folder]) == limits_of(jobs[job])

    def takes_limits(folder: Path, job: int) -> bool:
        return not why_not_these_limits(stored[folder], jobs[job], RunDirectory(folder))

    # Equal configs pair off first, so that a longer job does not extend a run that another job keeps.
    folders: dict[int, Path] = {}
    steps = [job.trainer.max_steps for job in jobs]
    for fits in (same_limits, takes_limits):
        for job in sorted(set(range(len(jobs))) - folders.keys(), key=lambda n: (steps[n] < 0, steps[n], n)):
            fitting = (folder for folder, old in left.items() if old == wanted[job] and fits(folder, job))
            if folder := next(fitting, None):
                folders[job] = folder
                del left[folder]
    new = [job for job in range(len(jobs)) if job not in folders]
    dropped = [folder for folder in left if not RunDirectory(folder).failed_at_once()]
    if new and dropped:
        folder = dropped[0]
        nearest = min(new, key=lambda job: len(changes(left[folder], wanted[job])))
        if changed := changes(left[folder], wanted[nearest]):
            raise LonglagError(
                f"{folder} holds a run with another config: {'; '.join(changed)}. "
                "Choose another directory, or add to this sweep by listing its old values beside the new."
            )
        raise LonglagError(why_not_these_limits(stored[folder], jobs[nearest], RunDirectory(folder)))
    taken = {*folders.values(), *dropped}
    free = (folder for number in count() if (folder := path / str(number)) not in taken)
    folders |= {job: next(free) for job in new}
    return [folders[job] for job in range(len(jobs))]


def _number(folder: Path) -> int:
    return int(folder.name)
