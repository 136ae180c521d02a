"""Large tensors whose memory is used again: fresh pages would cost as much as a narrow cell's arithmetic."""

import math
import threading
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SMALLEST = 1 << 14  # floats; the system's allocator reuses less than this by itself
_MOST_BYTES, _MOST_BUFFERS = 1 << 30, 16
_free: deque[NDArray[np.float32]] = deque(maxlen=_MOST_BUFFERS)
_lock = threading.RLock()  # a buffer can be released by the collector while another is taken


def empty(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised tensor of the dtype of `like`. Its memory comes back when nothing refers to it."""
    size = math.prod(shape) * like.element_size() // 4
    if size < _SMALLEST:
        return like.new_empty(shape)
    buffer = _take(size + 16)
    start = -buffer.ctypes.data // 4 % 16
    view = buffer[start : start + size].view(f"f{like.element_size()}").reshape(shape)
    weakref.finalize(view, _release, buffer).atexit = False
    return torch.from_numpy(view)


def _take(size: int) -> NDArray[np.float32]:
    with _lock:
        idle = [_free.popleft() for _ in range(len(_free))]
        best = min((b for b in idle if size <= b.size <= 2 * size), key=len, default=None)
        _free.extend(buffer for buffer in idle if buffer is not best)
    # The margin lets batches of slightly different lengths share a buffer. Untouched pages cost nothing.
    return np.empty(size + size // 8, np.float32) if best is None else best


def _release(buffer: NDArray[np.float32]) -> None:
    with _lock:
        if buffer.nbytes <= _MOST_BYTES:
            _free.append(buffer)
        while sum(idle.nbytes for idle in list(_free)) > _MOST_BYTES:
            _free.popleft()
