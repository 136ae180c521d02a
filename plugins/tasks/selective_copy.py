import math
from typing import Any

import numpy as np

from longlag import Batch, Classification, Shortcut, register_task
from longlag.data import Generated, guess_by_counts


@register_task("selective_copy")
class SelectiveCopy(Classification, Generated):
    """Repeat `items` symbols that are scattered among `length` steps of noise (Gu and Dao 2023).

    input    . 3 . . 7 . : :       0 is noise and `symbols + 1` the prompt
    target               3 7
    """

    score_names = ("accuracy", "sequence_accuracy")

    def __init__(self, items: int = 16, symbols: int = 14, **options: Any) -> None:
        self.items = self.in_range("items", items, 1)
        self.symbols = self.in_range("symbols", symbols, 2)
        super().__init__(**options)
        self.input_size, self.output_size = symbols + 2, symbols + 1

    def shortest(self) -> int:
        return self.items

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        shape = self.batch_size, length + self.items
        inputs, targets, mask = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape, bool)
        places = rng.random((self.batch_size, length)).argpartition(self.items - 1)[:, : self.items]
        pattern = 1 + self.below(rng, self.symbols, *places.shape)
        inputs[np.arange(self.batch_size)[:, None], np.sort(places)] = targets[:, length:] = pattern
        relevant = inputs > 0
        inputs[:, length:], mask[:, length:] = self.symbols + 1, True
        return Batch.of(inputs, targets, None, mask, relevant)

    def baseline(self) -> float:
        return math.log(self.symbols)

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": 1 / self.symbols}

    def shortcut(self) -> Shortcut:
        return Shortcut("the symbols without their order", guess_by_counts(self.items, self.symbols))
