"""Python's way to the routines that all kernels share."""

from array import array

import torch
from torch import Tensor

from longlag.engine.cpu import buffers
from longlag.engine.cpu.codegen import native
from longlag.engine.cpu.routines import GATHER_CHUNK, Gather

SHARED = "from longlag.engine.cpu.routines import ROUTINES"
# A thread is worth waking for this many multiply-adds.
_WORK_PER_THREAD = 1 << 20


def shares_for(x: Tensor, work: int) -> int:
    """Among how many threads to divide the samples of `x`, at `work` multiply-adds for each step of each."""
    batch, time, _ = x.shape
    return max(1, min(torch.get_num_threads(), batch, batch * time * work // _WORK_PER_THREAD))


def shared_routine(name: str, like: Tensor) -> int:
    return native.routine(name, SHARED, like.element_size())


def gather(sources: Tensor, index: Tensor) -> Tensor:
    """`sources.sum(0)[index]` in one pass, on all threads. torch would use one."""
    (size,) = index.shape
    out = buffers.empty(sources, size)
    places = address(out, out), address(sources, out), address(index, out)
    job = Gather(0, *places, size, len(sources), sources.shape[1])
    native.run(shared_routine("gather", sources), job, -(-size // GATHER_CHUNK))
    return out


def address(memory: Tensor | array | None, like: Tensor) -> int:
    """As a kernel for the dtype of `like` counts it."""
    if memory is None:
        return 0
    return (
        memory.buffer_info()[0] if isinstance(memory, array) else memory.data_ptr()
    ) // like.element_size()
