"""A task's batches for Lightning. They depend on seed and step alone, so a run can resume anywhere."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.task import Batch, Split, Task
from longlag.training.setup import Setup

MERGED_ELEMENTS = 2**22
"""Evaluation batches are merged into one call while its widest tensor stays below this size."""


class Scored:
    """A batch with its scored steps picked out on the host, so that a GPU never has to be asked for them.

    `targets` is `[scored, 1, ...]`, for the steps at `rows` and `steps`. The summed loss of those steps
    times `weight` is this batch's part in the update.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.inputs = batch.inputs
        self.rows, self.steps = batch.mask.nonzero(as_tuple=True)
        self._at_end = len(self.rows) == len(batch.mask) and bool(batch.mask[:, -1].all())
        self.targets = self.pick(batch.targets).unsqueeze(1).contiguous()
        self.weight = 1.0

    def pick(self, values: Tensor) -> Tensor:
        """The scored steps, `[scored, ...]`, of `[batch, time, ...]`. Slices are quicker than indices."""
        if self._at_end:
            return values[:, -1]
        if len(self.rows) == self.batch.mask.numel():
            return values.flatten(0, 1)
        return values[self.rows, self.steps]

    def to(self, device: torch.device, dtype: torch.dtype) -> "Scored":
        """Move in place. `batch` stays on the host, where its lengths can be read without waiting."""
        for name in ("inputs", "rows", "steps", "targets"):
            tensor = getattr(self, name)
            kind = dtype if tensor.is_floating_point() else tensor.dtype
            if tensor.device != device or tensor.dtype != kind:
                setattr(self, name, tensor.to(device, kind, non_blocking=True))
        return self


@dataclass
class Stream:
    """An iterable that starts its generator anew each time. Unlike a DataLoader it draws no random seed."""

    generate: Any

    def __iter__(self) -> Iterator[Scored]:
        return self.generate()


class TaskData(pl.LightningDataModule):
    """Each process trains on batches of its own and evaluates on all, so all reach the same decisions."""

    trainer: pl.Trainer

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.task = setup.task
        self.tests = setup.tests
        self.width = max(setup.model.sizes.hidden_size, setup.model.sizes.output_size)

    def train_dataloader(self) -> Stream:
        return Stream(lambda: _in_bursts(self._training()))

    def val_dataloader(self) -> Stream:
        return Stream(lambda: iter(self._validation))

    def test_dataloader(self) -> list[Stream]:
        limit = self.config.trainer.limit_test_batches
        return [Stream(lambda task=task: self._merged(task, "test", limit)) for task in self.tests.values()]

    def transfer_batch_to_device(self, batch: Scored, device: torch.device, dataloader_idx: int) -> Scored:
        return batch.to(device, self.trainer.lightning_module.dtype)  # type: ignore[arg-type]

    @cached_property
    def _validation(self) -> list[Scored]:
        return list(self._merged(self.task, "val", self.config.trainer.limit_val_batches))

    def _training(self) -> Iterator[Scored]:
        parts, ranks = self.config.trainer.accumulate_grad_batches, self.trainer.world_size
        for step in itertools.count(self.trainer.global_step):
            batches = [Scored(self._training_batch(step * parts + part)) for part in range(parts)]
            scored = sum(len(batch.rows) for batch in batches)
            if ranks > 1:
                count = torch.tensor(scored, device=self.trainer.strategy.root_device)
                scored = int(self.trainer.strategy.reduce(count, reduce_op="sum"))
            for batch in batches:
                # Lightning averages over parts and ranks. Every scored step must count the same instead.
                batch.weight = parts * ranks / scored
                yield batch

    def _training_batch(self, number: int) -> Batch:
        rank, ranks, seed = self.trainer.global_rank, self.trainer.world_size, self.config.seed
        if ranks == 1 or not self.carries_state:
            return self.task.batch("train", seed, number * ranks + rank)
        # A row must stay with the process that holds its state, so the ranks share each batch's rows.
        batch = self.task.batch("train", seed, number)
        if len(batch.inputs) < ranks:
            raise LonglagError(f"task.batch_size must be at least the number of processes, {ranks}.")
        return select_rows(batch, slice(rank, None, ranks))

    @cached_property
    def carries_state(self) -> bool:
        return self.task.batch("train", self.config.seed, 1).continues

    def _merged(self, task: Task, split: Split, limit: float) -> Iterator[Scored]:
        count = task.evaluation_batches(split)
        count = min(count, limit if isinstance(limit, int) else max(1, int(count * limit)))
        if count < 1:
            raise LonglagError(f"{type(task).__name__} has no {split} batches.")
        batches = (task.batch(split, self.config.seed, step) for step in range(count))
        return (Scored(_joined(group)) for group in _groups(batches, self.width))


def _in_bursts(batches: Iterator[Scored]) -> Iterator[Scored]:
    """The same batches, made several in a row: a generator's code is twice as fast while it is in cache."""
    for first in batches:
        small = first.inputs.numel() < 2**16 and not torch.distributed.is_initialized()
        yield from [first, *itertools.islice(batches, 15 if small else 0)]


def select_rows(batch: Batch, rows: slice) -> Batch:
    return Batch(*(part[rows] if isinstance(part, Tensor) else part for part in batch))  # type: ignore[arg-type]


def _groups(batches: Iterable[Batch], width: int) -> Iterator[list[Batch]]:
    """Runs of batches of one shape. A batch that hands on or takes a state stays alone."""
    group: list[Batch] = []
    for batch, following in itertools.pairwise(itertools.chain(batches, [None])):
        assert batch is not None
        if group and (_shapes(batch) != _shapes(group[0]) or (following and following.continues)):
            yield group
            group = []
        group.append(batch)
        full = (len(group) + 1) * batch.mask.numel() * width > MERGED_ELEMENTS
        if full or following is None or batch.continues or following.continues:
            yield group
            group = []


def _shapes(batch: Batch) -> list[Any]:
    return [part.shape[1:] if isinstance(part, Tensor) else part for part in batch]


def _joined(group: list[Batch]) -> Batch:
    if len(group) == 1:
        return group[0]
    columns: Iterable[Any] = zip(*group, strict=True)
    return Batch._make(torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0] for parts in columns)
