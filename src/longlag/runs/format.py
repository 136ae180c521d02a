"""The names of a run's files, and their format number.

A file may gain keys without a new number, as long as its reader says what their absence means. That is how
the runs of earlier versions open: `Config` has a default for each later key, `comparison` takes an absent
option for its default, and `sources.recorded` reads the two hashes that version 0.1.0 kept.
"""

import json
from pathlib import Path
from typing import Any

from longlag.errors import LonglagError

FORMAT = 1
"""The version of the JSON files and the checkpoints."""

CONFIG, RESULT, TASK, METRICS = "config.yaml", "result.json", "task.json", "metrics.csv"
GRADIENT_FLOW, DIAGNOSTICS = "gradient_flow.parquet", "diagnostics.parquet"
OVERRIDES, TRACEBACK = "overrides.json", "traceback.txt"
CHECKPOINTS, EARLIER, SOURCE, WANDB = INNER_FOLDERS = ("checkpoints", "earlier", "source", "wandb")
OUTCOME_FILES = (
    *(RESULT, TASK, METRICS, GRADIENT_FLOW, DIAGNOSTICS, TRACEBACK),
    *(f"{CHECKPOINTS}/last.ckpt", f"{CHECKPOINTS}/best.ckpt"),
)
"""What training writes."""
SWEEP = "multirun.yaml"
"""Marks the directory of a sweep."""
FLOW_COLUMNS = ("step", "source", "layer", "state", "lag", "log10_norm", "q10", "q90", "count")
ENDED = {"finished", "diverged"}
"""The statuses of a run that is not tried again."""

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


def read_checkpoint(path: Path) -> Values:
    """A checkpoint's tensors, on the CPU, and its plain values. Nothing in the file is executed."""
    import pickle

    import torch

    if not path.is_file():
        raise LonglagError(f"There is no checkpoint {path}. A run writes `best` and `last` at validation.")
    try:
        return checked(torch.load(path, map_location="cpu", weights_only=True), path)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise LonglagError(f"{path} is damaged, or is not a longlag checkpoint.") from error
