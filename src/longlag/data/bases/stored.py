"""The bases of tasks whose data is in files."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longlag.data.downloads import locate
from longlag.data.examples import Example, Splits, divide, label_key
from longlag.errors import LonglagError
from longlag.task import MAX_LENGTH, SPLITS, Batch, Split, Task


class Stored(Task):
    """A task that reads `path` when its data is first needed.

    Splits that the files do not give are taken from the training data: `val_share` and `test_share` of it.
    """

    public_sets: tuple[str, ...] = ()
    """The names that `path` may be instead of a file."""

    def __init__(
        self, path: str, batch_size: int = 32, val_share: float = 0.1, test_share: float = 0.1
    ) -> None:
        super().__init__(batch_size)
        if not (val_share > 0 and test_share > 0 and val_share + test_share < 1):
            raise LonglagError(
                "task.val_share and task.test_share must be above 0 and sum to less than 1, "
                f"got {val_share} and {test_share}."
            )
        self.path = path
        self.shares: dict[Split, float] = {"val": val_share, "test": test_share}
        self._epoch: tuple[tuple[int, int], list[np.ndarray]] | None = None

    @cached_property
    def source(self) -> Path:
        """Where the data is on this machine."""
        return locate(str(self.path), self.public_sets)

    def shuffled(self, lengths: np.ndarray, seed: int, step: int) -> np.ndarray:
        """The indices in training batch `step`. An epoch has each once, beside others of about its length."""
        epoch, index = divmod(step, -(-len(lengths) // self.batch_size))
        if self._epoch is None or self._epoch[0] != (seed, epoch):
            rng = self.rng("train", seed, epoch)
            # Without the noise, the same sequences would meet in every epoch.
            batches = self.in_batches(np.argsort(lengths * rng.uniform(0.8, 1.25, len(lengths))))
            self._epoch = (seed, epoch), [batches[i] for i in rng.permutation(len(batches))]
        return self._epoch[1][index]

    def in_batches(self, order: np.ndarray) -> list[np.ndarray]:
        """`order` in as few batches as will hold it. Their sizes differ by one at most."""
        return np.array_split(order, -(-len(order) // self.batch_size))

    @staticmethod
    def listed(option: str | Sequence[str] | None) -> list[str]:
        """An option that takes one value or several, as a list."""
        return [option] if isinstance(option, str) else list(option or [])

    @staticmethod
    def check_length(place: str, steps: int) -> None:
        """Refuse a sequence that is empty or too long."""
        if not steps:
            raise LonglagError(f"{place} is empty.")
        if steps > MAX_LENGTH:
            raise LonglagError(
                f"{place} has over {MAX_LENGTH:,} steps, which is the limit. Cut it into parts."
            )


class Sequences(Stored):
    """Separate sequences of any lengths, batched with others of about their length."""

    @abstractmethod
    def read(self, path: Path) -> Splits:
        """The examples in the splits that the files give, and all as `train` if they give none."""

    @abstractmethod
    def encode(self, example: Example) -> np.ndarray:
        """An example's steps, `[time, ...]`, by means of `fitted`."""

    @abstractmethod
    def collate(self, steps: Sequence[np.ndarray], examples: Sequence[Example]) -> Batch:
        """The batch of some examples and their encoded steps."""

    @cached_property
    def examples(self) -> Splits:
        """The examples of all three splits."""
        return divide(self.read(self.source), self.shares, self.source)

    @cached_property
    def _encoded(self) -> dict[Split, tuple[list[np.ndarray], np.ndarray]]:
        return {split: self._encode_all(self.examples[split]) for split in SPLITS}

    @cached_property
    def _by_length(self) -> dict[Split, list[np.ndarray]]:
        return {s: self.in_batches(np.argsort(self._encoded[s][1], kind="stable")) for s in SPLITS}

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        if split == "train":
            return self._gather(split, self.shuffled(self._encoded[split][1], seed, step))
        return self._gather(split, self._by_length[split][step])

    def sample(self, split: Split, seed: int, count: int) -> Iterator[Batch]:
        # A batch holds one length, and length may go with the class, so the sample is one of sequences.
        order = np.concatenate(self._by_length[split])
        chosen = order[self.spread(len(order), count * self.batch_size)]
        return (self._gather(split, part) for part in self.in_batches(chosen))

    def probe_batch(self, seed: int) -> Batch:
        order = self.rng("val", seed, 0).permutation(len(self.examples["val"]))
        return self._gather("val", order[: self.batch_size])

    def evaluation_batches(self, split: Split) -> int:
        return len(self._by_length[split])

    def epoch_batches(self) -> int:
        return len(self._by_length["train"])

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for split in SPLITS:
            for example in self.examples[split]:
                digest.update(example.digest() + f"{split} {label_key(example.label)}\n".encode())
        return digest.hexdigest()

    def new_batches(self, examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Indices, inputs and lengths of examples outside the splits, in batches of similar length."""
        steps, lengths = self._encode_all(examples)
        for chosen in self.in_batches(np.argsort(lengths, kind="stable")) if steps else []:
            inputs, _ = self.pad([steps[i] for i in chosen])
            yield chosen, torch.from_numpy(inputs), torch.from_numpy(lengths[chosen])

    @staticmethod
    def pad(steps: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
        """Sequences in one array of float32, or of int64 for symbols, and their lengths if unequal."""
        lengths = np.array([len(one) for one in steps])
        symbols = steps[0].ndim == 1
        padded = np.zeros((len(steps), lengths.max(), *steps[0].shape[1:]), "int64" if symbols else "float32")
        for row, one in zip(padded, steps, strict=True):
            row[: len(one)] = one
        return padded, lengths if lengths.min() < lengths.max() else None

    def _encode_all(self, examples: Sequence[Example]) -> tuple[list[np.ndarray], np.ndarray]:
        steps = []
        for example in examples:
            steps.append(self.encode(example))
            self.check_length(example.place, len(steps[-1]))
        return steps, np.array([len(one) for one in steps])

    def _gather(self, split: Split, chosen: np.ndarray) -> Batch:
        steps, examples = self._encoded[split][0], self.examples[split]
        return self.collate([steps[i] for i in chosen], [examples[i] for i in chosen])
