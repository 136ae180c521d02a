"""Finds run directories and reads them. A damaged file costs its own content, and never the run."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.report.read.profiles import read_profiles
from longlag.report.read.run import DAMAGE, Run
from longlag.runs.directory import RunDirectory
from longlag.runs.format import (
    CONFIG,
    GRADIENT_FLOW,
    INNER_FOLDERS,
    METRICS,
    OVERRIDES,
    RESULT,
    TASK,
    Values,
    read_json,
)
from longlag.runs.sources import versions_of

Places = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_RUN_FILES = {CONFIG, RESULT, METRICS, GRADIENT_FLOW}


def paths_of(places: Places) -> list[Path]:
    """One directory or any number of them, as a list."""
    if isinstance(places, str | os.PathLike):
        return [Path(places).expanduser()]
    return [path for place in places for path in paths_of(place)]


def read_runs(dirs: Sequence[Path]) -> list[Run]:
    """Every run in or below `dirs`, once each."""
    for folder in dirs:
        if not folder.is_dir():
            raise LonglagError(f"{folder} is not a directory. Give the directory of a run or of a sweep.")
    seen: set[Path] = set()
    paths = [path for folder in dirs for path in _run_directories(folder, seen)]
    # Decoding and reducing the profiles is most of the work, and releases the interpreter's lock.
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        found = list(pool.map(_read_run, paths))
    if not found:
        raise LonglagError(
            f"No runs in {', '.join(map(str, dirs))}: no directory there holds a run's result.json."
        )
    for (run, _), labels in zip(found, versions_of([result for _, result in found]), strict=True):
        run.versions |= labels
    return [run for run, _ in found]


def _flattened(tree: object, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one with dotted keys. Values that cannot be compared or hashed become text."""
    flat: dict[str, Any] = {}
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            plain = isinstance(value, str | int | float | None) and value == value
            flat[f"{prefix}{key}"] = value if plain else str(value)
    return flat


def _run_directories(folder: Path, seen: set[Path]) -> Iterator[Path]:
    for parent, children, files in os.walk(folder, followlinks=True):
        path = Path(parent)
        if (real := path.resolve()) in seen:
            children.clear()
            continue
        seen.add(real)
        present = _RUN_FILES.intersection(files)
        is_run = len(present) > 1 or any(_only_a_run_has(path / name) for name in present)
        inner = INNER_FOLDERS if is_run else ()
        wanted = (name for name in children if not name.startswith(".") and name not in inner)
        children[:] = sorted(wanted, key=lambda name: (len(name), name))
        if is_run:
            yield path


def _only_a_run_has(file: Path) -> bool:
    """Whether a lone file is the start or the remains of a run: other tools use these names too."""
    try:
        if file.name == CONFIG:
            return {"cell.name", "task.name"} <= _read_config(file).keys()
        return file.name == GRADIENT_FLOW or (file.name == RESULT and b'"format"' in file.read_bytes())
    except DAMAGE:
        return False


def _read_run(path: Path) -> tuple[Run, Values]:
    """The run, and its result as it is stored."""
    run = Run(path)
    result = run.read(RESULT, _read_result) or {}
    run.result = _flattened({key: value for key, value in result.items() if key != "sources"})
    run.status = "unreadable" if run.damage else run.result.get("status", "not started")
    run.config = run.read(CONFIG, _read_config) or {}
    run.typed = run.read(OVERRIDES, lambda _: _flattened(RunDirectory(path).overrides())) or {}
    if run.status != "unreadable":
        run.curves = run.read(METRICS, _read_curves)
        run.profiles = run.read(GRADIENT_FLOW, lambda file: read_profiles(file, run.truncate))
    if result:
        fingerprint = run.read(TASK, lambda file: read_json(file).get("fingerprint"))
        run.versions["data"] = run.result["fingerprint"] = str(fingerprint) if fingerprint else None
    elif run.curves is not None:
        run.status = "unreadable"
        run.damage.append(f"{RESULT} is missing")
    return run, result


def _read_result(path: Path) -> Values:
    result = read_json(path)
    if not isinstance(result.get("status"), str):
        raise ValueError("it has no status")
    versions_of([result])  # a damaged record of its sources should cost this run, and not the whole report
    return result


def _read_config(path: Path) -> dict[str, Any]:
    stored = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if not _flattened(stored):
        raise ValueError("it has no keys")
    # Parsing gives the keys that came after a run was written their defaults, or those would set it apart.
    with suppress(LonglagError):
        stored = Config.parse(stored).flat()
    return _flattened(stored)


def _read_curves(path: Path) -> pd.DataFrame | None:
    # The last line of a run in progress may be cut short, even in the middle of a number.
    whole_lines = path.read_bytes().rpartition(b"\n")[0]
    if not whole_lines:
        return None
    curves = pd.read_csv(io.BytesIO(whole_lines), dtype=float, index_col=False)
    return curves if curves["step"].is_monotonic_increasing else curves.sort_values("step", kind="stable")
