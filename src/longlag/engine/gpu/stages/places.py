"""Reads and adds to chosen columns of a matrix in torch. These are copies, so an infinity does not spread."""

import torch
from torch import Tensor

from longlag.engine import tables
from longlag.engine.graph import Indices


class Places:
    """The columns that a table names, in contiguous matrices of `[rows, width]`."""

    def __init__(self, table: Indices, device: torch.device) -> None:
        core = tables.without_repeats(table)
        self._shape, self._core_shape, self._first = table.shape, core.shape, int(core.flat[0])
        self._broadcast_axes = [k + 1 for k in range(table.ndim) if core.shape[k] < table.shape[k]]
        self._strides = tables.strides(core) or ()
        self._index: Tensor | None = None
        # torch has no negative strides, and cannot add in place to a view that overlaps itself.
        if not self._strides or min(self._strides) < 0 or tables.has_repeats(core):
            self._index = torch.tensor(core.copy(), dtype=torch.int64, device=device)

    def take(self, matrix: Tensor) -> Tensor:
        """`[rows, *table.shape]`, as a view if it can be."""
        taken = self._view(matrix) if self._index is None else matrix[:, self._index]
        return taken.expand(len(matrix), *self._shape)

    def add(self, matrix: Tensor, values: Tensor) -> None:
        """Add values of `[rows, *table.shape]` in place. Those that meet are added in a fixed order."""
        values = values.expand(len(matrix), *self._shape)
        if self._broadcast_axes:
            values = values.sum(self._broadcast_axes, keepdim=True)
        if self._index is None:
            self._view(matrix).add_(values)
        else:
            matrix.T.index_put_((self._index,), values.movedim(0, -1), accumulate=True)

    def _view(self, matrix: Tensor) -> Tensor:
        rows, width = matrix.shape
        first = matrix.storage_offset() + self._first
        return matrix.as_strided((rows, *self._core_shape), (width, *self._strides), first)
