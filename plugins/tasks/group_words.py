import itertools
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag import Batch, Classification, LonglagError, Shortcut, register_task
from longlag.data import Generated

LARGEST = {"S": 6, "A": 6, "Z": 1000}


@register_task("group_words")
class GroupWords(Classification, Generated):
    """Give the product so far of `length` random elements of a group (Merrill, Petty and Sabharwal 2024).

    input    ^ 2 3 4 1       in Z5; ^ is the start token, whose number is the group's size
    target     2 0 4 0

    `group` is Sn (the permutations of n things), An (the even ones) or Zn (addition modulo n). Permutations
    are numbered in lexicographic order, and p q sends i to p[q[i]]. With `swaps`, the inputs of Sn are only
    the identity and exchanges of two things. `last_accuracy` counts the whole word's product alone.
    """

    score_names = ("accuracy", "last_accuracy", "sequence_accuracy")
    headline = "sequence_accuracy"

    def __init__(
        self, group: str = "S3", swaps: bool = False, start_token: bool = True, **options: Any
    ) -> None:
        super().__init__(**options)
        name = re.fullmatch(r"([SAZ])(\d{1,4})", group.upper())
        if not name or not 2 + (name[1] == "A") <= int(name[2]) <= LARGEST[name[1]]:
            raise LonglagError(f"task.group must be S2 to S6, A3 to A6 or Z2 to Z1000, got {group!r}.")
        if swaps and name[1] != "S":
            raise LonglagError(f"task.swaps=true needs a symmetric group such as S5, got {group!r}.")
        self.kind, n, self.start_token = name[1], int(name[2]), start_token
        if self.kind == "Z":
            self.products = np.add.outer(np.arange(n), np.arange(n)) % n
            self.alphabet = np.arange(n)
        else:
            elements = np.array(list(itertools.permutations(range(n))))
            self.odd = np.triu(elements[:, :, None] > elements[:, None]).sum((1, 2)) % 2 == 1
            elements = elements[~self.odd] if self.kind == "A" else elements
            digits = n ** np.arange(n)[::-1]
            self.products = np.searchsorted(elements @ digits, elements[:, elements] @ digits)
            self.alphabet = np.flatnonzero((elements != np.arange(n)).sum(1) <= (2 if swaps else n))
        self.output_size = len(self.products)
        self.input_size = self.output_size + start_token

    def generate(self, rng: np.random.Generator, length: int) -> Batch:
        word = self.alphabet[self.below(rng, len(self.alphabet), self.batch_size, length)]
        # Each pass doubles the number of elements that every product covers.
        products, span = word.copy(), 1
        while span < length:
            products[:, span:] = self.products[products[:, :-span], products[:, span:]]
            span *= 2
        start = (0, 0), (int(self.start_token), 0)
        inputs = np.pad(word, start, constant_values=self.output_size)
        elements = inputs < self.output_size
        return Batch.of(inputs, np.pad(products, start), None, elements, elements)

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        scores = super().scores(outputs, batch)
        return {
            **scores,
            "last_accuracy": torch.zeros_like(batch.mask).masked_scatter(batch.mask, scores["accuracy"])[
                :, -1
            ],
        }

    def baseline(self) -> float:
        return self._guess(np.zeros(self.output_size, bool))["loss"]

    def baseline_metrics(self) -> dict[str, float]:
        scores = self._guess(np.zeros(self.output_size, bool))
        del scores["loss"]
        return {**scores, "sequence_accuracy": len(self.alphabet) ** (1.0 - self.length)}

    def shortcut(self) -> Shortcut | None:
        """The sign of a permutation is a parity, which a cell can track without the rest of the group."""
        return Shortcut("the sign alone", self._guess(self.odd)) if self.kind == "S" else None

    def _guess(self, known: np.ndarray) -> dict[str, float]:
        """The scores of one who knows the step, its input, and `known[p]` of the product p before it."""
        chances = np.eye(1, self.output_size)[0]
        losses, hits = np.zeros(self.length), np.zeros(self.length)
        for step in range(self.length):
            parts = [part for part in (chances[known], chances[~known]) if part.any()]
            losses[step:] = sum(part[part > 0] @ np.log(part.sum() / part[part > 0]) for part in parts)
            hits[step:] = sum(part.max() for part in parts)
            if np.ptp(chances) < 1e-9:  # every product is now as likely as any other, and stays so
                break
            weights = np.repeat(chances / len(self.alphabet), len(self.alphabet))
            chances = np.bincount(self.products[:, self.alphabet].ravel(), weights, self.output_size)
        return {
            "loss": float(losses.mean()),
            "accuracy": float(hits.mean()),
            "last_accuracy": float(hits[-1]),
        }
