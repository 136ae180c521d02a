"""The one LightningModule, for every cell and task."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from longlag.cell import State, describe
from longlag.config import Config
from longlag.errors import LonglagError
from longlag.flow.regulariser import pascanu
from longlag.task import Batch, Task
from longlag.training.data import Scored
from longlag.training.scores import Scores
from longlag.training.setup import Setup
from longlag.training.truncation import detached, run_truncated

OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
}


class SequenceModule(pl.LightningModule):
    """Trains a model on a task.

    `self.log` would cost a tenth of a small model's step, and round to float32. So each step's scalars wait
    in `window`, on their device, and an evaluation's in `results`, for a callback to collect them.
    """

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.task, self.tests, self.model = setup
        self.window: dict[str, list[Tensor]] = defaultdict(list)
        self.results: dict[str, float] = {}
        self.carried: list[State] | None = None
        self._trained: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._without_noise: list[Tensor] = []
        self._scores: dict[str, Scores] = {}
        self._evaluation_state: list[State] | None = None

    def forward(self, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.model(inputs, lengths)

    def training_step(self, scored: Scored) -> Tensor:
        options, batch = self.config.training, scored.batch
        if options.weight_noise:
            self._add_weight_noise(options.weight_noise)
        x = self.model.embed(scored.inputs)
        first = self.carried if batch.continues else None
        if options.truncate:
            y, state = run_truncated(self.model.stack, x, first, batch, options.truncate)
        else:
            y, state = self.model.stack(x, first, batch.lengths)
        self.carried = detached(state)
        outputs = self.model.read(scored.pick(y))
        loss = step_losses(self.task, outputs, scored.targets).sum() * scored.weight
        self.window["train/loss"].append(loss.detach())
        if options.regulariser:
            omega = self._omega(x, first, scored)
            self.window["train/omega"].append(omega.detach())
            loss = loss + options.regulariser * omega
        return loss

    def optimizer_zero_grad(self, *_: Any) -> None:
        for parameter in self._trained:  # as the optimizer's own method does, without its profiling wrappers
            parameter.grad = None

    def on_after_backward(self) -> None:
        if self._without_noise:
            with torch.no_grad():
                torch._foreach_copy_(self._trained, self._without_noise)

    def configure_gradient_clipping(self, optimizer: Any, *_: Any, **__: Any) -> None:
        """Record the norm, then clip. In float32 the norm would overflow long before the gradient does."""
        gradients = [parameter.grad for parameter in self._trained if parameter.grad is not None]
        gradients = [torch.view_as_real(part) if part.is_complex() else part for part in gradients]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2, torch.float64)))
        self.window["train/grad_norm"].append(norm)
        limit = self.config.trainer.gradient_clip_val
        if limit and self.config.trainer.gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self._trained, limit)
        elif limit:
            torch._foreach_mul_(gradients, (limit / norm).clamp(max=1).to(self.dtype))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        options = self.config.optimizer.model_dump()
        name = options.pop("name")
        # A fused step would undo 16-bit loss scaling by itself, after the clip has seen scaled gradients.
        fusable = name != "rmsprop" and self.config.trainer.precision != "16-mixed"
        fused = fusable and all(parameter.is_floating_point() for parameter in self._trained)
        options["fused" if fused else "foreach"] = True
        return OPTIMIZERS[name](self._trained, **options)

    def validation_step(self, scored: Scored) -> None:
        self._evaluate("val", self.task, scored)

    def test_step(self, scored: Scored, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(*list(self.tests.items())[dataloader_idx], scored)

    def on_validation_epoch_end(self) -> None:
        self.results = {
            f"{prefix}/{name}": value
            for prefix, scores in self._scores.items()
            for name, value in scores.compute().items()
        }
        self._scores, self._evaluation_state = {}, None

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def _evaluate(self, prefix: str, task: Task, scored: Scored) -> None:
        batch = scored.batch
        if prefix not in self._scores:
            self._scores[prefix] = Scores(task, self.device)
        state = self._evaluation_state if batch.continues else None
        y, self._evaluation_state = self.model.stack(self.model.embed(scored.inputs), state, batch.lengths)
        outputs = self.model.read(y)
        losses = step_losses(task, scored.pick(outputs), scored.targets)
        self._scores[prefix].update(losses, outputs, on_device(batch, self.device))

    @torch.no_grad()
    def _add_weight_noise(self, deviation: float) -> None:
        """The gradient is taken at noisy weights, and applied to the weights as they were."""
        self._without_noise = [parameter.clone() for parameter in self._trained]
        torch._foreach_add_(self._trained, [torch.randn_like(p) for p in self._trained], alpha=deviation)

    def _omega(self, x: Tensor, state: list[State] | None, scored: Scored) -> Tensor:
        def loss_per_sample(y: Tensor) -> Tensor:
            outputs = self.model.readout(scored.pick(y))
            losses = step_losses(self.task, outputs, scored.targets)
            return losses.new_zeros(len(y)).index_add(0, scored.rows, losses)

        return pascanu(self.model.stack, x.detach(), loss_per_sample, scored.batch.lengths, state=state)


def step_losses(task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    """The task's loss, `[steps]`, from outputs `[steps, output_size]` and targets `[steps, 1, ...]`."""
    losses = task.loss(outputs.unsqueeze(1), targets)
    if not isinstance(losses, Tensor) or losses.shape != (len(outputs), 1):
        raise LonglagError(
            f"{type(task).__name__}.loss must return one value for each sample and step, "
            f"[batch, time] = [{len(outputs)}, 1], got {describe(losses)}."
        )
    return losses.squeeze(1)


def on_device(batch: Batch, device: torch.device) -> Batch:
    parts: Sequence[Any] = [part.to(device) if isinstance(part, Tensor) else part for part in batch]
    return Batch(*parts)
