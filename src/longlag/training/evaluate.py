"""A model's loss and metrics on a split. Needs no Lightning."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longlag.cell import State, describe
from longlag.errors import LonglagError
from longlag.models.model import SequenceModel
from longlag.task import Batch, Split, Task
from longlag.training.batches import ScoredBatch, merged, on_device
from longlag.training.long_sequences import read_outputs


class Evaluation:
    """One pass over a split. It has metric objects of its own, so that no two splits or passes can mix."""

    def __init__(self, model: SequenceModel, task: Task) -> None:
        self.model, self.task = model, task
        self.device = model.readout.weight.device
        self.metrics = {name: metric.to(self.device) for name, metric in task.metrics().items()}
        for metric in self.metrics.values():
            metric.distributed_available_fn = lambda: False  # every process sees the whole split
        # torchmetrics' MeanMetric would drop NaN, and so hide a divergence.
        self.total = torch.zeros((), dtype=torch.float64, device=self.device)
        self.count = 0
        self.state: list[State] | None = None

    def update(self, scored: ScoredBatch) -> None:
        model, batch = self.model, scored.batch
        first = self.state if batch.continues else None
        outputs, self.state = read_outputs(model, model.embed(scored.inputs), first, batch.lengths)
        losses = step_losses(self.task, scored.pick(outputs), scored.targets)
        self.total += losses.sum(dtype=torch.float64)
        self.count += len(losses)
        self.task.update_metrics(self.metrics, outputs, on_device(batch, self.device))

    def compute(self) -> dict[str, float]:
        values = {"loss": float(self.total) / self.count}
        for name, metric in self.metrics.items():
            value = torch.as_tensor(metric.compute())
            if value.numel() != 1:
                raise LonglagError(f"Metric {name!r} must give one number, got shape {list(value.shape)}.")
            values[name] = float(value)
        return values


@torch.no_grad()
def evaluate(model: SequenceModel, task: Task, seed: int, limit: float = 1.0) -> dict[str, float]:
    """The test `loss` and metrics of a model in eval mode. `limit` is as `trainer.limit_test_batches`."""
    evaluation, weight = Evaluation(model, task), model.readout.weight
    for scored in merged(evaluation_batches(task, "test", seed, limit), model.sizes):
        evaluation.update(scored.to(weight.device, weight.dtype))
    return evaluation.compute()


def evaluation_batches(task: Task, split: Split, seed: int, limit: float) -> Iterator[Batch]:
    """A fair sample of the split. An integer `limit` is a number of batches, and a float a share."""
    if task.evaluation_batches(split) < 1:
        raise LonglagError(f"{type(task).__name__} has no {split} batches.")
    return task.sample(split, seed, _batch_count(task, split, limit))


def baseline_scores(task: Task, seed: int, limit: float) -> dict[str, float]:
    """The `loss` and metrics of a model without memory, on the rows that the test scores.

    Empty if a data set is tested in part, and its task knows only the baseline of the whole.
    """
    if _batch_count(task, "test", limit) < task.evaluation_batches("test"):
        scores = task.baseline_on(evaluation_batches(task, "test", seed, limit))
        if scores is not None or task.epoch_batches() is not None:
            return {name: float(value) for name, value in (scores or {}).items()}
    return {
        name: float(value) for name, value in {"loss": task.baseline(), **task.baseline_metrics()}.items()
    }


def step_losses(task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    """The task's loss, `[steps]`, from outputs `[steps, output_size]` and targets `[steps, 1, ...]`."""
    losses = task.loss(outputs.unsqueeze(1), targets)
    if not isinstance(losses, Tensor) or losses.shape != (len(outputs), 1):
        raise LonglagError(
            f"{type(task).__name__}.loss must return one value for each sample and step, "
            f"[batch, time] = [{len(outputs)}, 1], got {describe(losses)}."
        )
    return losses.squeeze(1)


def _batch_count(task: Task, split: Split, limit: float) -> int:
    whole = task.evaluation_batches(split)
    return min(whole, limit if isinstance(limit, int) else max(1, int(whole * limit)))
