"""The callback that measures gradient flow on one fixed batch while a model trains."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pytorch_lightning as pl

from longlag.flow.lags import last_scored
from longlag.runs.history import History
from longlag.task import Batch
from longlag.training.batches import on_device, select_rows
from longlag.training.callbacks.probe_plan import Workload, default_batch_size, first_gap, is_probe_step
from longlag.training.module import SequenceModule
from longlag.training.tracking.loggers import log_scalars
from longlag.training.tracking.probing import probe


class Probe(pl.Callback):
    """Logs the lag profile, and the diagnostics that the config names."""

    def __init__(self, module: SequenceModule, history: History) -> None:
        self.module = module
        self.history = history
        self.options = module.config.probe

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        if trainer.global_step == 0:
            self.measure(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, _: Any, __: Any, ___: Any, batch_idx: int) -> None:
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if (
            stepped
            and self.options.enabled
            and is_probe_step(trainer.global_step, self.options.every, self._gap)
        ):
            self.measure(trainer)

    def measure(self, trainer: pl.Trainer) -> None:
        """Probe the weights as they are now, unless this step has been probed."""
        step, model, task = trainer.global_step, self.module.model, self.module.task
        if (
            not (self.options.enabled and trainer.is_global_zero)
            or step in self.history.curves["gradient_flow"]
        ):
            return
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            return  # the run has diverged, and is about to be ended
        batch = on_device(self._batch, self.module.device)
        profile, scalars, found = probe(model, task, batch, self.options.diagnostics)
        log_scalars(
            trainer, scalars | {f"diagnostics/{name}": value for name, value in found.scalars.items()}
        )
        self.history.log_curves("gradient_flow", step, profile.columns())
        if found.curves:
            self.history.log_curves("diagnostics", step, _columns(found.curves))

    @cached_property
    def _batch(self) -> Batch:
        return select_rows(
            self._whole_batch, slice(self.options.batch_size or default_batch_size(self._work))
        )

    @cached_property
    def _gap(self) -> int:
        return first_gap(self._work, len(self._batch.mask))

    @cached_property
    def _whole_batch(self) -> Batch:
        return self.module.task.probe_batch(self.module.config.seed)

    @cached_property
    def _work(self) -> Workload:
        """The task's probe batch stands in for those that it trains on."""
        config, lengths = self.module.config, last_scored(self._whole_batch.mask) + 1
        return Workload(
            layers=config.model.num_layers,
            weights=sum(weight.numel() for weight in self.module.model.stack.parameters()),
            length=int(lengths.max()),
            timesteps=int(lengths.sum()) * config.trainer.accumulate_grad_batches,
            matrices=sum(part.numel() for part in self.module.model.state_parts() if part.dim() > 2),
        )


def _columns(curves: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A table with one row for each point of each line."""
    lines = [
        ((name, line, curve.x_label, curve.y_label), values)
        for name, curve in curves.items()
        for line, values in curve.lines.items()
    ]
    labels = np.repeat([labels for labels, _ in lines], [len(values) for _, values in lines], axis=0)
    return {
        **dict(zip(("curve", "line", "x_label", "y_label"), labels.T, strict=True)),
        "x": np.concatenate([curves[labels[0]].x for labels, _ in lines]),
        "y": np.concatenate([values for _, values in lines]).astype(np.float64),
    }
