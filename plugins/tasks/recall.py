import math
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from longlag import Batch, Classification, LonglagError, Shortcut, Split, register_task
from longlag.data import Generated


class InContextRecall(Classification, Generated):
    """Keys, each followed by its value under a map that is new in each sequence (MAD; Poli et al. 2024).

    Validation and test score the values of keys that have come before. Training scores every next token,
    as the authors do, or with `train_on_all=false` only those values.
    """

    score_names = ("accuracy", "sequence_accuracy")
    keys: int
    values: int
    """Tokens from 0 are keys, and the next `values` are values."""

    def __init__(self, length: int = 128, train_on_all: bool = True, **options: Any) -> None:
        super().__init__(length=length, **options)
        self.train_on_all = train_on_all

    @abstractmethod
    def draw(self, rng: np.random.Generator, length: int, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, one more than the model reads, and whether each can be recalled."""

    def generate(self, rng: np.random.Generator, length: int, training: bool = False) -> Batch:
        tokens, recalled = self.draw(rng, length, training)
        return Batch.of(
            tokens[:, :-1], tokens[:, 1:], None, recalled[:, 1:] | (training and self.train_on_all)
        )

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        rng = self.rng(split, seed, step)
        if split != "train":
            return self.generate(rng, self.length)
        return self.generate(rng, int(rng.integers(self.min_length, self.length + 1)), training=True)

    @staticmethod
    def first_of(keys: np.ndarray) -> np.ndarray:
        """Where in its row each key, `[batch, pairs]`, first occurs."""
        rows = np.arange(len(keys))[:, None]
        _, first, same = np.unique(keys * len(keys) + rows, return_index=True, return_inverse=True)
        return first[same.reshape(keys.shape)] % keys.shape[1]

    def baseline(self) -> float:
        return math.log(self.values)

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": 1 / self.values}

    def shortcut(self) -> Shortcut:
        return Shortcut("the commonest value so far", {"accuracy": self._commonest_value})

    @cached_property
    def _commonest_value(self) -> float:
        right = asked = 0
        for batch in self.test_sample(max(1, 2**16 // self.length)):
            for tokens, targets, mask in zip(
                *(part.numpy() for part in (batch.inputs, batch.targets, batch.mask)), strict=True
            ):
                counts = (tokens[:, None] == self.keys + np.arange(self.values)).cumsum(0)
                right += int((self.keys + counts[mask].argmax(1) == targets[mask]).sum())
                asked += int(mask.sum())
        return right / asked


@register_task("noisy_recall")
class NoisyRecall(InContextRecall):
    """Recall among noise: in  a 3 b 5 x y a 3 b  the second 3 and the final 5 are asked for.

    Of the `vocabulary`, the last `noise_tokens` are noise, and the rest are halved into keys and values. Two
    noise tokens take a pair's place with probability `noise`; at 0, this is MAD's plain in-context recall.
    The last key is one of those shown. An even `length` is one less.
    """

    def __init__(
        self, vocabulary: int = 32, noise_tokens: int = 16, noise: float = 0.2, **options: Any
    ) -> None:
        super().__init__(**options)
        if not 0 <= noise < 1:
            raise LonglagError(f"task.noise must be at least 0 and below 1, got {noise}.")
        self.noise, self.noise_tokens = noise, self.in_range("noise_tokens", noise_tokens, int(noise > 0))
        self.input_size = self.output_size = self.in_range("vocabulary", vocabulary, noise_tokens + 4)
        self.keys = (vocabulary - noise_tokens) // 2
        self.values = vocabulary - noise_tokens - self.keys

    def shortest(self) -> int:
        return 3

    def draw(self, rng: np.random.Generator, length: int, training: bool) -> tuple[np.ndarray, np.ndarray]:
        shape = size, pairs = self.batch_size, (length + 1) // 2
        rows, places = np.arange(size), np.arange(pairs)
        noisy = rng.random(shape) < self.noise
        noisy[rows, self.below(rng, pairs - 1, size)] = noisy[:, -1] = False
        keys = np.where(noisy, self.keys, self.below(rng, self.keys, *shape))
        first = self.first_of(keys)
        new = (first == places) & ~noisy
        first[:, -1] = ((1 + rng.random(shape)) * new)[:, :-1].argmax(1)
        tokens = np.stack([keys, self.keys + self.below(rng, self.values, *shape)], -1)[rows[:, None], first]
        tokens[noisy] = self.keys + self.values + self.below(rng, self.noise_tokens, int(noisy.sum()), 2)
        recalled = ((first < places) & ~noisy)[..., None] & [False, True]
        return tokens.reshape(size, -1), recalled.reshape(size, -1)


@register_task("fuzzy_recall")
class FuzzyRecall(InContextRecall):
    """Recall of runs of tokens: after  . a c b 3 5 b a c 4 a c b  the tokens 3 and 5 are asked for.

    A key or value is a run of 1 to `run` different tokens; in validation and test every key has `run`. The
    last token of the `vocabulary` pads on the left, and the rest are halved into keys and values. The last
    key is one of those shown.
    """

    def __init__(self, vocabulary: int = 16, run: int = 3, **options: Any) -> None:
        self.run = self.in_range("run", run, 1, 4)
        super().__init__(**options)
        self.input_size = self.output_size = self.in_range(
            "vocabulary", vocabulary, 2 * max(run, 2) + 1, 2048
        )
        self.keys = (vocabulary - 1) // 2
        self.values = vocabulary - 1 - self.keys

    def shortest(self) -> int:
        return 4 * self.run + 1

    def draw(self, rng: np.random.Generator, length: int, training: bool) -> tuple[np.ndarray, np.ndarray]:
        shape = size, pairs = self.batch_size, length // 2 + 1
        rows, places, run = np.arange(size), np.arange(pairs), np.arange(self.run)
        left = np.array([self.keys, self.values]) - run[:, None, None, None]
        runs = np.moveaxis(self.distinct(self.below(rng, left, self.run, *shape, 2)), 0, -1)
        sizes = 1 + self.below(rng, self.run, *shape, 2)
        if not training:
            sizes[..., 0] = self.run
        codes = ((runs[:, :, 0] + 1) * (run < sizes[..., :1])) @ (self.keys + 1) ** run
        first = self.first_of(codes)

        # As many pairs are shown as leave room for one more of any size and for the last, which repeats one.
        widths = sizes.sum(-1)[rows[:, None], first]
        starts = widths.cumsum(1) - widths
        asked = self.below(rng, (starts < length - 4 * self.run).sum(1), size)
        shown = starts < length - 2 * self.run - widths[rows, asked, None]
        first[:, -1], shown[:, -1] = first[rows, asked], True
        runs, sizes = runs[rows[:, None], first] + [[0], [self.keys]], sizes[rows[:, None], first]
        used = (run < sizes[..., None]) & shown[..., None, None]
        repeats = (first < places)[..., None, None] & [[False], [True]]

        filled = np.arange(length, -1, -1) < used.sum((1, 2, 3))[:, None]
        tokens, recalled = np.full(filled.shape, self.input_size - 1), np.zeros(filled.shape, bool)
        tokens[filled], recalled[filled] = runs[used], np.broadcast_to(repeats, used.shape)[used]
        return tokens, recalled
