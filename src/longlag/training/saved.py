"""A trained run, opened on the CPU."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longlag.errors import LonglagError
from longlag.models.model import SequenceModel, Sizes
from longlag.registry import Registry, blocks, cells, make_task, tasks
from longlag.runs.directory import RunDirectory
from longlag.runs.format import checked
from longlag.task import Task
from longlag.training.setup import build_model


@dataclass(frozen=True)
class SavedRun:
    """A run's config, its task, and its model in eval mode as it was after `step` steps."""

    config: dict[str, Any]
    task: Task
    model: SequenceModel
    step: int


def load_run(run_dir: str | Path, checkpoint: str | Path = "best") -> SavedRun:
    """Open a run at its `best` or `last` checkpoint, or at a checkpoint file. Reads none of its data."""
    directory = RunDirectory(Path(run_dir))
    config = directory.config()
    if config is None:
        raise LonglagError(
            f"{run_dir} is not a run's directory: it has no config.yaml. A sweep's runs are its subfolders."
        )
    registries: dict[str, Registry[Any]] = {"cell": cells, "block": blocks, "task": tasks}
    for kind, name in config.plugins():
        registry = registries[kind]
        if name not in registry.all():
            raise LonglagError(
                f"{run_dir} needs the {registry.kind} {name!r}, which is neither installed nor in "
                f"{Path.cwd() / 'plugins'}. Open the run from the directory in which it was trained."
            )
    saved = read_checkpoint(
        directory.checkpoint(str(checkpoint)) if checkpoint in ("best", "last") else Path(checkpoint)
    )
    task = make_task(config.task.name, **config.task.options)
    task.fitted = directory.read_json("task.json").get("fitted", {})
    with torch.random.fork_rng(devices=[]):
        model = build_model(config, Sizes(**saved["sizes"]))
    load_weights(model, saved["state_dict"])
    return SavedRun(config.model_dump(), task, model.eval(), saved["global_step"])


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise LonglagError(f"There is no checkpoint {path}. A run writes `best` and `last` at validation.")
    try:
        return checked(torch.load(path, map_location="cpu", weights_only=True), path)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise LonglagError(f"{path} is damaged, or is not a longlag checkpoint.") from error


def load_weights(model: SequenceModel, state_dict: dict[str, torch.Tensor]) -> None:
    """Load the weights of a checkpoint, which names them as the LightningModule does."""
    try:
        model.load_state_dict({name.removeprefix("model."): value for name, value in state_dict.items()})
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise LonglagError(f"The checkpoint does not fit the cell as it is written now. {reason}") from None
