"""The command line as people type it, put the way Hydra needs it."""

import re
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

_SWEEP_FLAGS = ("-m", "--multirun")
_PATH_KEY = re.compile(r"\+*(\w[\w.]*[._](path|dir)|init_from)")


def for_hydra(argv: list[str]) -> list[str]:
    # Hydra takes its overrides in one row, so -m cannot stand among them.
    words = sorted(map(_with_readable_path, argv), key=lambda word: word not in _SWEEP_FLAGS)
    if Path("conf").is_dir() and not any(word.startswith(("--config-dir", "-cd")) for word in words):
        words.insert(0, "--config-dir=conf")
    return _with_run_dir(words)


def _with_readable_path(word: str) -> str:
    """A shell leaves the ~ in `task.path=~/données.csv` alone, and Hydra reads neither it nor the é."""
    key, _, value = word.partition("=")
    if not _PATH_KEY.fullmatch(key):
        return word
    value = re.sub(r"""(^|,)(['"]?)~(?=/)""", lambda found: f"{found[1]}{found[2]}{Path.home()}", value)
    try:
        OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        if '"' not in value and not value.startswith("'") and all(paths := value.split(",")):
            value = ",".join(f'"{path}"' for path in paths)
    return f"{key}={value}"


def _with_run_dir(words: list[str]) -> list[str]:
    """Without -m, Hydra would ignore hydra.sweep.dir, and the same command would not continue the run."""
    for index, word in enumerate(words):
        key, _, value = word.partition("=")
        if key == "hydra.sweep.dir" and not any("hydra.run.dir" in other for other in words):
            return [*words[:index], f"hydra.run.dir={value}", *words[index:]]
    return words
