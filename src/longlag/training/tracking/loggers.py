"""How a scalar reaches metrics.csv, wandb, the user's loggers and `trainer.callback_metrics`."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger

from longlag.errors import LonglagError
from longlag.runs.history import History


def log_scalars(trainer: pl.Trainer, scalars: Mapping[str, float]) -> None:
    """What `self.log_dict` does, but in float64, and from any hook or none."""
    tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in scalars.items()}
    trainer.callback_metrics.update(tensors)
    for logger in trainer.loggers:
        if isinstance(logger, HistoryLogger):
            logger.record(scalars, own=True)
        else:
            logger.log_metrics(dict(scalars), step=trainer.global_step)
        logger.save()


class HistoryLogger(Logger):
    """The run's history as a Lightning logger, so that it also holds what the user's callbacks log."""

    trainer: pl.Trainer

    def __init__(self, history: History) -> None:
        super().__init__()
        self.history = history
        self._is_own: dict[str, bool] = {}

    @property
    def save_dir(self) -> str:
        return str(self.history.directory.path)

    @property
    def name(self) -> str:
        """A ModelCheckpoint without a `dirpath` writes under this name, apart from the run's checkpoints."""
        return "lightning"

    @property
    def version(self) -> str:
        return ""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # Lightning's `step` lags by one, and its epoch never ends. A row's step counts the updates done.
        self.record({name: v for name, v in metrics.items() if name not in ("epoch", "step")}, own=False)

    def record(self, scalars: Mapping[str, Any], own: bool) -> None:
        """Add to this step's row. A column is either longlag's `own` or a callback's, and never a mixture."""
        for name in scalars:
            if self._is_own.setdefault(name, own) != own:
                raise LonglagError(f"A callback logs {name!r}, as longlag does itself. Give it another name.")
        numbers = {name: value if type(value) is int else float(value) for name, value in scalars.items()}
        self.history.log(self.trainer.global_step, numbers)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in config.yaml."""
