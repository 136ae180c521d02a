"""Finds or makes the trace of a cell as it is now and runs its kernel, or says why there is none."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.engine import function, kernels
from longlag.engine.context import refuse_context
from longlag.engine.cpu.cost import Cost
from longlag.engine.gpu import faults
from longlag.engine.graph import Unsupported
from longlag.engine.segments import in_segments
from longlag.engine.tap import Tapped
from longlag.engine.trace.constants import Constants
from longlag.engine.trace.noise import Draw, with_noise
from longlag.engine.trace.reads import Reads
from longlag.engine.trace.snapshot import Snapshot
from longlag.engine.trace.tracer import trace
from longlag.engine.verify import verify

# A cell goes back and forth between a few settings, such as training and evaluation.
_MOST_VERSIONS = 16


@dataclass
class Fused:
    """A kernel, with the way from one cell's tensors to its arguments."""

    kernel: function.Kernel
    constants: Constants
    draws: list[Draw]
    cost: Cost
    by_batch: dict[int, str | None] = field(default_factory=dict)
    """The batch sizes at which the kernel was compared with the eager loop, with any refusal."""

    def run(
        self, sources: Sequence[Tensor], x: Tensor, state: State, lengths: Tensor | None, outputs: bool = True
    ) -> Any:
        x = with_noise(x, lengths, self.draws) if self.draws else x
        return function.run(in_segments(self.kernel, x, outputs), sources, x, state, lengths)


@dataclass
class _Record:
    """What is known of one cell object."""

    reads: Reads = field(default_factory=Reads)
    versions: list[tuple[list[Any], Fused | str]] = field(default_factory=list)
    """The facts that each trace holds for, with its kernel or its refusal. The last used comes first."""


_records: dict[int, _Record] = {}
_lock = threading.RLock()


@torch.compiler.disable
def run(
    cell: Cell, x: Tensor, state: State, lengths: Tensor | None, always: bool, outputs: bool
) -> tuple[Tensor, State] | None:
    """The fused layer's output and last state. Under autocast it computes in float32.

    Without `always`, the result is None where the eager loop would be faster. Without `outputs`, the
    output may be empty.
    """
    autocast = torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if autocast else contextlib.nullcontext():
        if autocast:
            x, *parts = (t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for t in (x, *state))
            state = tuple(parts)
        fused, sources = fused_for(cell, x, state)
        # A trace is made outside these modes, so a step that asks about them would get the wrong answer.
        if autocast and "is_autocast_enabled" in _record_of(cell).reads.calls:
            raise Unsupported("its step calls torch.is_autocast_enabled")
        if torch.is_inference_mode_enabled() and "is_inference_mode_enabled" in _record_of(cell).reads.calls:
            raise Unsupported("its step calls torch.is_inference_mode_enabled")
        if always or x.is_cuda or fused.cost.repays(len(x), x.shape[1], torch.is_grad_enabled()):
            return fused.run(sources, x, state, lengths, outputs)
        return None


def fused_for(cell: Cell, x: Tensor, state: State) -> tuple[Fused, list[Tensor]]:
    """The verified kernel for the cell as it is now, and the tensors that make up its constants."""
    refuse_context(x, state)
    setting: list[Any] = [
        x.device,
        x.is_cuda and kernels.gpu_precision(),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
    ]
    setting += [x.dtype, *(part.shape[1:] for part in state)]
    with _lock:
        record = _record_of(cell)
        if (found := _find(cell, record, setting)) is None:
            version = _build(cell, record.reads, x, state)
            record.versions[_MOST_VERSIONS - 1 :] = []
            record.versions.insert(0, (Snapshot(cell, record.reads).facts + setting, version))
            found = _find(cell, record, setting)
        if found is None:
            raise Unsupported("one of its attributes looks different each time that it is read")
        fused, tensors, sources = found
        if len(x) not in fused.by_batch:
            with faults.watching(x.device, type(cell).__name__):
                fused.by_batch[len(x)] = _first_use(fused, cell, tensors, state)
    if refusal := fused.by_batch[len(x)]:
        raise Unsupported(refusal)
    return fused, sources


def _record_of(cell: Cell) -> _Record:
    # The probe makes a new copy of a cell each time, and tracing it would take longer than probing.
    owner = type(cell.cell) if isinstance(cell, Tapped) else cell
    if id(owner) not in _records:
        _records[id(owner)] = _Record()
        weakref.finalize(owner, _records.pop, id(owner), None)
    return _records[id(owner)]


def _find(cell: Cell, record: _Record, setting: list[Any]) -> tuple[Fused, list[Tensor], list[Tensor]] | None:
    snapshot = Snapshot(cell, record.reads)
    facts = snapshot.facts + setting
    for index, (known, version) in enumerate(record.versions):
        if known != facts:
            continue
        if isinstance(version, str):
            raise Unsupported(version)
        if (sources := version.constants.sources(snapshot.tensors)) is not None:
            record.versions.insert(0, record.versions.pop(index))
            return version, snapshot.tensors, sources
    return None


def _build(cell: Cell, reads: Reads, x: Tensor, state: State) -> Fused | str:
    try:
        with _plain_autograd():
            traced = trace(cell, [part.shape[1:] for part in state], x.device, reads, x.dtype)
            kernel = kernels.kernel_of(traced.step, x.device)
            return Fused(kernel, traced.constants, traced.draws, Cost.of(traced.step))
    except Unsupported as error:
        return str(error)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"the compiler failed on it: {type(error).__name__}: {error}"


def _first_use(fused: Fused, cell: Cell, tensors: list[Tensor], state: State) -> str | None:
    """Check the kernel at a batch size, and give any refusal. A back end may have others to try."""

    def loop(stand_ins: Sequence[Tensor], *arguments: Any) -> Any:
        return fused.run(fused.constants.sources(stand_ins) or [], *arguments)

    while True:
        try:
            with _plain_autograd():
                verify(loop, fused.kernel.tolerance, cell, tensors, state)
            return None
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Unsupported as error:
            refusal = str(error)
        except Exception as error:
            refusal = f"its kernel failed on first use: {type(error).__name__}: {error}"
        if not fused.kernel.fall_back(len(state[0])):
            return refusal


@contextlib.contextmanager
def _plain_autograd() -> Iterator[None]:
    """The caller's gradient mode, without inference mode and without hooks such as those of checkpointing."""
    enabled = torch.is_grad_enabled()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.data, lambda tensor: tensor)
    with torch.inference_mode(False), torch.set_grad_enabled(enabled), hooks:
        yield
