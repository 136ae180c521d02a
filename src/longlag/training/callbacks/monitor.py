"""The callback that logs scalars, keeps the best weights, stops early and notices a divergence."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch

from longlag.runs.history import History
from longlag.training.module import SequenceModule
from longlag.training.tracking.loggers import log_scalars


class Diverged(Exception):
    """A loss or a gradient stopped being finite at `step`."""

    def __init__(self, name: str, step: int) -> None:
        super().__init__(f"{name} is not finite at step {step}")
        self.step = step


@dataclass
class Standing:
    """Where a run stands after its last validation. `best` holds the results at `best_step`."""

    best: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    validations_since_best: int = 0
    solved: bool | None = None
    solved_at_step: int | None = None
    seconds_to_solve: float | None = None
    stopped_by: str | None = None


class Monitor(pl.Callback):
    """Logs the module's scalars, and judges from them whether the run is at its best, solved or diverged."""

    def __init__(self, module: SequenceModule, history: History) -> None:
        self.module = module
        self.history = history
        self.standing = Standing()
        self.best_weights: dict[str, torch.Tensor] = {}
        self._validated_weights: dict[str, torch.Tensor] = {}
        self._earlier_seconds = 0.0
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time spent on the steps that count, before and since the run was resumed."""
        return self._earlier_seconds + time.monotonic() - self._started

    def on_fit_start(self, trainer: pl.Trainer, _: Any) -> None:
        trainer.should_stop |= self.standing.stopped_by is not None
        for logger in trainer.loggers:
            logger.log_hyperparams(self.module.config.flat())
        self._started = time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % self.module.config.trainer.log_every_n_steps == 0:
            self.log_window(trainer)

    def on_validation_batch_start(self, _: Any, __: Any, ___: Any, batch_idx: int, *____: Any) -> None:
        if batch_idx == 0:  # now, because a callback may have swapped averaged weights in for the validation
            self._validated_weights = {k: w.to("cpu", copy=True) for k, w in self.module.state_dict().items()}

    def on_validation_epoch_end(self, trainer: pl.Trainer, _: Any) -> None:
        if trainer.sanity_checking:
            return
        step, results, standing = trainer.global_step, self.module.results(), self.standing
        self.log_window(trainer)
        log_scalars(trainer, results)
        if not math.isfinite(results["val/loss"]):
            raise Diverged("val/loss", step)
        options = self.module.config.training
        if step > len(options.curriculum) * options.curriculum_steps or not options.curriculum:
            standing.validations_since_best += 1
        if results["val/loss"] < standing.best.get("val/loss", math.inf):
            standing.best, standing.best_step, standing.validations_since_best = results, step, 0
            self.best_weights = self._validated_weights
        if not standing.solved:
            solved = self.module.task.solved({name.removeprefix("val/"): v for name, v in results.items()})
            standing.solved = None if solved is None else bool(solved)
            if solved:
                standing.solved_at_step, standing.seconds_to_solve = step, self.seconds
        standing.stopped_by = standing.stopped_by or self._reason_to_stop(step)
        trainer.should_stop |= standing.stopped_by is not None

    def on_test_epoch_end(self, trainer: pl.Trainer, _: Any) -> None:
        log_scalars(trainer, self.module.results())

    def log_window(self, trainer: pl.Trainer) -> None:
        """Log the means since the last row. Only here does the host wait for the values of training steps."""
        window, step = self.module.window, trainer.global_step
        steps = len(window["train/grad_norm"])
        if not steps or len(window["train/loss"]) != steps * trainer.accumulate_grad_batches:
            return  # nothing new, or in the middle of an accumulated step
        series = {}
        for name, values in window.items():
            stacked = torch.stack(values).double().view(steps, -1).mean(1)
            series[name] = trainer.strategy.reduce(stacked, reduce_op="mean").cpu().numpy()
        window.clear()
        # With 16-bit loss scaling an infinite gradient is routine: that step is skipped.
        watched = ["train/loss"] if trainer.precision == "16-mixed" else ["train/loss", "train/grad_norm"]
        for index in range(steps):
            for name in watched:
                if not math.isfinite(series[name][index]):
                    step -= steps - 1 - index
                    self.history.drop_after(step)
                    self.history.log(step, {name: float(values[index]) for name, values in series.items()})
                    raise Diverged(name, step)
        means = {name: float(values.mean()) for name, values in series.items()}
        means["train/grad_norm_max"] = float(series["train/grad_norm"].max())
        log_scalars(trainer, means | self.module.latest)

    def state_dict(self) -> dict[str, Any]:
        return {**asdict(self.standing), "seconds": self.seconds, "best_weights": self.best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        self._earlier_seconds = state.pop("seconds")
        self.best_weights = state.pop("best_weights")
        self.standing = Standing(**state)

    def _reason_to_stop(self, step: int) -> str | None:
        options, standing = self.module.config.training, self.standing
        wait, solved_at = options.stop_after_solved, standing.solved_at_step
        if wait is not None and solved_at is not None and step >= solved_at + wait:
            return "solved"
        if options.patience and standing.validations_since_best >= options.patience:
            return "patience"
        return None
