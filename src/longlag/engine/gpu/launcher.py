"""Compiles generated source with Triton and launches it."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from longlag.engine.gpu import language
from longlag.engine.gpu.program import Layout, Program
from longlag.engine.gpu.streams import ARGUMENTS
from longlag.engine.gpu.tiling import Tiles
from longlag.engine.plan.rows.plan import Plan

KINDS = ARGUMENTS | {"order": "*i32", "size": "i32"}


class Tensors(NamedTuple):
    """A kernel's first arguments. See `streams` for their meaning."""

    source: Tensor
    result: Tensor | None
    tape: Tensor | None
    kept: Tensor | None
    inputs: Tensor | None
    weights: Tensor
    lengths: Tensor | None


@functools.cache
def load(source: str) -> dict[str, Any]:
    """The names that generated source defines. Triton reads a kernel's text back, through `linecache`."""
    name = f"<longlag kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "longlag_kernel"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


def compiled(kernel: Any, warps: int, target: Any = None) -> Any:
    """For the current device, unless a target is given. Unlike Triton's own call, it never specialises."""
    signature = {name: KINDS.get(name, "*fp32") for name in kernel.arg_names}
    options = {"num_warps": warps, "num_stages": 1}
    return triton.compile(triton.compiler.ASTSource(kernel, signature), target, options)


class Launcher:
    """A plan in one layout, on one device."""

    def __init__(self, plan: Plan, layout: Layout, device: torch.device) -> None:
        self.program = Program(plan, layout)
        order = self.program.weights.order(len(plan.trainable), torch.device("cpu"))
        for span in self.program.rounded:
            order[span].bitwise_not_()
        self._order = order.to(device)
        kernels = load(self.program.source)
        # Each is compiled at its first launch.
        self._gather = functools.cache(lambda: compiled(language.gather, 4))
        self._kernel = functools.cache(lambda name: compiled(kernels[name], layout.warps))

    def pack(self, flat: Tensor) -> Tensor:
        """The constants in the kernels' order."""
        size = self._order.shape[0]
        weights, grid = flat.new_empty(size), (-(-size // language.GATHERED.value), 1, 1)
        with torch.cuda.device_of(flat):
            self._gather()[grid](flat.data_ptr(), self._order.data_ptr(), weights.data_ptr(), size)
        return weights

    def launch(self, tensors: Tensors, starts: Sequence[Tensor | None], ends: Sequence[Tensor]) -> None:
        """The backward kernel if there is a place for cotangents, else the forward one."""
        layout, backward = self.program.layout, tensors.kept is not None
        (batch, time, _), name = tensors.source.shape, "backward" if backward else "forward"
        grid, work = (batch, 1, 1), None
        if isinstance(layout, Tiles):
            groups = -(-batch // layout.samples)
            grid = layout.programs, groups, 1
            work = tensors.weights.new_empty(groups * self.program.work_words[backward])
        starts = [None if start is None else start.contiguous() for start in starts]
        # Triton would ask the driver about each tensor, but takes an address as it is.
        arrays = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, work)]
        parts = [0 if tensor is None else tensor.data_ptr() for tensor in (*starts, *ends)]
        with torch.cuda.device_of(tensors.source):
            run, numbers = self._kernel(name)[grid], (*tensors.source.stride()[:2], batch, time)
            for launch in range(1 + time * self.program.launches[backward]):
                run(*arrays, *numbers, launch, *parts)
