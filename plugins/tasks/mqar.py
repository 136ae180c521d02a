import math
from typing import Any

import numpy as np

from longlag import Batch, Classification, Shortcut, register_task
from longlag.data import Generated


@register_task("mqar")
class AssociativeRecall(Classification, Generated):
    """Multi-query associative recall: give each key's value when it comes again (Arora et al. 2023).

    input    2 8 4 7 . . 4 . 2 .       0 fills; keys are below `vocabulary / 2`, values from there on
    target               7   8

    A key returns at an even offset. Slot i has weight i^-0.99, so near ones are more likely.
    """

    score_names = ("accuracy", "sequence_accuracy")

    def __init__(self, pairs: int = 4, vocabulary: int = 128, **options: Any) -> None:
        self.pairs = self.in_range("pairs", pairs, 1, 10_000)
        self.input_size = self.output_size = self.in_range("vocabulary", vocabulary, 2 * pairs + 2)
        self.half = vocabulary // 2
        super().__init__(**options)

    def shortest(self) -> int:
        return 4 * self.pairs

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        shape, stored = (self.batch_size, length), 2 * self.pairs
        left = np.array([self.half - 1, self.input_size - self.half]) - np.arange(self.pairs)[:, None]
        pairs = self.distinct(self.below(rng, left[..., None], self.pairs, 2, self.batch_size))
        keys, values = pairs[:, 0].T + 1, pairs[:, 1].T + self.half

        # The first arrivals of exponential clocks are a weighted draw without replacement.
        slots = np.arange(1, (length - stored) // 2 + 1)
        arrivals = rng.standard_exponential((self.batch_size, len(slots))) * slots**0.99
        queries = np.arange(self.batch_size)[:, None], stored + 2 * arrivals.argsort()[:, : self.pairs]

        inputs, targets, relevant = (
            np.zeros(shape, np.int64),
            np.zeros(shape, np.int64),
            np.zeros(shape, bool),
        )
        inputs[:, 0:stored:2] = inputs[queries] = keys
        inputs[:, 1:stored:2] = targets[queries] = values
        relevant[:, :stored] = True
        return Batch.of(inputs, targets, None, targets > 0, relevant)

    def baseline(self) -> float:
        return math.log(self.input_size - self.half)

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": 1 / (self.input_size - self.half)}

    def shortcut(self) -> Shortcut:
        return Shortcut(
            "the values without their keys", {"loss": math.log(self.pairs), "accuracy": 1 / self.pairs}
        )
