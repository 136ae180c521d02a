"""The names of a run's files, their format number, and how an older file is brought up to date."""

import json
from pathlib import Path
from typing import Any

from longlag.errors import LonglagError

FORMAT = 1
"""The version of result.json, task.json and the checkpoints. A new key that may be absent keeps it."""

CONFIG, RESULT, TASK, METRICS = "config.yaml", "result.json", "task.json", "metrics.csv"
GRADIENT_FLOW, DIAGNOSTICS = "gradient_flow.parquet", "diagnostics.parquet"
TRACEBACK = "traceback.txt"
FLOW_COLUMNS = ("step", "source", "layer", "state", "lag", "log10_norm", "q10", "q90", "count")

Values = dict[str, Any]


def checked(values: Any, path: Path) -> Values:
    """What was read from `path`, if this version of longlag can use it."""
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise LonglagError(f"{path} was not written by longlag.")
    if values["format"] > FORMAT:
        raise LonglagError(f"{path} was written by a later version of longlag. Upgrade to open it.")
    return values


def read_json(path: Path) -> Values:
    """The values in one of a run's JSON files."""
    try:
        values = json.loads(path.read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise LonglagError(f"{path} is damaged: {error}") from None
    return checked(values, path)
