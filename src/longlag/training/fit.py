"""One run in Lightning: train, close with a validation and a probe, and test the best weights."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.directory import RunDirectory
from longlag.runs.history import History
from longlag.runs.result import title_of
from longlag.training.callbacks.checkpoints import CheckpointFiles, Checkpoints
from longlag.training.callbacks.interruption import SaveOnSignal
from longlag.training.callbacks.monitor import Diverged, Monitor
from longlag.training.callbacks.probe import Probe
from longlag.training.callbacks.progress import Progress
from longlag.training.data import TaskData
from longlag.training.module import SequenceModule
from longlag.training.setup import Setup

if TYPE_CHECKING:
    from longlag.training.tracking import Tracker

DEFAULT_VAL_INTERVAL, MIN_VAL_INTERVAL, MAX_VAL_INTERVAL = 100, 25, 500
OWN_OPTIONS = {"max_epochs", "limit_val_batches", "limit_test_batches"}
"""Options that keep Lightning's names, but count the task's epochs and batches, which it never sees."""


class Fit:
    """Trains one run, and keeps `result` up to date as it goes."""

    def __init__(
        self, config: Config, setup: Setup, directory: RunDirectory, result: dict[str, Any], bar: bool
    ) -> None:
        self.config, self.directory, self.result = config, directory, result
        self.module = SequenceModule(config, setup)
        self.data = TaskData(config, setup)
        self.history = History(directory)
        self.monitor = Monitor(self.module, self.history)
        self.probe = Probe(self.module, self.history)
        self.checkpoints = Checkpoints(directory, self.monitor, self._publish)
        self.signals = SaveOnSignal(self.checkpoints.save)
        self.tracker: Tracker | None = None
        callbacks = [self.monitor, self.probe, self.checkpoints, self.signals]
        if bar and config.trainer.enable_progress_bar and directory.writes:
            callbacks.append(Progress(title_of(result), self.history))
        self.trainer = make_trainer(
            config, callbacks=callbacks, default_root_dir=directory.path, **self._schedule()
        )

    def run(self, group: str | None) -> None:
        """Train to the end, or until the run diverges."""
        checkpoint = self.checkpoints.resume_from()
        if self.directory.writes and self.config.logger.wandb_mode != "disabled":
            from longlag.training.tracking import Tracker

            self.tracker = Tracker(self.config, self.history, group)
        try:
            with _quiet():
                with self.signals.holding():
                    self.trainer.fit(
                        self.module, datamodule=self.data, ckpt_path=checkpoint, weights_only=True
                    )
                    self.checkpoints.save(self.trainer)
                self.signals.hand_on()
                self._close()
        except Diverged as diverged:
            self._update_result()
            self.result.update(status="diverged", error=str(diverged), steps=diverged.step)
        except Exception:
            if not checkpoint or self.checkpoints.resumed:  # else the files hold what has not been read back
                self.result["steps"] = self.trainer.global_step
                with suppress(OSError):
                    self.history.save()
            raise
        self.history.save()

    def _close(self) -> None:
        trainer, step = self.trainer, self.trainer.global_step
        stopped_by = self.monitor.standing.stopped_by or (
            "max_steps" if step == trainer.max_steps else "max_time"
        )
        self.module.to(trainer.strategy.root_device)
        self.monitor.log_window(trainer)
        self.probe.measure(trainer)
        if "val/loss" not in self.history.row(step):
            trainer.validate(self.module, datamodule=self.data, verbose=False)
            self.checkpoints.save_best(trainer)
        self.module.load_state_dict(self.monitor.best_weights)
        self._update_result()
        trainer.test(self.module, datamodule=self.data, verbose=False)
        self.history.log(step, self.module.results)
        self.result["metrics"] |= self.module.results
        self.result.update(status="finished", stopped_by=stopped_by, seconds=self.monitor.seconds)

    def _publish(self) -> None:
        self._update_result()
        self.directory.write_result(self.result)
        if self.tracker:
            self.tracker.send()

    def _update_result(self) -> None:
        standing = self.monitor.standing
        probed = next((row for row in reversed(self.history.rows) if "gradient_flow/horizon" in row), {})
        self.result.update(
            engine=self.result["engine"] or self.module.model.engine_used(),
            steps=self.trainer.global_step,
            solved=standing.solved,
            solved_at_step=standing.solved_at_step,
            seconds=self.monitor.seconds,
            seconds_to_solve=standing.seconds_to_solve,
            best_step=standing.best_step,
            metrics=standing.best | {k: v for k, v in probed.items() if k.startswith("gradient_flow/")},
        )

    def _schedule(self) -> dict[str, int]:
        options = self.config.trainer
        parts, steps, interval = options.accumulate_grad_batches, options.max_steps, DEFAULT_VAL_INTERVAL
        if batches := self.module.task.epoch_batches():
            ranks = make_trainer(self.config).world_size if options.distributed else 1
            epoch = batches / (parts * (1 if self.data.carries_state else ranks))
            interval = min(math.ceil(epoch * math.ceil(MIN_VAL_INTERVAL / epoch)), MAX_VAL_INTERVAL)
            if options.max_epochs:
                limit = math.ceil(epoch * options.max_epochs)
                steps = limit if steps < 0 else min(steps, limit)
        return {"max_steps": steps, "val_check_interval": (options.val_check_interval or interval) * parts}


def make_trainer(config: Config, **arguments: Any) -> pl.Trainer:
    """A Trainer for one endless epoch. Logging, checkpoints and the progress bar are left to callbacks."""
    plugins: list[Any] = [CheckpointFiles()]
    # A job of a Slurm array is a run of its own, and submitit does the requeueing.
    with _quiet():
        if not config.trainer.distributed:
            plugins.append(LightningEnvironment())
        elif SLURMEnvironment.detect():
            plugins.append(SLURMEnvironment(auto_requeue=False))
    options: dict[str, Any] = config.trainer.model_dump(exclude=OWN_OPTIONS) | {
        "max_epochs": -1,
        "check_val_every_n_epoch": None,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "inference_mode": False,
        "use_distributed_sampler": False,
        "plugins": plugins,
    }
    try:
        with _quiet():
            return pl.Trainer(**options | arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise LonglagError(f"Lightning refuses these trainer options: {error}") from error


@contextmanager
def _quiet() -> Iterator[None]:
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
