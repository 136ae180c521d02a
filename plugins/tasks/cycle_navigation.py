from functools import cached_property
from typing import Any

import numpy as np

from longlag import Batch, Classification, register_task
from longlag.data import Generated


@register_task("cycle_navigation")
class CycleNavigation(Classification, Generated):
    """Name the place reached on a ring of `places`: +1 -1 0 -1 -1 gives 3 (Deletang et al. 2023).

    Tokens 0, 1 and 2 are the moves -1, 0 and +1, and the walk starts at place 0.
    """

    input_size = 3

    def __init__(self, places: int = 5, **options: Any) -> None:
        super().__init__(**options)
        self.output_size = self.in_range("places", places, 2, 10_000)

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        tokens = self.below(rng, 3, self.batch_size, length)
        return Batch.at_end(tokens, (tokens - 1).sum(1) % self.output_size, relevant=tokens != 1)

    @cached_property
    def _before_last_move(self) -> np.ndarray:
        """The chance of each place. A move is a convolution, so many moves are a power of its transform."""
        move = (1 + 2 * np.cos(2 * np.pi * np.fft.fftfreq(self.output_size))) / 3
        return np.fft.ifft(move ** (self.length - 1)).real.clip(1e-300)

    def baseline(self) -> float:
        return float(-self._before_last_move @ np.log(self._before_last_move))

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": float(self._before_last_move.max())}
