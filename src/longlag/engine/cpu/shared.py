"""Python's way to the routines that all kernels share."""

import torch
from torch import Tensor

from longlag.engine.cpu import buffers
from longlag.engine.cpu.codegen import native
from longlag.engine.cpu.routines import GATHER_CHUNK, Gather

# A thread is worth waking for this many multiply-adds.
_WORK_PER_THREAD = 1 << 20


def shares_for(x: Tensor, work: int) -> int:
    """Among how many threads to divide the samples of `x`, at `work` multiply-adds for each step of each."""
    batch, time, _ = x.shape
    return max(1, min(torch.get_num_threads(), batch, batch * time * work // _WORK_PER_THREAD))


def shared_routine(name: str) -> int:
    return native.routine(name, "from longlag.engine.cpu.routines import ROUTINES")


def gather(sources: Tensor, index: Tensor) -> Tensor:
    """`sources.sum(0)[index]` in one pass, on all threads. torch would use one."""
    (size,) = index.shape
    out = buffers.empty(size)
    job = Gather(0, address(out), address(sources), address(index), size, *sources.shape)
    native.run(shared_routine("gather"), job, -(-size // GATHER_CHUNK))
    return out


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr() // 4
