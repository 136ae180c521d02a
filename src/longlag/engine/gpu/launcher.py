"""Loads generated source into Triton and launches it."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.engine.gpu import language
from longlag.engine.gpu.program import Layout, Program
from longlag.engine.gpu.tiles import Tiles
from longlag.engine.plan import Plan


class Tensors(NamedTuple):
    """A kernel's first arguments. See `writer` for their meaning."""

    source: Tensor
    result: Tensor | None
    tape: Tensor
    kept: Tensor | None
    inputs: Tensor | None
    weights: Tensor
    matrices: Tensor | None
    lengths: Tensor | None


@functools.cache
def load(source: str) -> dict[str, Any]:
    """The names that generated source defines. Triton reads a kernel's text back, through `linecache`."""
    name = f"<longlag kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "longlag_kernel"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


class Launcher:
    """A plan in one layout, on one device."""

    def __init__(self, plan: Plan, layout: Layout, device: torch.device) -> None:
        self.program = Program(plan, layout)
        self._kernels = load(self.program.source)
        self._weights = self.program.weights.order(plan, device)
        self._matrices = self.program.matrices.order(plan, device)

    def pack(self, flat: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weights in the kernels' order, and apart from them those that tensor cores read."""
        layout, matrices = self.program.layout, None
        if isinstance(layout, Tiles):
            (size,) = self._matrices.shape
            matrices, grid = flat.new_empty(size), (-(-size // 1024),)
            language.gather_rounded[grid](flat, self._matrices, matrices, size, layout.precision)
        return flat.index_select(0, self._weights), matrices

    def launch(self, tensors: Tensors, starts: Sequence[Tensor | None], ends: Sequence[Tensor]) -> None:
        """The backward kernel if there is a place for cotangents, else the forward one."""
        layout, backward = self.program.layout, tensors.kept is not None
        (batch, time, _), records = tensors.source.shape, tensors.tape.shape[0]
        programs = -(-batch // layout.samples)
        work = tensors.tape.new_empty(programs * layout.samples * 2 * self.program.work_widths[backward] + 1)
        starts = [None if start is None else start.contiguous() for start in starts]
        numbers = *tensors.source.stride()[:2], batch, time, -1 if records == time else 0
        kernel = self._kernels["backward" if backward else "forward"]
        kernel[(programs,)](*tensors, work, *starts, *ends, *numbers, num_warps=layout.warps, num_stages=1)
