"""The LightningDataModule. Its batches depend on seed and step alone, so a run can resume anywhere."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import pytorch_lightning as pl
import torch

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.task import Batch, Split, Task
from longlag.training.batches import ScoredBatch, merged, select_rows
from longlag.training.evaluate import evaluation_batches
from longlag.training.setup import Setup


@dataclass
class Stream:
    """An iterable that starts its generator anew each time. Unlike a DataLoader it draws no random seed."""

    generate: Callable[[], Iterator[ScoredBatch]]

    def __iter__(self) -> Iterator[ScoredBatch]:
        return self.generate()


class TaskData(pl.LightningDataModule):
    """Each process trains on batches of its own and evaluates on all, so all reach the same decisions."""

    trainer: pl.Trainer

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.task = setup.task
        self.tests = setup.tests
        self.curriculum = setup.curriculum
        self.sizes = setup.model.sizes

    def train_dataloader(self) -> Stream:
        return Stream(lambda: _in_bursts(self._training()))

    def val_dataloader(self) -> Stream:
        return Stream(lambda: iter(self._validation))

    def test_dataloader(self) -> list[Stream]:
        limit = self.config.trainer.limit_test_batches
        return [Stream(partial(self._merged, task, "test", limit)) for task in self.tests.values()]

    def transfer_batch_to_device(
        self, batch: ScoredBatch, device: torch.device, dataloader_idx: int
    ) -> ScoredBatch:
        return batch.to(device, self.trainer.lightning_module.dtype)  # type: ignore[arg-type]

    @cached_property
    def _validation(self) -> list[ScoredBatch]:
        return list(self._merged(self.task, "val", self.config.trainer.limit_val_batches))

    def _training(self) -> Iterator[ScoredBatch]:
        parts, ranks = self.config.trainer.accumulate_grad_batches, self.trainer.world_size
        for step in itertools.count(self.trainer.global_step):
            stage = step // self.config.training.curriculum_steps
            task = self.curriculum[stage] if stage < len(self.curriculum) else self.task
            batches = [ScoredBatch(self._training_batch(task, step * parts + part)) for part in range(parts)]
            scored = sum(len(batch.rows) for batch in batches)
            if ranks > 1:
                count = torch.tensor(scored, device=self.trainer.strategy.root_device)
                scored = int(self.trainer.strategy.reduce(count, reduce_op="sum"))
            for batch in batches:
                # Lightning averages over parts and ranks. Every scored step must count the same instead.
                batch.weight = parts * ranks / scored
                yield batch

    def _training_batch(self, task: Task, number: int) -> Batch:
        rank, ranks, seed = self.trainer.global_rank, self.trainer.world_size, self.config.seed
        if ranks == 1 or not self.carries_state:
            return task.batch("train", seed, number * ranks + rank)
        # A row must stay with the process that holds its state, so the ranks share each batch's rows.
        batch = task.batch("train", seed, number)
        if len(batch.inputs) < ranks:
            raise LonglagError(f"task.batch_size must be at least the number of processes, {ranks}.")
        return select_rows(batch, slice(rank, None, ranks))

    @cached_property
    def carries_state(self) -> bool:
        return self.task.batch("train", self.config.seed, 1).continues

    def _merged(self, task: Task, split: Split, limit: float) -> Iterator[ScoredBatch]:
        return merged(evaluation_batches(task, split, self.config.seed, limit), self.sizes)


def _in_bursts(batches: Iterator[ScoredBatch]) -> Iterator[ScoredBatch]:
    """The same batches, made several in a row: a generator's code is twice as fast while it is in cache."""
    for first in batches:
        small = first.inputs.numel() < 2**16 and not torch.distributed.is_initialized()
        yield from [first, *itertools.islice(batches, 15 if small else 0)]
