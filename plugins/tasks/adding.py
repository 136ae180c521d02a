from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from longlag import Batch, Regression, register_task
from longlag.data import Generated


class MarkedPair(Regression, Generated):
    """Random values in channel 0, two of them marked in channel 1, and a function of those two at the end.

    variant      values     marks                         length      right when
    arjovsky     U[0, 1]    one in each half              T           (solved at a mean squared error)
    hochreiter   U[-1, 1]   in the first 10, T/2 - 1      T to 1.1T   the error is under 0.04
    pascanu      U[0, 1]    in [0, 0.1L), [0.1L, 0.5L)    T to 1.1T   its square is under 0.04
    """

    input_size, output_size, value_channel = 2, 1, 0
    score_names = ("mae", "accuracy")
    lowest = 0.0
    neutral = 0.0
    """What Hochreiter's first value counts as if it is marked."""

    def __init__(self, variant: str, **options: Any) -> None:
        self.variant = variant
        self.tolerance = 0.2 if variant == "pascanu" else 0.04
        super().__init__(**options)

    def shortest(self) -> int:
        return {"arjovsky": 2, "hochreiter": 22, "pascanu": 10}[self.variant]

    @abstractmethod
    def target(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The answer, `[batch, 1]`, from the two marked values."""

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        size, rows, lengths = self.batch_size, np.arange(self.batch_size), None
        if self.variant == "arjovsky":
            first, second = (
                self.below(rng, length // 2, size),
                length // 2 + self.below(rng, length - length // 2, size),
            )
        elif self.variant == "pascanu":
            length += int(rng.integers(length // 10))
            first = self.below(rng, length // 10, size)
            second = length // 10 + self.below(rng, length * 4 // 10, size)
        else:
            first, second = self.below(rng, 10, size), self.below(rng, length // 2 - 2, size)
            second += second >= first
            lengths = length + self.below(rng, length // 10 + 1, size)
            length += length // 10

        values = rng.random((size, length), np.float32)
        marked = np.zeros((size, length), bool)
        marked[rows, first] = marked[rows, second] = True
        inputs = np.empty((size, length, 2), np.float32)
        inputs[..., 0] = 2 * values - 1 if self.lowest else values
        inputs[..., 1] = marked
        if lengths is not None:
            inputs[marked[:, 0], 0, 0] = self.neutral
            inputs[~marked[:, 0], 0, 1] = inputs[rows, lengths - 1, 1] = -1
        targets = self.target(inputs[rows, first, :1], inputs[rows, second, :1])
        return Batch.at_end(inputs, targets, lengths, marked)

    def first_marked(self) -> float:
        """The chance that a value is replaced by `neutral`."""
        if self.variant != "hochreiter":
            return 0.0
        return 0.1 + 0.9 / (self.length // 2 - 2)


@register_task("adding")
class Adding(MarkedPair):
    """Add two marked values: 0.3 0.9* 0.5 0.2* 0.7 gives 1.1 (Arjovsky, Shah and Bengio 2016).

    Hochreiter and Schmidhuber's 1997 variant asks for 0.5 + (a + b) / 4, and Pascanu, Mikolov and Bengio's
    2013 variant for (a + b) / 2.
    """

    def __init__(
        self, variant: Literal["arjovsky", "hochreiter", "pascanu"] = "arjovsky", **options: Any
    ) -> None:
        super().__init__(variant, **options)
        if variant == "hochreiter":
            self.lowest, self.default_error_rate = -1.0, 0.0

    def target(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if self.variant == "hochreiter":
            return 0.5 + (a + b) / 4
        return a + b if self.variant == "arjovsky" else (a + b) / 2

    def baseline(self) -> float:
        return 1 / 6 if self.variant == "arjovsky" else (2 - self.first_marked()) / 48

    def solved(self, metrics: Mapping[str, float]) -> bool | None:
        if self.variant == "arjovsky" and self.max_error_rate is None:
            return metrics["loss"] < 0.01
        return super().solved(metrics) and (self.variant != "hochreiter" or metrics["mae"] < 0.01)


@register_task("multiplication")
class Multiplication(MarkedPair):
    """Multiply two marked values from U[0, 1]: 0.3 0.5* 0.8* 0.7 gives 0.4."""

    neutral = 1.0

    def __init__(self, variant: Literal["hochreiter", "pascanu"] = "hochreiter", **options: Any) -> None:
        super().__init__(variant, **options)
        if variant == "hochreiter":
            self.default_error_rate = 139 / 2000

    def target(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a * b

    def baseline(self) -> float:
        single = self.first_marked()
        return (single / 3 + (1 - single) / 9) - (single / 2 + (1 - single) / 4) ** 2
