import math
from typing import Any

import numpy as np
from torch import Tensor

from longlag import Batch, Classification, Shortcut, register_task
from longlag.data import Generated, guess_by_counts


@register_task("copy")
class Copy(Classification, Generated):
    """Repeat `items` symbols after a delay of `length` steps (Arjovsky, Shah and Bengio 2016).

    input    3 7 . . . : . .       0 is the blank and `symbols + 1` the delimiter
    target   . . . . . . 3 7

    The loss is the mean over all steps, as in the paper. Accuracy counts the recalled symbols only.
    """

    score_names = ("accuracy", "sequence_accuracy")
    headline = "loss"

    def __init__(self, items: int = 10, symbols: int = 8, **options: Any) -> None:
        super().__init__(**options)
        self.items = self.in_range("items", items, 1)
        self.symbols = self.in_range("symbols", symbols, 2)
        self.input_size, self.output_size = symbols + 2, symbols + 1

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        shape = self.batch_size, length + 2 * self.items
        inputs, targets, relevant = (
            np.zeros(shape, np.int64),
            np.zeros(shape, np.int64),
            np.zeros(shape, bool),
        )
        pattern = rng.integers(1, self.symbols + 1, (self.batch_size, self.items))
        inputs[:, : self.items] = targets[:, -self.items :] = pattern
        inputs[:, -self.items - 1] = self.symbols + 1
        relevant[:, : self.items] = True
        return Batch.at_each_step(inputs, targets, relevant=relevant)

    def judged(self, batch: Batch) -> Tensor:
        return batch.targets != 0

    def baseline(self) -> float:
        return self.items * math.log(self.symbols) / (self.length + 2 * self.items)

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": 1 / self.symbols}

    def shortcut(self) -> Shortcut:
        scores = guess_by_counts(self.items, self.symbols)
        scores["loss"] *= self.items / (self.length + 2 * self.items)
        return Shortcut("the symbols without their order", scores)
