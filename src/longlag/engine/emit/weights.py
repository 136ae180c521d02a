"""Moves weights into the order in which a kernel reads them, and their gradients back."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longlag.engine.graph import ZERO, Indices, aligned


class Packer:
    """Collects blocks of constants while a kernel is written. Each starts on a cache line."""

    def __init__(self) -> None:
        self._blocks: list[Indices] = [np.full(16, ZERO, np.int32)]
        self._size = 16

    def add(self, indices: Indices) -> int:
        """Append a block and return its offset."""
        start = self._size
        self._size += aligned(indices.size)
        self._blocks += [indices.ravel(), np.full(self._size - start - indices.size, ZERO, np.int32)]
        return start

    def order(self, constants: int, device: torch.device) -> Tensor:
        """The indices that `index_select` takes from a flat vector of that many constants."""
        indices = np.concatenate(self._blocks, dtype=np.int32)
        indices[indices < 0] += constants
        return torch.from_numpy(indices).to(device)


class Unpacker:
    """Gives the flat vector's gradient from a kernel's sums, by blocks of indices and their places there."""

    def __init__(
        self, trainable: NDArray[np.bool_], blocks: list[tuple[Indices, Indices]], device: torch.device
    ) -> None:
        self._size = len(trainable)
        target = np.concatenate([np.zeros(0, np.int32), *(indices.ravel() for indices, _ in blocks)])
        source = np.concatenate([np.zeros(0, np.int32), *(places.ravel() for _, places in blocks)])
        wanted = trainable[target]
        target, source = target[wanted], source[wanted]
        self._target: Tensor | None = None
        if (np.bincount(target, minlength=self._size) == trainable).all():
            # Each weight has just one sum, as is usual: a gather is enough.
            inverse = np.zeros(self._size, np.int32)
            inverse[target] = source
            source = inverse
        else:
            self._target = torch.from_numpy(target).to(device)
        self.source = torch.from_numpy(source.astype(np.int32)).to(device)

    def __call__(self, taken: Tensor) -> Tensor:
        """The gradient, from the sums at `source`."""
        if self._target is None:
            return taken
        flat = taken.new_zeros(self._size)
        # Each of these adds in a fixed order on its device; the other does not.
        if flat.is_cpu:
            return flat.index_add_(0, self._target, taken)
        return flat.index_put_((self._target,), taken, accumulate=True)
