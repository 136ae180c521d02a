"""Large tensors whose memory is used again: fresh pages would cost as much as a narrow cell's arithmetic."""

import math
import threading
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SMALLEST = 1 << 16  # bytes; the system's allocator reuses less than this by itself
_MOST_BYTES, _MOST_BUFFERS = 1 << 30, 16
_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_free: list[NDArray[np.uint8]] = []
_lent: dict[int, tuple[Any, NDArray[np.uint8]]] = {}
"""The buffers in use, each with the weak reference that will return it, by that reference's id."""
_lock = threading.RLock()  # a buffer can be released by the collector while another is taken


def empty(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised tensor of the dtype of `like`. Its memory comes back when nothing refers to it."""
    dtype = _DTYPES[like.dtype]
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return like.new_empty(shape)
    buffer = _take(size)
    view: NDArray[Any] = np.ndarray(shape, dtype, buffer)
    reference = weakref.ref(view, _release)
    _lent[id(reference)] = reference, buffer
    return torch.from_numpy(view)


def _take(size: int) -> NDArray[np.uint8]:
    with _lock:
        idle, _free[:] = _free[:], []
        best = None
        for buffer in idle:
            if size <= len(buffer) <= (2 * size if best is None else len(best)):
                best = buffer
        _free[:0] = [buffer for buffer in idle if buffer is not best]
    if best is not None:
        return best
    # The margin lets batches of slightly different lengths share a buffer. Untouched pages cost nothing.
    fresh = np.empty(size + size // 8 + 64, np.uint8)
    return fresh[-fresh.ctypes.data % 64 :]


def _release(reference: Any) -> None:
    _, buffer = _lent.pop(id(reference))
    with _lock:
        if len(buffer) <= _MOST_BYTES:
            _free.append(buffer)
        while len(_free) > _MOST_BUFFERS or sum(map(len, _free)) > _MOST_BYTES:
            del _free[0]
