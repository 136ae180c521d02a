import math

import numpy as np

from longlag import Batch, Classification, register_task
from longlag.data import Generated


@register_task("parity")
class Parity(Classification, Generated):
    """Say whether the number of ones is odd: 1 0 1 1 gives 1 (Deletang et al. 2023).

    It is learnt from short sequences, so set `min_length=1`, and test at greater lengths.
    """

    input_size = output_size = 2

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        bits = self.below(rng, 2, self.batch_size, length)
        return Batch.at_end(bits, bits.sum(1) % 2, relevant=np.ones(bits.shape, bool))

    def baseline(self) -> float:
        # A single bit is its own parity, which takes no memory.
        return math.log(2) * (self.length > 1)

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": 0.5 if self.length > 1 else 1.0}
