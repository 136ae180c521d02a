"""The contract of a task: batches, a loss, metrics, a baseline and what counts as solved."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np
from torch import Tensor

from longlag.errors import LonglagError

if TYPE_CHECKING:
    from torchmetrics import Metric

Split = Literal["train", "val", "test"]


class Batch(NamedTuple):
    """Sequences padded at the end to one length."""

    inputs: Tensor
    """Floats, `[batch, time, input_size]`, or integers below `input_size`, `[batch, time]`."""
    targets: Tensor
    """`[batch, time, ...]`. Only scored steps are read, so an expanded view will do."""
    lengths: Tensor | None
    """Integers, `[batch]`, or None when no sequence is padded."""
    mask: Tensor
    """Booleans, `[batch, time]`: the steps that are scored. Every sample has at least one."""


class Task(ABC):
    """A source of batches and the way to score them.

    A subclass's constructor arguments are its `task.<option>` keys. It sets `input_size` (features, or the
    number of symbols when inputs are integers) and `output_size` (the width of the model's read-out).
    """

    input_size: int
    output_size: int

    def __init__(self, batch_size: int = 32) -> None:
        if batch_size < 1:
            raise LonglagError(f"task.batch_size must be at least 1, got {batch_size}.")
        self.batch_size = batch_size

    @abstractmethod
    def batch(self, split: Split, seed: int, step: int) -> Batch:
        """Batch number `step` of a split, as a function of the arguments alone.

        Training asks for every step from 0 on; evaluation asks for `evaluation_batches(split)` of them.
        """

    def evaluation_batches(self, split: Split) -> int:
        """How many batches make up the `val` or `test` split."""
        return -(-512 // self.batch_size)

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each sample and step, `[batch, time]`, from outputs `[batch, time, output_size]`.

        Steps are scored one by one: the trainer passes only scored ones, as `[steps, 1, ...]`.
        """

    def metrics(self) -> dict[str, "Metric"]:
        """New torchmetrics by name, reported beside the loss."""
        return {}

    def update_metrics(self, metrics: Mapping[str, "Metric"], outputs: Tensor, batch: Batch) -> None:
        """Feed one batch to `metrics`. Outputs are `[batch, time, output_size]`; scored steps count."""
        for metric in metrics.values():
            metric.update(outputs[batch.mask], batch.targets[batch.mask])

    @abstractmethod
    def baseline(self) -> float:
        """The mean test loss of a model without memory."""

    def solved(self, metrics: Mapping[str, float]) -> bool | None:
        """Whether validation results (`loss` and each metric by name) solve the task; None if none can."""
        return None

    def output_bias(self) -> Tensor | None:
        """A start for the read-out's bias, `[output_size]`, such as the log odds of each class."""
        return None

    @staticmethod
    def rng(split: Split, seed: int, step: int) -> np.random.Generator:
        """A private random stream for one batch, unrelated to that of any other split, seed or step."""
        return np.random.default_rng([get_args(Split).index(split), seed, step])
