"""Finds or builds the kernel for a call, or says why there is none."""

import contextlib
import importlib.util
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.engine import function
from longlag.engine.graph import Unsupported
from longlag.engine.plan import make_plan
from longlag.engine.snapshot import Snapshot
from longlag.engine.trace import Trace, trace
from longlag.engine.verify import verify

_MOST_ENTRIES = 64


@dataclass
class _Entry:
    kernel: function.Kernel | None = None
    refusal: str | None = None
    by_batch: dict[int, str | None] = field(default_factory=dict)
    """The batch sizes at which the kernel was compared with the eager loop, with any refusal."""


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
_lock = threading.RLock()


def run(cell: Cell, x: Tensor, state: State, lengths: Tensor | None) -> tuple[Tensor, State]:
    """The fused layer's output and last state. Under autocast it computes in float32."""
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            x, *parts = (t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for t in (x, *state))
            return run(cell, x, tuple(parts), lengths)
    kernel, tensors = kernel_for(cell, x, state)
    return function.run(kernel, tensors, x, state, lengths)


def kernel_for(cell: Cell, x: Tensor, state: State) -> tuple[function.Kernel, list[Tensor]]:
    """The verified kernel for the cell as it is now, and the tensors that it reads."""
    _refuse_context(x, state)
    snapshot = Snapshot(cell)
    key = (snapshot.key, x.device, tuple(part.shape[1:] for part in state), x.is_cuda and _gpu_precision())
    with _lock:
        entry = _entries.get(key)
        if entry is None:
            entry = _entries[key] = _build(cell, x, state)
            if len(_entries) > _MOST_ENTRIES:
                _entries.popitem(last=False)
        _entries.move_to_end(key)
        if entry.kernel is None:
            raise Unsupported(entry.refusal)
        batch = x.shape[0]
        if batch not in entry.by_batch:
            entry.by_batch[batch] = _refusal_at(batch, entry.kernel, cell, snapshot.tensors, state)
    if refusal := entry.by_batch[batch]:
        raise Unsupported(refusal)
    return entry.kernel, snapshot.tensors


def _build(cell: Cell, x: Tensor, state: State) -> _Entry:
    try:
        with _recording():
            return _Entry(_back_end(trace(cell, [part.shape[1:] for part in state], x.device), x.device))
    except Unsupported as error:
        return _Entry(refusal=str(error))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return _Entry(refusal=f"the compiler failed on it: {type(error).__name__}: {error}")


def _back_end(traced: Trace, device: torch.device) -> function.Kernel:
    if device.type == "cpu":
        from longlag.engine.cpu.rows.kernel import CpuKernel

        return CpuKernel(make_plan(traced))
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("GPU kernels need Triton, which is not installed")
    from longlag.engine.gpu.kernel import GpuKernel

    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return GpuKernel(traced, device, _gpu_precision(), multiprocessors)


def _refusal_at(
    batch: int, kernel: function.Kernel, cell: Cell, tensors: list[Tensor], state: State
) -> str | None:
    """Compile and run the kernel for the first time at a batch size. A back end may have others to try."""
    while True:
        try:
            with _recording():
                verify(kernel, cell, tensors, batch, state)
            return None
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Unsupported as error:
            refusal = str(error)
        except Exception as error:
            refusal = f"its kernel failed on first use: {type(error).__name__}: {error}"
        if not kernel.fall_back(batch):
            return refusal


def _gpu_precision() -> str:
    """What torch's settings give cuDNN's recurrent layers."""
    return "tf32" if torch.backends.cudnn.rnn.fp32_precision == "tf32" else "ieee"  # type: ignore[attr-defined]


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Autograd on, and kept from the caller's hooks, such as those of activation checkpointing."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.data, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def _refuse_context(x: Tensor, state: State) -> None:
    if x.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"kernels run on the CPU and on CUDA, not on {x.device.type}")
    for tensor in (x, *state):
        if tensor.dtype != torch.float32:
            what = "the input" if tensor is x else "a part of the state"
            raise Unsupported(f"kernels compute in float32, and {what} is {tensor.dtype}")
        if tensor.device != x.device:
            raise Unsupported(f"the input is on {x.device} and the state on {tensor.device}")
    if (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch.jit.is_tracing()
    ):
        raise Unsupported("a kernel cannot run under torch.func, forward-mode gradients or a tracer")
