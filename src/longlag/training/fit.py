"""One run in Lightning: train, close with a validation and a probe, and test the best weights."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar, Timer

from longlag.config import Config
from longlag.runs.directory import RunDirectory
from longlag.runs.history import History
from longlag.runs.result import title_of
from longlag.training.callbacks.checkpoints import Checkpoints
from longlag.training.callbacks.interruption import SaveOnSignal
from longlag.training.callbacks.monitor import Diverged, Monitor
from longlag.training.callbacks.probe import Probe
from longlag.training.callbacks.progress import Progress
from longlag.training.callbacks.resume import ExactResume
from longlag.training.data import TaskData
from longlag.training.module import SequenceModule
from longlag.training.setup import Setup
from longlag.training.tracking.loggers import HistoryLogger
from longlag.training.trainer import build_all, make_trainer, quiet, step_limits, steps_per_epoch

if TYPE_CHECKING:
    from longlag.training.tracking.tracker import Tracker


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
        self.trainer = self._make_trainer(bar)
        result["steps_per_epoch"] = steps_per_epoch(config, self.data)

    def _make_trainer(self, bar: bool) -> pl.Trainer:
        config, path = self.config, self.directory.path
        users = build_all("callbacks", config.callbacks, path)
        users_bar = any(isinstance(callback, ProgressBar) for callback in users)
        own_bar = bar and config.trainer.enable_progress_bar and self.directory.writes and not users_bar
        # Lightning calls each hook on these in turn, and the order matters.
        callbacks = [
            self.signals,  # first: it may save and stop before any other has seen the step begin
            self.monitor,  # logs the losses and metrics,
            self.probe,  # and this the gradient flow,
            *users,  # so that these find both in trainer.callback_metrics
            *([Progress(title_of(self.result), self.history)] if own_bar else []),
            ExactResume(self.module),  # restores the random states after the others' on_train_start
            self.checkpoints,  # last: it saves what all the others have made of a validation
        ]
        to_history = HistoryLogger(self.history)
        to_history.trainer = make_trainer(
            config,
            callbacks=callbacks,
            logger=[*build_all("loggers", config.loggers, path), to_history],
            enable_progress_bar=users_bar,
            default_root_dir=path,
            **step_limits(config, self.data),
        )
        return to_history.trainer

    def run(self, group: str | None) -> None:
        """Train to the end, or until the run diverges."""
        checkpoint = self.checkpoints.resume_from()
        if self.directory.writes and self.config.logger.wandb_mode != "disabled":
            from longlag.training.tracking.tracker import Tracker

            self.tracker = Tracker(self.config, self.history, group)
        try:
            with quiet():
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
        stopped_by = self._stopped_by()
        self.module.to(trainer.strategy.root_device)
        self.monitor.log_window(trainer)
        self.probe.measure(trainer)
        if "val/loss" not in self.history.row(step):
            trainer.validate(self.module, datamodule=self.data, verbose=False)
            self.checkpoints.save_best(trainer)
        self.module.load_state_dict(self.monitor.best_weights)
        self._update_result()
        trainer.test(self.module, datamodule=self.data, verbose=False)
        self.result["metrics"] |= self.module.results()
        self.result.update(status="finished", stopped_by=stopped_by, seconds=self.monitor.seconds)

    def _stopped_by(self) -> str:
        if reason := self.monitor.standing.stopped_by:
            return reason
        if not self.trainer.should_stop:
            return "max_steps"
        timers = [callback for callback in self.trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
        left = timers[0].time_remaining() if timers else None
        return "max_time" if left is not None and left <= 0 else "callback"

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
