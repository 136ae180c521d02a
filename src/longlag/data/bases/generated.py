"""The base of tasks that draw their sequences from a random generator."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from longlag.errors import LonglagError
from longlag.task import Batch, Split, Task

MAX_BATCH_STEPS = 256_000_000


class Generated(Task):
    """Fresh sequences in every batch.

    With `min_length`, each training batch draws its length between that and `length`. Validation and test
    are `evaluation_size` fixed sequences each, always of `length`, rounded up to whole batches. The task is
    solved when the share of wrong ones is at most `max_error_rate`. One that reports no accuracy has no
    criterion.
    """

    default_error_rate = 0.01
    """What `max_error_rate` is when it is not given."""

    def __init__(
        self,
        length: int = 100,
        min_length: int | None = None,
        batch_size: int = 32,
        evaluation_size: int = 512,
        max_error_rate: float | None = None,
    ) -> None:
        super().__init__(batch_size)
        self.length = self.in_range("length", length, self.shortest())
        self.in_range("batch_size", batch_size, 1, MAX_BATCH_STEPS // length)
        self.min_length = length if min_length is None else min_length
        self.in_range("min_length", self.min_length, self.shortest(), length)
        self.evaluation_size = self.in_range("evaluation_size", evaluation_size, 1)
        if max_error_rate is not None and not 0 <= max_error_rate < 1:
            raise LonglagError(f"task.max_error_rate must be at least 0 and below 1, got {max_error_rate}.")
        self.max_error_rate = max_error_rate

    def shortest(self) -> int:
        """The least `length` that the task's definition allows."""
        return 1

    @abstractmethod
    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        """`batch_size` sequences, drawn from `rng` alone."""

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        rng = self.rng(split, seed, step)
        fixed = split != "train" or self.min_length == self.length
        return self.generate(
            rng, self.length if fixed else int(rng.integers(self.min_length, self.length + 1))
        )

    def sample(self, split: Split, seed: int, count: int) -> Iterator[Batch]:
        """The first batches: all are drawn alike, so these are as fair as any."""
        return (self.batch(split, seed, step) for step in range(min(count, self.evaluation_batches(split))))

    @staticmethod
    def below(rng: np.random.Generator, high: Any, *shape: int) -> np.ndarray:
        """Uniform integers from 0 to `high` less 1. For a small batch, `rng.integers` takes twice as long."""
        return (rng.random(shape) * high).astype(np.int64)

    @staticmethod
    def distinct(draws: np.ndarray) -> np.ndarray:
        """Draws without replacement along axis 0, made in place from `draws[i]` uniform below n - i."""
        # Draw i picks among those that are left, and then steps over the earlier picks.
        for i in reversed(range(len(draws) - 1)):
            draws[i + 1 :] += draws[i + 1 :] >= draws[i]
        return draws

    def test_sample(self, sequences: int = 4096) -> list[Batch]:
        """Test batches from which to estimate a baseline. Very long sequences are fewer."""
        count = -(-max(1, min(sequences, 2**23 // self.length)) // self.batch_size)
        return [self.batch("test", 0, step) for step in range(count)]

    def solved(self, metrics: Mapping[str, float]) -> bool | None:
        accuracy = metrics.get("sequence_accuracy", metrics.get("accuracy"))
        if accuracy is None:
            if self.max_error_rate is not None:
                raise LonglagError(
                    f"task.max_error_rate needs an accuracy, and {type(self).__name__} reports none. "
                    'Add "accuracy" to its score_names, or define its own `solved`.'
                )
            return None
        allowed = self.default_error_rate if self.max_error_rate is None else self.max_error_rate
        # Accuracy is a float32 mean, so exactly the allowed number of errors can read a little over it.
        return 1 - accuracy <= allowed + 1e-7
