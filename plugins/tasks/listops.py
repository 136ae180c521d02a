import math
from functools import cached_property
from typing import Any

import numpy as np

from longlag import Batch, Classification, Shortcut, data, register_task
from longlag.data import Generated, guess_by_cue


@register_task("listops")
class ListOps(Classification, Generated):
    """Evaluate a nested expression: [MAX 2 [MIN 7 4 ] 3 ] gives 4 (as in the Long Range Arena).

    Tokens 0 to 9 are digits, 10 to 13 open MIN, MAX, MED (the median, rounded down) and SM (the sum modulo
    10), and 14 closes. An expression has more than `length / 4` tokens and fewer than `length`.
    """

    input_size, output_size = 15, 10

    def __init__(self, length: int = 2000, **options: Any) -> None:
        super().__init__(length=length, **options)

    def shortest(self) -> int:
        return 5

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        # A level holds 1.5 times the nodes of the one above, so ten levels rarely reach far beyond 2,000.
        depth = 10 + max(0, math.ceil(math.log(length / 2000, 1.5)))
        stream = rng.integers(2**63, dtype=np.uint64)
        tokens, lengths, values = data.draw_expressions(stream, self.batch_size, length // 4, length, depth)
        return Batch.at_end(tokens[:, : lengths.max()].astype(np.int64), values, lengths)

    @cached_property
    def _roots_and_values(self) -> np.ndarray:
        return np.hstack(
            [[batch.inputs[:, 0].numpy(), batch.targets[:, 0].numpy()] for batch in self.test_sample()]
        )

    def baseline(self) -> float:
        return guess_by_cue(0, self._roots_and_values[1])["loss"]

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": guess_by_cue(0, self._roots_and_values[1])["accuracy"]}

    def shortcut(self) -> Shortcut:
        return Shortcut("the first token alone", guess_by_cue(*self._roots_and_values))
