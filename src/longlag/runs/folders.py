"""Which numbered folder each job of a sweep gets, so that a sweep can grow."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.directory import LIMITS, RunDirectory, changes


def assign_folders(path: Path, jobs: Sequence[Config]) -> list[Path]:
    """A job goes to the folder that holds its run, and a new job to the lowest free number.

    New jobs may join only a sweep that still has all its old ones. Otherwise its config has changed.
    """
    numbered = [folder for folder in path.glob("*") if folder.name.isdecimal()]
    stored = {
        folder: config.flat()
        for folder in sorted(numbered, key=lambda folder: int(folder.name))
        if (config := RunDirectory(folder).config())
    }
    wanted = [job.flat() for job in jobs]
    # Equal configs pair off first, so that a longer job does not extend a run that another job keeps.
    folders: dict[int, Path] = {}
    left = dict(stored)
    by_length = sorted(range(len(jobs)), key=lambda job: (wanted[job][LIMITS[0]] < 0, wanted[job][LIMITS[0]]))
    for fits in (dict.__eq__, lambda old, new: not changes(old, new)):
        for job in by_length:
            fitting = (folder for folder, old in left.items() if fits(old, wanted[job]))
            if job not in folders and (folder := next(fitting, None)):
                folders[job] = folder
                del left[folder]
    new = [job for job in range(len(jobs)) if job not in folders]
    dropped = [folder for folder in left if not RunDirectory(folder).failed_at_once()]
    if new and dropped:
        nearest = min((changes(stored[dropped[0]], wanted[job]) for job in new), key=len)
        advice = "Choose another directory, or add to this sweep by listing its old values beside the new."
        if all(change.startswith(LIMITS) for change in nearest):
            advice = "A run's limit can only be raised."
        raise LonglagError(f"{dropped[0]} holds a run with another config: {'; '.join(nearest)}. {advice}")
    taken = {*folders.values(), *dropped}
    free = (folder for number in count() if (folder := path / str(number)) not in taken)
    folders |= {job: next(free) for job in new}
    return [folders[job] for job in range(len(jobs))]
