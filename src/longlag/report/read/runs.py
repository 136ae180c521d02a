"""Finds run directories and reads them. A damaged file costs its own content, and never the run."""

import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml

from longlag.errors import LonglagError
from longlag.report.read.profiles import Profiles, read_profiles
from longlag.runs.format import FORMAT, INNER_FOLDERS

T = TypeVar("T")
Places = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

OUTCOMES = ("finished", "diverged", "failed", "unfinished", "unreadable")
FLOW_FILE = "gradient_flow.parquet"
DAMAGE = (OSError, ValueError, KeyError, yaml.YAMLError, pa.ArrowException)
"""What reading a damaged file raises."""
_RUN_FILES = {"config.yaml", "result.json", "metrics.csv", FLOW_FILE}


@dataclass(eq=False)
class Run:
    """One run's directory. `config` and `result` have dotted keys; `damage` has a line for each bad file."""

    path: Path
    status: str = "not started"
    config: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    curves: pd.DataFrame | None = None
    profiles: Profiles | None = None
    typed: dict[str, str] = field(default_factory=dict)
    """The keys and values on the command line that made it."""
    damage: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        """The status as one of `OUTCOMES`."""
        return self.status if self.status in OUTCOMES else "unfinished"

    @property
    def seed(self) -> Any:
        return self.config.get("seed", self.result.get("seed"))

    @property
    def metrics(self) -> dict[str, float]:
        entries = (key.partition("metrics.") for key in self.result)
        return {name: self.number(f"metrics.{name}") for before, _, name in entries if not before}

    @property
    def solved(self) -> bool:
        return not math.isnan(self.number("solved_at_step"))

    @property
    def val_loss(self) -> float:
        """The best validation loss; infinity if the run diverged, and nan if it has not ended."""
        if self.status != "finished":
            return math.inf if self.status == "diverged" else math.nan
        values = self.curve("val/loss")[1]
        return self.metrics.get("val/loss", float(values.min()) if len(values) else math.nan)

    @property
    def truncate(self) -> float:
        """The number of steps that training sends the gradient back through."""
        steps = self.config.get("training.truncate")
        return steps if isinstance(steps, int) else math.inf

    def version(self, entry: str) -> str:
        """A short form of a hash in the result, or "" if it is not known."""
        return str(self.result.get(entry) or "")[:8]

    def number(self, key: str) -> float:
        """A number of result.json, or nan."""
        return _number(self.result.get(key))

    def curve(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which `key` was logged as a finite number, and those numbers."""
        return self._finite_curves.get(key, (np.empty(0), np.empty(0)))

    @cached_property
    def _finite_curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        if self.curves is None:
            return {}
        steps, columns = self.curves["step"].to_numpy(), self.curves.to_numpy().T
        named = zip(self.curves.columns, columns, np.isfinite(columns), strict=True)
        return {key: (steps[finite], values[finite]) for key, values, finite in named}

    def read(self, name: str, reader: Callable[[Path], T]) -> T | None:
        """What `reader` makes of one of the run's files; None if it is absent or damaged."""
        try:
            return reader(self.path / name)
        except FileNotFoundError:
            if self.status == "finished" and name in ("config.yaml", "metrics.csv"):
                self.damage.append(f"{name} is missing")
        except DAMAGE as error:
            reason = str(error).strip().partition("\n")[0][:160]
            self.damage.append(f"{name} cannot be read: {reason}")
        return None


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
        runs = list(pool.map(_read_run, paths))
    if not runs:
        raise LonglagError(
            f"No runs in {', '.join(map(str, dirs))}: no directory there holds a run's result.json."
        )
    return runs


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
        if file.name == "config.yaml":
            return {"cell.name", "task.name"} <= _read_config(file).keys()
        return file.name == FLOW_FILE or (file.name == "result.json" and b'"format"' in file.read_bytes())
    except DAMAGE:
        return False


def _read_run(path: Path) -> Run:
    run = Run(path)
    run.result = run.read("result.json", _read_result) or {}
    run.status = "unreadable" if run.damage else run.result.get("status", "not started")
    run.config = run.read("config.yaml", _read_config) or {}
    if run.status != "unreadable":
        run.curves = run.read("metrics.csv", _read_curves)
        run.profiles = run.read(FLOW_FILE, lambda file: read_profiles(file, run.truncate))
    if run.result:
        run.result["fingerprint"] = run.read("task.json", _read_fingerprint)
    if not run.result and run.curves is not None:
        run.status = "unreadable"
        run.damage.append("result.json is missing")
    return run


def _read_result(path: Path) -> dict[str, Any]:
    result = json.loads(path.read_bytes())
    if isinstance(result, dict) and _number(result.get("format")) > FORMAT:
        raise ValueError(f"its format {result['format']} is newer than {FORMAT}; upgrade longlag")
    if not isinstance(result, dict) or not isinstance(result.get("status"), str):
        raise ValueError("it has no status")
    return _flattened(result)


def _read_fingerprint(path: Path) -> str | None:
    """The hash of the task's data files."""
    task = json.loads(path.read_bytes())
    return str(task["fingerprint"]) if isinstance(task, dict) and task.get("fingerprint") else None


def _read_config(path: Path) -> dict[str, Any]:
    config = _flattened(yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    if not config:
        raise ValueError("it has no keys")
    return config


def _read_curves(path: Path) -> pd.DataFrame | None:
    # The last line of a run in progress may be cut short, even in the middle of a number.
    whole_lines = path.read_bytes().rpartition(b"\n")[0]
    if not whole_lines:
        return None
    curves = pd.read_csv(io.BytesIO(whole_lines), dtype=float, index_col=False)
    return curves if curves["step"].is_monotonic_increasing else curves.sort_values("step", kind="stable")


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan
