"""A task's batches, made ready for the model."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from longlag.models.model import Sizes
from longlag.task import Batch

MERGED_ELEMENTS = 2**22
"""Evaluation batches are merged into one call while its widest tensor stays below this size."""


class ScoredBatch:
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

    def to(self, device: torch.device, dtype: torch.dtype) -> "ScoredBatch":
        """Move in place. `batch` stays on the host, where its lengths can be read without waiting."""
        for name in ("inputs", "rows", "steps", "targets"):
            tensor = getattr(self, name)
            kind = dtype if tensor.is_floating_point() else tensor.dtype
            if tensor.device != device or tensor.dtype != kind:
                setattr(self, name, tensor.to(device, kind, non_blocking=True))
        return self


def on_device(batch: Batch, device: torch.device) -> Batch:
    return Batch._make(part.to(device) if isinstance(part, Tensor) else part for part in batch)


def select_rows(batch: Batch, rows: slice) -> Batch:
    return Batch._make(part[rows] if isinstance(part, Tensor) else part for part in batch)


def merged(batches: Iterable[Batch], sizes: Sizes) -> Iterator[ScoredBatch]:
    """The same rows in fewer and larger batches, which are quicker to evaluate."""
    return (
        ScoredBatch(_joined(group)) for group in _groups(batches, max(sizes.hidden_size, sizes.output_size))
    )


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
