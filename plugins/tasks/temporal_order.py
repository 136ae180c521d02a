import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from longlag import Batch, Classification, Shortcut, register_task
from longlag.data import Generated

X, START, END = 4, 6, 7  # 0 to 3 are distractors, and Y is 5


@register_task("temporal_order")
class TemporalOrder(Classification, Generated):
    """Name the order of two or three widely spaced symbols, each X or Y: a c Y b d X a gives YX, class 2.

    variant      positions, in % of `length`             length      right when
    hochreiter   10-20, 50-60, or 10-20, 33-43, 66-76    T to 1.1T   all outputs are within 0.3
    pascanu      10-20, 50-60, or 10-20, 30-40, 60-70    T           the top class is

    Hochreiter and Schmidhuber's 1997 variant also has a start and an end symbol.
    """

    score_names = ("accuracy", "error")

    def __init__(
        self, symbols: int = 2, variant: Literal["hochreiter", "pascanu"] = "hochreiter", **options: Any
    ) -> None:
        self.symbols, self.variant = self.in_range("symbols", symbols, 2, 3), variant
        super().__init__(**options)
        self.input_size, self.output_size = 6, 2**symbols
        if variant == "hochreiter":
            self.input_size, self.tolerance, self.default_error_rate = 8, 0.3, 0.0

    def shortest(self) -> int:
        return 20 if self.variant == "hochreiter" else 10

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        shape, rows, lengths = (self.batch_size, self.symbols), np.arange(self.batch_size), None
        three = [10, 33, 66] if self.variant == "hochreiter" else [10, 30, 60]
        starts = np.array([10, 50] if self.symbols == 2 else three) * length // 100
        if self.variant == "hochreiter":
            # The paper counts from 1 and includes both ends.
            positions = starts - 1 + self.below(rng, length // 10 + 1, *shape)
            lengths = length + self.below(rng, length // 10 + 1, self.batch_size)
            length += length // 10
        else:
            positions = starts + self.below(rng, length // 10, *shape)
        bits = self.below(rng, 2, *shape)
        inputs = self.below(rng, X, self.batch_size, length)
        inputs[rows[:, None], positions] = X + bits
        relevant = inputs >= X
        if lengths is not None:
            inputs[:, 0], inputs[rows, lengths - 1] = START, END
        return Batch.at_end(inputs, bits @ (4, 2, 1)[-self.symbols :], lengths, relevant)

    def baseline(self) -> float:
        return math.log(self.output_size)

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": 0.0 if self.tolerance else 1 / self.output_size}

    def shortcut(self) -> Shortcut:
        orders = np.array([math.comb(self.symbols, ys) for ys in range(self.symbols + 1)])
        # One order is guessed for each count of Ys. Within a tolerance, only all X or all Y is right.
        right = 2 if self.tolerance else len(orders)
        scores = {
            "loss": float(orders @ np.log(orders)) / self.output_size,
            "accuracy": right / self.output_size,
        }
        return Shortcut("the symbols without their order", scores)

    def solved(self, metrics: Mapping[str, float]) -> bool | None:
        return super().solved(metrics) and (self.variant != "hochreiter" or metrics["error"] < 0.1)
