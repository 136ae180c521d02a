import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from longlag import Batch, Classification, Shortcut, Split, register_task
from longlag.data import guess_by_cue

B, T, P, S, X, V, E = range(7)
DONE = 5
EMITS = np.array([[T, P], [S, X], [T, V], [X, S], [P, V]])
GOES_TO = np.array([[1, 2], [1, 3], [2, 4], [2, DONE], [3, DONE]])


@register_task("reber")
class EmbeddedReber(Classification):
    """Predict each next symbol of B k B ... E k E, where k is T or P (Hochreiter and Schmidhuber 1997).

    Only the second k needs a long memory. Each seed has `strings` training strings and as many test strings
    that are not among them. Validation is the paper's criterion: the training strings and as many unseen
    ones. A step is right when its legal symbols hold the top outputs. Strings have at least `length`
    symbols: until then the exit is not legal. The paper's grammar is the default, 9.

    Targets are `[batch, time, 2]`: the next symbol, and the other legal one (or the same again).
    """

    input_size = output_size = 7
    score_names = ("accuracy", "sequence_accuracy")
    headline = "sequence_accuracy"

    def __init__(self, length: int = 9, strings: int = 256, batch_size: int = 32) -> None:
        super().__init__(batch_size)
        self.length = self.in_range("length", length, 9, 100_000)
        self.strings = self.in_range("strings", strings, 1, 100_000)
        self._sets: dict[int, dict[Split, np.ndarray]] = {}

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        strings = self._of_seed(seed)[split]
        if split == "train":
            return self._batch(
                strings[self.rng(split, seed, step).integers(self.strings, size=self.batch_size)]
            )
        return self._batch(strings[step * self.batch_size : (step + 1) * self.batch_size])

    def probe_batch(self, seed: int) -> Batch:
        """Unseen strings less their last symbol, so that lag 0 is the prediction of the second k."""
        return self._batch(self._of_seed(seed)["val"][: self.batch_size], cut=1)

    def evaluation_batches(self, split: Split) -> int:
        return -(-self.strings * (2 if split == "val" else 1) // self.batch_size)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().loss(outputs, targets[..., 0])

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits, legal = outputs[batch.mask], batch.targets[batch.mask]
        right = logits.gather(1, legal).amin(1) > logits.scatter(1, legal, -torch.inf).amax(1)
        return {"accuracy": right, "sequence_accuracy": self.all_right(right, batch.mask)}

    def baseline(self) -> float:
        """The entropy of a symbol given only the one before, in the test strings of seed 0."""
        symbols = self._of_seed(0)["test"][..., 0]
        within = symbols[:, 1:] >= 0
        return guess_by_cue(symbols[:, :-1][within], symbols[:, 1:][within])["loss"]

    def shortcut(self) -> Shortcut:
        targets = self._of_seed(0)["test"][:, 1:]
        steps, choices = int((targets[..., 0] >= 0).sum()), int((targets[..., 0] != targets[..., 1]).sum())
        scores = {
            "loss": math.log(2) * (choices + self.strings) / steps,
            "accuracy": 1 - self.strings / 2 / steps,
            "sequence_accuracy": 0.5,
        }
        return Shortcut("the grammar with a guess at the second k", scores)

    def solved(self, metrics: Mapping[str, float]) -> bool:
        return metrics["sequence_accuracy"] == 1

    def _batch(self, strings: np.ndarray, cut: int = 0) -> Batch:
        lengths = (strings[..., 0] >= 0).sum(1) - 1 - cut
        strings = strings[:, : lengths.max() + 1].clip(0).astype(np.int64)
        relevant = np.tile(np.arange(lengths.max()) == 1, (len(strings), 1))
        return Batch.at_each_step(strings[:, :-1, 0], strings[:, 1:], lengths, relevant)

    def _of_seed(self, seed: int) -> dict[Split, np.ndarray]:
        if seed not in self._sets:
            rng = self.rng("val", seed, 0)
            train = self._draw(rng)
            seen = {string[:, 0].tobytes() for string in train}
            unseen: list[np.ndarray] = []
            while len(unseen) < 2 * self.strings:
                unseen += [string for string in self._draw(rng) if string[:, 0].tobytes() not in seen]
            val, test = unseen[: self.strings], unseen[self.strings : 2 * self.strings]
            self._sets[seed] = {"train": _stack(train), "val": _stack(val + train), "test": _stack(test)}
        return self._sets[seed]

    def _draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        """`strings` strings, each `[symbols, 2]`. All walk the graph together."""
        state = np.zeros(self.strings, int)
        columns: list[np.ndarray] = []
        while (walking := state != DONE).any():
            here, coin = state % DONE, rng.integers(2, size=self.strings)
            other = 1 - coin
            if len(columns) + 7 < self.length:
                barred = GOES_TO[here, 1] == DONE
                coin[barred] = other[barred] = 0
            columns.append(np.where(walking, [EMITS[here, coin], EMITS[here, other]], -1).astype(np.int8))
            state = np.where(walking, GOES_TO[here, coin], DONE)
        frames = {k: np.array([[B, k, B, E, k, E], [B, T + P - k, B, E, k, E]], np.int8).T for k in (T, P)}
        return [
            np.concatenate([frames[k][:3], inner[inner[:, 0] >= 0], frames[k][3:]])
            for k, inner in zip(
                rng.choice([T, P], self.strings), np.transpose(columns, (2, 0, 1)), strict=True
            )
        ]


def _stack(strings: list[np.ndarray]) -> np.ndarray:
    stacked = np.full((len(strings), max(map(len, strings)), 2), -1, np.int8)
    for row, string in zip(stacked, strings, strict=True):
        row[: len(string)] = string
    return stacked
