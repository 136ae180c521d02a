"""A run's directory: its files, and who may write there."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import yaml

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.atomic import replacing
from longlag.runs.format import FORMAT, read_json

CHOICES = ("cell.name", "task.name", "optimizer.name")
LIMITS = ("trainer.max_steps", "trainer.max_epochs")
ENDED = {"finished", "diverged"}
"""The statuses of a run that is not tried again."""
RUN_FILES = (
    *("result.json", "task.json", "metrics.csv", "traceback.txt", "checkpoints/last.ckpt"),
    *("checkpoints/best.ckpt", "gradient_flow.parquet", "diagnostics.parquet"),
)
"""What a run writes after its config.yaml."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a directory against other processes. The system frees it if this one dies."""
    lock = filelock.FileLock(path / ".lock", blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise LonglagError(
            f"{path} is in use by another longlag process. Wait for it, or choose another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()


class RunDirectory:
    """The files of one run. Of a distributed run's processes, only the first `writes`."""

    def __init__(self, path: Path, writes: bool = True) -> None:
        self.path = path
        self.writes = writes

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def write(self, name: str | Path, content: str | Callable[[BinaryIO], object]) -> None:
        """Replace a file with a text, or with what a function writes."""
        if not self.writes:
            return
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                content(file)

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **values}, indent=2, allow_nan=False) + "\n")

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's values, or none if there is no such file."""
        path = self.path / name
        return read_json(path) if path.is_file() else {}

    def result(self) -> dict[str, Any]:
        return self.read_json("result.json")

    def write_result(self, result: dict[str, Any]) -> None:
        self.write_json("result.json", _finite(result))

    def config(self) -> Config | None:
        path = self.path / "config.yaml"
        try:
            return Config.parse(yaml.safe_load(path.read_bytes())) if path.is_file() else None
        except (LonglagError, yaml.YAMLError) as error:
            raise LonglagError(f"{path} is not the config of a longlag run: {error}") from None

    def write_config(self, config: Config) -> None:
        self.write("config.yaml", yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True))

    def failed_at_once(self) -> bool:
        """Whether the run failed before its first checkpoint, and so has nothing to lose."""
        return self.result().get("status") == "failed" and not self.checkpoint("last").exists()

    def check_continues(self, config: Config) -> None:
        """Raise unless the directory is free for `config`, or holds the same run with limits no higher."""
        stored = self.config()
        if stored is None:
            self._check_free()
        elif not self.failed_at_once() and (changed := changes(stored.flat(), config.flat())):
            raise LonglagError(
                f"{self.path} holds a run with another config: {'; '.join(changed)}. "
                "Choose another directory. Only raising trainer.max_steps or max_epochs continues a run."
            )

    def _check_free(self) -> None:
        if (self.path / "multirun.yaml").exists():
            raise LonglagError(
                f"{self.path} holds a sweep. Add -m to continue it, or choose another directory."
            )
        found = [name for name in RUN_FILES if (self.path / name).exists()]
        if found and self.writes:
            raise LonglagError(
                f"{self.path} has no config.yaml, and a run would overwrite its {', '.join(found)}. "
                "Choose another directory."
            )


def changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """What keeps a run with the flat config `old` from going on under `new`.

    Another cell, task or optimizer is one change, whatever options only one of the two has.
    """
    chosen = tuple(key.removesuffix("name") for key in CHOICES if old[key] != new[key])
    return [
        f"{key} is {old.get(key)!r} there and {new.get(key)!r} now"
        for key in old | new
        if (key in old and key in new) or not key.startswith(chosen)
        if old.get(key) != new.get(key) and not (key in LIMITS and _limit(new[key]) > _limit(old[key]))
    ]


def _limit(value: int | None) -> float:
    return math.inf if value is None or value < 0 else value


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
