"""The callback that takes lag profiles of the recurrent layers in any LightningModule."""

from functools import partial
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import WandbLogger

from longlag.training.tracking.watcher import Profiles


class GradientFlowCallback(Profiles, pl.Callback):
    """What `watch` does, on the first batch of the optimizer's steps 0, `every`, and so on.

    The charts go to the trainer's `WandbLogger`, and the scalars to all of its loggers.
    """

    def __init__(self, every: int = 100) -> None:
        super().__init__(every)
        self._step: int | None = None
        self._unsent = False

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        step = trainer.global_step
        # With several optimizers, `global_step` can pass a multiple of `every` without landing on it.
        if self._step is None or step // self.every != self._step // self.every:
            self._step, self._unsent = step, True
            self.profiles.pop(step, None)
            self._attach(module, lambda path: step)

    def on_before_backward(self, *_: Any) -> None:
        self.remove()  # activation checkpointing would call the layers a second time

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.remove()
        unsent, self._unsent = self._unsent, False
        if unsent and trainer.is_global_zero and self._step is not None and self._step in self.profiles:
            for logger in trainer.loggers:
                log = partial(logger.log_metrics, step=self._step)
                if isinstance(logger, WandbLogger):
                    self._log(self._step, log)
                else:
                    log(self.profiles[self._step].scalars())

    def on_exception(self, *_: Any) -> None:
        self.remove()

    def on_train_end(self, *_: Any) -> None:
        self.remove()
        self._step = None
