"""A trained run, opened on the CPU."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longlag.errors import LonglagError
from longlag.models.model import SequenceModel, Sizes
from longlag.registry import make_task
from longlag.runs.directory import RunDirectory
from longlag.runs.format import TASK, read_checkpoint
from longlag.runs.plugins import check_no_plugins_inside, check_targets, registries
from longlag.runs.sources import check_unedited
from longlag.task import Task
from longlag.training.setup import build_model


@dataclass(frozen=True)
class SavedRun:
    """A run's config, its task, and its model in eval mode as it was after `step` steps."""

    config: dict[str, Any]
    task: Task
    model: SequenceModel
    step: int


def load_run(run_dir: str | Path, checkpoint: str | Path = "best", allow_edited: bool = False) -> SavedRun:
    """Open a run at its `best` or `last` checkpoint, or at a checkpoint file. Reads none of its data.

    Nothing is imported from inside the run. If the code of its model or its task has been edited since it
    was trained, it opens only with `allow_edited`.
    """
    directory = RunDirectory(Path(run_dir))
    config = directory.config()
    if config is None:
        raise LonglagError(
            f"{run_dir} is not a run's directory: it has no config.yaml. A sweep's runs are its subfolders."
        )
    check_no_plugins_inside(directory.path)
    for kind, name in config.plugins():
        if name not in registries()[kind].all():
            raise LonglagError(
                f"{run_dir} needs the {kind} {name!r}, which is neither installed nor in "
                f"{Path.cwd() / 'plugins'}. Open the run from the directory in which it was trained."
            )
    check_targets(config, directory.path)
    saved = read_checkpoint(
        directory.checkpoint(str(checkpoint)) if checkpoint in ("best", "last") else Path(checkpoint)
    )
    if note := check_unedited(config, directory, ("cell", "task"), allow_edited):
        logging.getLogger(__name__).warning(note)
    task = make_task(config.task.name, **config.task.options)
    task.fitted = directory.read_json(TASK).get("fitted", {})
    with torch.random.fork_rng(devices=[]):
        model = build_model(config, Sizes(**saved["sizes"]))
    load_weights(model, saved["state_dict"])
    return SavedRun(config.model_dump(), task, model.eval(), saved["global_step"])


def load_weights(model: SequenceModel, state_dict: dict[str, torch.Tensor]) -> None:
    """Load the weights of a checkpoint, which names them as the LightningModule does."""
    try:
        model.load_state_dict({name.removeprefix("model."): value for name, value in state_dict.items()})
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise LonglagError(f"The checkpoint does not fit the cell as it is written now. {reason}") from None
