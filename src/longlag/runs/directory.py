"""A run's directory: reading and writing its files, and who may write there."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import yaml

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs import format
from longlag.runs.atomic import replacing

_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may be built without its C parser


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a directory against other processes. The system frees it if this one dies."""
    file = path / ".lock"
    if file.is_file() and file.stat().st_size:  # taking the lock would empty it
        raise LonglagError(f"{file} was not written by longlag. Choose another directory.")
    lock = filelock.FileLock(file, blocking=False)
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


def runs_below(path: Path) -> list[Path]:
    """`path` if it is a run, or else the runs in its subfolders."""
    if (path / format.CONFIG).is_file() and (path / format.RESULT).is_file():
        return [path]
    folders = sorted(path.glob("[!.]*/"), key=lambda folder: (len(folder.name), folder.name))
    return [run for folder in folders if not folder.is_symlink() for run in runs_below(folder)]


class RunDirectory:
    """The files of one run. Of a distributed run's processes, only the first `writes`."""

    def __init__(self, path: Path, writes: bool = True) -> None:
        self.path = path
        self.writes = writes

    def checkpoint(self, name: str) -> Path:
        return self.path / format.CHECKPOINTS / f"{name}.ckpt"

    def write(self, name: str | Path, content: str | bytes | Callable[[BinaryIO], object]) -> None:
        """Replace a file with a text, with bytes, or with what a function writes."""
        if not self.writes:
            return
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            if callable(content):
                content(file)
            else:
                file.write(content.encode() if isinstance(content, str) else content)

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format": format.FORMAT, **values}, indent=2, allow_nan=False) + "\n")

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's values, or none if there is no such file."""
        path = self.path / name
        return format.read_json(path) if path.is_file() else {}

    def result(self) -> dict[str, Any]:
        return self.read_json(format.RESULT)

    def write_result(self, result: dict[str, Any]) -> None:
        self.write_json(format.RESULT, _finite(result))

    def config(self) -> Config | None:
        """The stored config, with defaults for the keys that longlag has gained since."""
        path = self.path / format.CONFIG
        try:
            return Config.parse(yaml.load(path.read_bytes(), _SAFE_LOADER)) if path.is_file() else None
        except (LonglagError, yaml.YAMLError) as error:
            raise LonglagError(f"{path} is not the config of a longlag run: {error}") from None

    def write_config(self, config: Config) -> None:
        self.write(format.CONFIG, yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True))

    def overrides(self) -> dict[str, str]:
        """The keys that the user set for this run, with their values as typed."""
        return self.read_json(format.OVERRIDES).get("typed", {})

    def swept(self) -> dict[str, str]:
        """Those of the overrides in which the jobs of its sweep differ."""
        stored = self.read_json(format.OVERRIDES)
        return {key: stored["typed"][key] for key in stored.get("swept", ())}

    def write_overrides(self, typed: dict[str, str], swept: list[str]) -> None:
        if (self.overrides(), list(self.swept())) != (typed, swept):
            self.write_json(format.OVERRIDES, {"typed": typed, "swept": swept})

    def failed_at_once(self) -> bool:
        """Whether the run failed before its first checkpoint, and so has nothing to lose."""
        return self.result().get("status") == "failed" and not self.checkpoint("last").exists()

    def keep_finished(self) -> str:
        """Copy the run as it has finished into a folder of its own, and return that folder's name."""
        folder = f"{format.EARLIER}/step_{self.result()['steps']}"
        RunDirectory(self.path / folder).result()  # raises if the folder holds another program's files
        # result.json comes last, so that a copy which a kill has cut short is not taken for a run.
        for name in (format.CONFIG, *reversed(format.OUTCOME_FILES)):
            if (self.path / name).is_file():
                with (self.path / name).open("rb") as original:
                    self.write(f"{folder}/{name}", lambda copy: shutil.copyfileobj(original, copy))
        return folder


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
