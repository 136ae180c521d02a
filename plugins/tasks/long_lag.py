import math
from typing import Any

import numpy as np

from longlag import Batch, Classification, register_task
from longlag.data import Generated

START, TRIGGER, FIRST_DISTRACTOR = 2, 3, 4  # x is 0 and y is 1


@register_task("long_lag")
class LongLag(Classification, Generated):
    """Name the second symbol, x or y, after noise: b y a7 a2 a9 e gives y (Hochreiter and Schmidhuber's 2c).

    `length` is the paper's q, the least number of distractors, and `distractors` its p, their kinds. After
    q of them, each step is the trigger with probability 0.1. Right when both outputs are within 0.2.
    """

    output_size = 2
    tolerance = 0.2
    default_error_rate = 0.0

    def __init__(self, distractors: int = 100, **options: Any) -> None:
        super().__init__(**options)
        self.input_size = FIRST_DISTRACTOR + self.in_range("distractors", distractors, 1)

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        lengths = 2 + length + rng.geometric(0.1, self.batch_size)
        inputs = rng.integers(FIRST_DISTRACTOR, self.input_size, (self.batch_size, lengths.max()))
        targets = self.below(rng, 2, self.batch_size)
        inputs[:, 0], inputs[:, 1] = START, targets
        inputs[np.arange(self.batch_size), lengths - 1] = TRIGGER
        return Batch.at_end(inputs, targets, lengths, inputs < START)

    def baseline(self) -> float:
        return math.log(2)

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": 0.0}
