"""Tasks with a ready loss and metrics: a subclass adds its batches and its baseline."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.task import Batch, Task

if TYPE_CHECKING:
    from torchmetrics import Metric


class Averaged(Task):
    """A task whose metrics are plain means of the values that `scores` gives."""

    score_names: tuple[str, ...] = ()
    """The scores that are reported."""

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Values to average by name, one for each step or sequence that counts."""
        return {}

    def metrics(self) -> dict[str, "Metric"]:
        from torchmetrics import MeanMetric

        # By default a NaN would be dropped, and a diverged model would score well.
        return {name: MeanMetric(nan_strategy="disable") for name in self.score_names}

    def update_metrics(self, metrics: Mapping[str, "Metric"], outputs: Tensor, batch: Batch) -> None:
        scores = self.scores(outputs, batch)
        for name, metric in metrics.items():
            metric.update(scores[name].float())

    @staticmethod
    def all_right(right: Tensor, judged: Tensor) -> Tensor:
        """Whether each sequence is right at every judged step, from one verdict for each such step."""
        return (~judged).masked_scatter(judged, right).all(1)


class Classification(Averaged):
    """Integer targets under cross-entropy, in nats.

    `accuracy` is the share of judged steps that are right, and `sequence_accuracy` that of sequences with
    no wrong step. `error` is the mean distance of the right class's probability from 1.
    """

    score_names: tuple[str, ...] = ("accuracy",)
    headline = "accuracy"
    tolerance: float | None = None
    """If set, a step is right when every probability is this near its target, not when the top one is."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        flat = nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
        return flat.view(targets.shape)

    def judged(self, batch: Batch) -> Tensor:
        """The steps that the metrics count, `[batch, time]`."""
        return batch.mask

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        judged = self.judged(batch)
        logits, targets = outputs[judged], batch.targets[judged]
        error = 1 - logits.softmax(-1).gather(-1, targets[:, None])[:, 0]
        if self.tolerance is None:
            right = (logits.argmax(-1) == targets) & ~error.isnan()
        else:
            right = error < self.tolerance
        return {"accuracy": right, "sequence_accuracy": self.all_right(right, judged), "error": error}


class Regression(Averaged):
    """Float targets, `[batch, time, output_size]`, under the mean squared error.

    `mae` is the mean absolute error, and `accuracy` the share of sequences that never miss by `tolerance`.
    """

    score_names: tuple[str, ...] = ("mae",)
    tolerance: float = 0.04

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.shape != outputs.shape:  # broadcasting would compare outputs with the wrong targets
            raise LonglagError(
                f"{type(self).__name__} needs a target for each output: expected shape "
                f"{list(outputs.shape[2:])} at a step, got {list(targets.shape[2:])}. "
                "Give Batch.at_end its targets as [batch, output_size], also for one output."
            )
        return (outputs - targets).square().mean(-1)

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        error = (outputs[batch.mask] - batch.targets[batch.mask]).abs()
        return {"mae": error, "accuracy": self.all_right((error < self.tolerance).all(-1), batch.mask)}
