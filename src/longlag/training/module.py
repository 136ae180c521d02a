"""The one LightningModule, for every cell and task.

Its methods stand in the order in which Lightning calls them in a training step. After the step come the
callbacks, in the order that `Fit` lists them.
"""

from collections import defaultdict
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.config import Config
from longlag.errors import LonglagError
from longlag.flow.regulariser import pascanu
from longlag.training.batches import ScoredBatch
from longlag.training.evaluate import Evaluation, step_losses
from longlag.training.long_sequences import scored_outputs
from longlag.training.setup import Setup
from longlag.training.updates.optimizers import build_optimizer
from longlag.training.updates.schedule import Schedule
from longlag.training.updates.truncation import detached, run_truncated


class SequenceModule(pl.LightningModule):
    """Trains `model` on `task`.

    `self.log` would cost a tenth of a small model's step, and round to float32. So each step's scalars wait
    in `window`, on their device, until the `Monitor` callback logs their means.
    """

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.task, self.tests, self.model = setup.task, setup.tests, setup.model
        self.schedule: Schedule | None = None
        self.window: dict[str, list[Tensor]] = defaultdict(list)
        self.latest: dict[str, float] = {}
        """Scalars that are logged as they were at the last step, and not as a mean."""
        self.carried: list[State] | None = None
        """The state after the last training batch, for a task whose next batch continues it."""
        self._trained: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._cells = [module for module in self.model.modules() if isinstance(module, Cell)]
        self._without_noise: list[Tensor] = []
        self._evaluations: dict[str, Evaluation] = {}

    def forward(self, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.model(inputs, lengths)

    def log(self, name: str, *arguments: Any, **options: Any) -> None:
        """A callback's `self.log`. A mean over the epoch would cover only the steps since the last resume."""
        if options.get("on_epoch") and self.trainer.training:
            raise LonglagError(
                f"A callback logs {name!r} with on_epoch=True in training, but to Lightning a run is one "
                "endless epoch. Log it with on_step=True alone, or in a hook of the validation."
            )
        super().log(name, *arguments, **options)

    def configure_optimizers(self) -> Any:
        optimizer, section = build_optimizer(self.config, self.model), self.config.scheduler
        if section.name == "none" and not section.warmup:
            return optimizer
        self.schedule = Schedule(section, optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.schedule, "interval": "step"}}

    # One training step.

    def training_step(self, scored: ScoredBatch) -> Tensor:
        options, batch = self.config.training, scored.batch
        if self.trainer.accumulate_grad_batches != self.config.trainer.accumulate_grad_batches:
            raise LonglagError(
                "A callback changed trainer.accumulate_grad_batches, from which the order of the batches and "
                "the validations follow. Set it in the config instead."
            )
        if options.weight_noise:
            self._add_weight_noise(options.weight_noise)
        x = self.model.embed(scored.inputs)
        first = self.carried if batch.continues else None
        if options.truncate:
            y, state = run_truncated(self.model.stack, x, first, batch, options.truncate)
            y = scored.pick(y)
        else:
            y, state = scored_outputs(self.model, x, first, scored)
        self.carried = detached(state)
        outputs = self.model.read(y)
        loss = step_losses(self.task, outputs, scored.targets).sum() * scored.weight
        self.window["train/loss"].append(loss.detach())
        if options.regulariser:
            omega = self._omega(x, first, scored)
            self.window["train/omega"].append(omega.detach())
            loss = loss + options.regulariser * omega
        return loss

    def on_after_backward(self) -> None:
        """The gradient was taken at noisy weights, and is applied to the weights as they were."""
        for parameter, clean in zip(self._trained, self._without_noise, strict=False):
            parameter.detach().copy_(clean)

    def configure_gradient_clipping(self, optimizer: Any, *_: Any, **__: Any) -> None:
        """Record the norm, then clip. In float32 the norm would overflow long before the gradient does."""
        gradients = [parameter.grad for parameter in self._trained if parameter.grad is not None]
        gradients = [torch.view_as_real(part) if part.is_complex() else part for part in gradients]
        norm = torch.linalg.vector_norm(torch.cat([g.flatten() for g in gradients]), dtype=torch.float64)
        self.window["train/grad_norm"].append(norm)
        limit = self.config.trainer.gradient_clip_val
        if limit and self.config.trainer.gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self._trained, limit)
        elif limit:
            factor = (limit / norm).clamp(max=1).to(self.dtype)
            for gradient in gradients:
                gradient.mul_(factor)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """The closure runs the three methods above."""
        if self.schedule:
            self.latest["train/lr"] = float(optimizer.param_groups[0]["lr"])
        optimizer.step(closure=optimizer_closure)
        with torch.no_grad():
            for cell in self._cells:
                cell.after_update()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Lightning asks for this method where a scheduler is not one of torch's."""
        scheduler.step()

    # Validation and test.

    def on_validation_start(self) -> None:
        self._evaluations = {"val": Evaluation(self.model, self.task)}

    def validation_step(self, scored: ScoredBatch) -> None:
        self._evaluations["val"].update(scored)

    def on_validation_epoch_end(self) -> None:
        # Lightning would tell the scheduler only after the checkpoint is written, and a resume would miss it.
        if self.schedule and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.schedule.validated(self.trainer.callback_metrics)

    def on_test_start(self) -> None:
        self._evaluations = {prefix: Evaluation(self.model, task) for prefix, task in self.tests.items()}

    def test_step(self, scored: ScoredBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        list(self._evaluations.values())[dataloader_idx].update(scored)

    def results(self) -> dict[str, float]:
        """The loss and the metrics of the last validation or test, by their logged names."""
        return {
            f"{prefix}/{name}": value
            for prefix, evaluation in self._evaluations.items()
            for name, value in evaluation.compute().items()
        }

    @torch.no_grad()
    def _add_weight_noise(self, deviation: float) -> None:
        self._without_noise = [parameter.clone() for parameter in self._trained]
        for parameter in self._trained:
            parameter.add_(torch.randn_like(parameter), alpha=deviation)

    def _omega(self, x: Tensor, state: list[State] | None, scored: ScoredBatch) -> Tensor:
        def loss_per_sample(y: Tensor) -> Tensor:
            outputs = self.model.readout(scored.pick(y))
            losses = step_losses(self.task, outputs, scored.targets)
            return losses.new_zeros(len(y)).index_add(0, scored.rows, losses)

        return pascanu(self.model.stack, x.detach(), loss_per_sample, scored.batch.lengths, state=state)
