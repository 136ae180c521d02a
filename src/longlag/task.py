"""The contract of a task: batches, a loss, metrics, a baseline and what counts as solved."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self, get_args

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor

from longlag.errors import LonglagError

if TYPE_CHECKING:
    from torchmetrics import Metric

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
MAX_LENGTH = 1_000_000
"""The most steps that a sequence may have."""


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
    relevant: Tensor | None = None
    """Booleans, `[batch, time]`: the steps whose inputs must be remembered, if the task knows them."""
    continues: bool = False
    """Whether each row goes on from the same row of the split's previous batch, and so takes its state."""

    @classmethod
    def of(cls, inputs: Any, targets: Any, lengths: Any, mask: Any, relevant: Any = None) -> "Batch":
        """A batch from NumPy arrays or tensors, without copying them."""
        return cls(*map(_tensor, (inputs, targets, lengths, mask, relevant)))

    @classmethod
    def at_end(cls, inputs: Any, targets: Any, lengths: Any = None, relevant: Any = None) -> "Batch":
        """A batch scored at each sequence's last step, from arrays or tensors. Targets are `[batch, ...]`."""
        batch, time = inputs.shape[:2]
        mask = np.zeros((batch, time), bool)
        mask[(..., -1) if lengths is None else (np.arange(batch), np.asarray(lengths) - 1)] = True
        targets = _tensor(targets[:, None]).expand(batch, time, *targets.shape[1:])
        return cls.of(inputs, targets, lengths, mask, relevant)

    @classmethod
    def at_each_step(cls, inputs: Any, targets: Any, lengths: Any = None, relevant: Any = None) -> "Batch":
        """A batch scored at every step within `lengths`. Targets are `[batch, time, ...]`."""
        batch, time = inputs.shape[:2]
        mask = (
            np.ones((batch, time), bool)
            if lengths is None
            else np.arange(time) < np.asarray(lengths)[:, None]
        )
        return cls.of(inputs, targets, lengths, mask, relevant)


class Shortcut(NamedTuple):
    """A rule that beats chance without doing what the task is meant to test."""

    name: str
    """What the rule goes by, such as "the first token alone"."""
    scores: dict[str, float]
    """Its test `loss` and metrics, by name."""


def _tensor(part: Any) -> Any:
    return torch.from_numpy(part) if isinstance(part, np.ndarray) else part


class _Hashed(ISeedSequence):
    """A generator's first state from a name. NumPy's own seeding takes a third of a small batch's time."""

    def __init__(self, name: str) -> None:
        self.name = name

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(hashlib.sha512(self.name.encode()).digest(), dtype, n_words)


class Forward(Protocol):
    """A trained model on the CPU. With `continues`, it starts from the state that its last call left."""

    def __call__(self, inputs: Tensor, lengths: Tensor | None, continues: bool = False) -> Tensor:
        """Outputs, `[batch, time, output_size]`."""


class Task(ABC):
    """A source of batches and the way to score them.

    A subclass's constructor arguments are its `task.<option>` keys. It sets `input_size` (features, or the
    number of symbols when inputs are integers) and `output_size` (the width of the model's read-out), and
    defines `batch`, `loss` and `baseline`. All else is optional.
    """

    input_size: int
    output_size: int
    batch_size = 32
    evaluation_size = 512
    headline = "loss"
    """The name of the result to show first: `loss` or one of `metrics`."""
    value_channel: int | None = None
    """The input feature whose signed effect on the output is logged, at the first relevant step."""
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        task._arguments = args, kwargs  # so that any task with a `length` option can be rebuilt at another
        return task

    def __init__(self, batch_size: int = 32) -> None:
        self.batch_size = self.in_range("batch_size", batch_size, 1)

    @abstractmethod
    def batch(self, split: Split, seed: int, step: int) -> Batch:
        """Batch number `step` of a split, as a function of the arguments alone.

        Training asks for every step from 0 on; evaluation asks for `evaluation_batches(split)` of them.
        """

    def evaluation_batches(self, split: Split) -> int:
        """How many batches make up the `val` or `test` split."""
        return -(-self.evaluation_size // self.batch_size)

    def sample(self, split: Split, seed: int, count: int) -> Iterator[Batch]:
        """At most `count` batches that stand for the whole `val` or `test` split."""
        steps = self.spread(self.evaluation_batches(split), count)
        if len(steps) and self.evaluation_batches(split) > 1 and self.batch(split, seed, 1).continues:
            steps = np.arange(len(steps))  # each of these batches needs the state that the one before left
        return (self.batch(split, seed, step) for step in steps.tolist())

    def epoch_batches(self) -> int | None:
        """How many batches pass once over the training data; None if it never repeats."""
        return None

    def probe_batch(self, seed: int) -> Batch:
        """The fixed batch on which gradient flow is measured. It starts from the initial state."""
        return self.batch("val", seed, 0)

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

    def baseline_metrics(self) -> dict[str, float]:
        """That model's test metrics by name, where they are known."""
        return {}

    def baseline_on(self, batches: Iterable[Batch]) -> dict[str, float] | None:
        """That model's `loss` and metrics on just these batches, if the task can tell."""
        return None

    def shortcut(self) -> Shortcut | None:
        """The best known way to beat the baseline without learning the task, to be shown beside it."""
        return None

    def solved(self, metrics: Mapping[str, float]) -> bool | None:
        """Whether validation results (`loss` and each metric by name) solve the task; None if none can."""
        return None

    def output_bias(self) -> Tensor | None:
        """A start for the read-out's bias, `[output_size]`, such as the log odds of each class."""
        return None

    def fit(self) -> dict[str, Any]:
        """What is learnt from the training split alone, such as a vocabulary, as plain JSON."""
        return {}

    @cached_property
    def fitted(self) -> dict[str, Any]:
        """The result of `fit`. A run stores it and assigns it back, so that predicting needs no data.

        Hence a constructor reads no files, and sizes that depend on the data are derived from this.
        """
        return self.fit()

    def fingerprint(self) -> str | None:
        """A hash of the task's data files. A run is not continued if it has changed."""
        return None

    def predict(self, model: Forward, path: Path) -> dict[str, list[Any]]:
        """A table of the model's answers, as columns by name, for new data of this task's kind."""
        raise LonglagError(f"{type(self).__name__} reads no files, so it has nothing to predict from {path}.")

    def at_length(self, length: int) -> Self:
        """The same task with every sequence at another `length`, for a model that was trained on this one."""
        args, kwargs = self._arguments
        names = list(inspect.signature(self.__init__).parameters)  # type: ignore[misc]
        options = {**dict(zip(names, args, strict=False)), **kwargs}
        if "length" not in (*names, *options) and not hasattr(self, "length"):
            raise LonglagError(f"{type(self).__name__} has no option `length`: its data sets the lengths.")
        if "min_length" in (*names, *options):
            options["min_length"] = length
        other = type(self)(**{**options, "length": length})
        other.fitted = self.fitted
        if (other.input_size, other.output_size) != (self.input_size, self.output_size):
            raise LonglagError(
                f"At length {length}, {type(self).__name__} has other inputs or outputs than the model. "
                "Set the option that gives their number."
            )
        return other

    @staticmethod
    def rng(split: Split, seed: int, step: int) -> np.random.Generator:
        """A private random stream for one batch, unrelated to that of any other split, seed or step."""
        seeding: Any = _Hashed(f"{split} {seed} {step}")
        return np.random.Generator(np.random.PCG64(seeding))

    @staticmethod
    def spread(size: int, count: int) -> np.ndarray:
        """At most `count` indices below `size`, one from each of as many equal stretches.

        The place within a stretch is random but fixed: an even stride could fall in step with the data.
        """
        if count >= size:
            return np.arange(size)
        edges = np.arange(count + 1) * size // max(count, 1)
        return Task.rng("val", 0, 0).integers(edges[:-1], edges[1:])

    @staticmethod
    def in_range(option: str, value: int, low: int, high: int = MAX_LENGTH) -> int:
        """`value`, or an error that names the option if it is not between `low` and `high`."""
        if not low <= value <= high:
            raise LonglagError(f"task.{option} must lie between {low:,} and {high:,}, got {value:,}.")
        return value
