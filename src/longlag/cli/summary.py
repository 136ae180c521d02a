"""The end of a sweep: its report, and a count of how its jobs stand."""

import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path

from longlag.errors import LonglagError
from longlag.runs.directory import RunDirectory, locked, runs_below
from longlag.runs.format import ENDED


def close_sweep(path: Path, jobs: list[Path], report: bool) -> bool:
    """Whether every job has ended. Without `jobs`, all the runs below `path` count."""
    counts = Counter(map(_settled_status, jobs or runs_below(path)))
    try:
        if report and counts:
            from longlag.report import write_report

            write_report([path])
    finally:
        total = f"{counts.total()} job{'s' * (counts.total() != 1)}"
        if counts:
            print(f"{total} in {path}: " + ", ".join(f"{n} {status}" for status, n in counts.items()))
        if counts.keys() - ENDED:
            print(f"To go on, run the same command with hydra.sweep.dir={shlex.quote(str(path))}")
    return not counts.keys() - ENDED


def _settled_status(job: Path) -> str:
    """A job that says `running` but has no process was killed."""
    directory = RunDirectory(job)
    result = directory.result()
    if result.get("status") == "running":
        with suppress(LonglagError, OSError), locked(job):
            result = directory.result()
            if result["status"] == "running":
                result["status"] = "interrupted"
                directory.write_result(result)
    return result.get("status", "not started")
