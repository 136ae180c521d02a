"""Scaling of features to zero mean and unit deviation."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Scale(NamedTuple):
    """Each feature's mean and deviation, as lists so that they can be stored as JSON."""

    mean: list[float]
    deviation: list[float]

    @classmethod
    def of(cls, sequences: Iterable[np.ndarray]) -> "Scale":
        """The scale of all steps of some sequences, each `[time, features]`. A constant has deviation 1."""
        count, origin, sums = 0, None, np.zeros((2, 1))
        for steps in sequences:
            # Sums about the first value lose no digits to a large offset.
            origin = steps[0].astype(float) if origin is None else origin
            offsets = steps - origin
            count, sums = count + len(steps), sums + np.stack([offsets.sum(0), (offsets * offsets).sum(0)])
        mean, square = sums / count
        deviation = np.sqrt((square - mean**2).clip(0))
        return cls((origin + mean).tolist(), np.where(deviation > 0, deviation, 1).tolist())

    def apply(self, steps: np.ndarray) -> np.ndarray:
        """`steps`, `[time, features]`, scaled, in float32."""
        return ((steps - np.array(self.mean)) / self.deviation).astype(np.float32)
