from functools import cached_property
from typing import Any

import numpy as np

from longlag import Batch, Classification, data, register_task
from longlag.data import Generated, guess_by_cue


@register_task("modular_arithmetic")
class ModularArithmetic(Classification, Generated):
    """Evaluate an expression modulo 5: 1 + 2 * 3 gives 2, and (-1*(2)) gives 3 (Deletang et al. 2023).

    Tokens are the digits below `modulus`, and then + - * ( ). Without `brackets`, digits and operators take
    turns, products come first, and an even `length` is one less. With them, an expression is d, -d, (d),
    (-d), or two expressions around an operator in brackets, split at a uniform place.
    """

    def __init__(
        self, brackets: bool = False, modulus: int = 5, multiply: bool = True, **options: Any
    ) -> None:
        super().__init__(**options)
        self.brackets, self.operators = brackets, 2 + multiply
        self.output_size = self.in_range("modulus", modulus, 2, 100)
        self.input_size = modulus + (5 if brackets else 3)

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        draw = data.draw_bracketed if self.brackets else data.draw_flat
        length -= not self.brackets and length % 2 == 0
        tokens, values = draw(rng.random((self.batch_size, length)), self.output_size, self.operators)
        return Batch.at_end(tokens, values)

    @cached_property
    def _by_last_token(self) -> dict[str, float]:
        batches = self.test_sample(max(4096, 50 * self.output_size**2))
        return guess_by_cue(
            *np.hstack([[b.inputs[:, -1].numpy(), b.targets[:, -1].numpy()] for b in batches])
        )

    def baseline(self) -> float:
        return self._by_last_token["loss"]

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": self._by_last_token["accuracy"]}
