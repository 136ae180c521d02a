"""Lightning's Trainer, from the config's `trainer`, `callbacks` and `loggers`."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from longlag.config import Config, targets
from longlag.errors import LonglagError
from longlag.training.callbacks.checkpoints import CheckpointFiles
from longlag.training.data import TaskData

DEFAULT_VAL_INTERVAL, MIN_VAL_INTERVAL, MAX_VAL_INTERVAL = 100, 25, 500
OWN_OPTIONS = {"max_epochs", "limit_val_batches", "limit_test_batches"}
"""Options that keep Lightning's names, but count the task's epochs and batches, which it never sees."""


def make_trainer(config: Config, **arguments: Any) -> pl.Trainer:
    """A Trainer for one endless epoch, with the config's options and then `arguments`."""
    options: dict[str, Any] = {
        name: _built(f"trainer.{name}", value)
        for name, value in config.trainer.model_dump(exclude=OWN_OPTIONS).items()
    }
    plugins = options.get("plugins") or []
    plugins = plugins if isinstance(plugins, list) else [plugins]
    with quiet():
        # A job of a Slurm array is a run of its own, and submitit does the requeueing.
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            if not config.trainer.distributed:
                plugins.append(LightningEnvironment())
            elif SLURMEnvironment.detect():
                plugins.append(SLURMEnvironment(auto_requeue=False))
        options |= {
            "max_epochs": -1,
            "min_epochs": 0,  # with min_steps, Lightning would otherwise wait for the epoch's end
            "check_val_every_n_epoch": None,
            "inference_mode": False,
            "use_distributed_sampler": False,
            "plugins": [CheckpointFiles(), *plugins],
        }
        try:
            return pl.Trainer(**options | arguments)
        except (MisconfigurationException, RuntimeError, TypeError, ValueError) as error:
            raise LonglagError(f"Lightning refuses these trainer options: {error}") from error


def step_limits(config: Config, data: TaskData) -> dict[str, int]:
    """Lightning's `max_steps` and `val_check_interval`, which may follow from the task's epochs."""
    options = config.trainer
    parts, steps, interval = options.accumulate_grad_batches, options.max_steps, DEFAULT_VAL_INTERVAL
    if epoch := steps_per_epoch(config, data):
        interval = min(math.ceil(epoch * math.ceil(MIN_VAL_INTERVAL / epoch)), MAX_VAL_INTERVAL)
        if options.max_epochs:
            limit = math.ceil(epoch * options.max_epochs)
            steps = limit if steps < 0 else min(steps, limit)
    return {"max_steps": steps, "val_check_interval": (options.val_check_interval or interval) * parts}


def steps_per_epoch(config: Config, data: TaskData) -> float | None:
    """None for a task that never repeats its data."""
    if not (batches := data.task.epoch_batches()):
        return None
    ranks = make_trainer(config).world_size if config.trainer.distributed else 1
    return batches / (config.trainer.accumulate_grad_batches * (1 if data.carries_state else ranks))


def build_all(key: str, sections: dict[str, Any], run: Path) -> list[Any]:
    """The user's callbacks or loggers, in the config's order."""
    built = []
    for name, section in targets.replaced(sections, targets.RUN_DIR, str(run)).items():
        built.append(targets.instantiate(f"{key}.{name}", section))
        folder = getattr(built[-1], "dirpath" if key == "callbacks" else "log_dir", None)
        if folder and Path(folder).resolve() in (run.resolve(), run.resolve() / "checkpoints"):
            raise LonglagError(
                f"{key}.{name} would write over the run's files in {folder}. Give it a subfolder."
            )
    return built


def _built(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_built(key, item) for item in value]
    return targets.instantiate(key, value) if isinstance(value, dict) and "_target_" in value else value


@contextmanager
def quiet() -> Iterator[None]:
    """Silence Lightning's notices and tips, which every job of a sweep would repeat."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", r".*LeafSpec")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
