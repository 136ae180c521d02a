"""Compiles a row plan in one layout, and launches it."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from longlag.engine.gpu.card import Card, load
from longlag.engine.gpu.rows import language
from longlag.engine.gpu.rows.program import Layout, Program
from longlag.engine.gpu.rows.streams import ARGUMENTS
from longlag.engine.gpu.rows.wide.tiling import Tiles
from longlag.engine.graph import Unsupported
from longlag.engine.plan.rows.plan import Plan

KINDS = ARGUMENTS | {"launch": "i32", "order": "*i32", "size": "i32"}


class Tensors(NamedTuple):
    """A kernel's first arguments. See `streams` for their meaning."""

    source: Tensor
    result: Tensor | None
    tape: Tensor | None
    kept: Tensor | None
    inputs: Tensor | None
    weights: Tensor
    lengths: Tensor | None


def check_one_element_a_thread(compiled: Any, warps: int) -> None:
    """Inline PTX needs element i of every tensor in thread i. Triton puts it there, but makes no promise."""
    code = compiled.asm["ttgir"]
    expected = (
        f"blocked<{{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [{warps}], order = [0]}}>"
    )
    layouts, sizes = re.findall(r"#ttg\.(\w+<\{.*?\}>)", code), re.findall(r"tensor<((?:\d+x)+)", code)
    if set(layouts) != {expected} or set(sizes) != {f"{32 * warps}x"}:
        raise Unsupported(f"Triton {triton.__version__} does not give each thread one element of its kernel")


class Launcher:
    """A plan in one layout, on one device."""

    def __init__(self, plan: Plan, layout: Layout, device: torch.device, card: Card) -> None:
        self.program, self._card = Program(plan, layout), card
        order = self.program.weights.order(len(plan.trainable), torch.device("cpu"))
        for span in self.program.rounded:
            order[span].bitwise_not_()
        self._order = order.to(device)
        # Each is compiled at its first launch.
        self._gather = functools.cache(lambda: card.compile(language.gather, KINDS, 4, fp_fusion=True))
        self.compiled = functools.cache(self._compile)

    def pack(self, flat: Tensor) -> Tensor:
        """The constants in the kernels' order."""
        size = self._order.shape[0]
        weights, grid = flat.new_empty(size), (-(-size // language.GATHERED.value), 1, 1)
        self._card.launch(self._gather(), grid, [flat, self._order, weights, size])
        return weights

    def launch(self, tensors: Tensors, starts: Sequence[Tensor | None], ends: Sequence[Tensor]) -> None:
        """The backward kernel if there is a place for cotangents, else the forward one."""
        layout, backward = self.program.layout, tensors.kept is not None
        (batch, time, _), name = tensors.source.shape, "backward" if backward else "forward"
        grid, work = (batch, 1, 1), None
        if isinstance(layout, Tiles):
            groups = -(-batch // layout.samples)
            grid = layout.programs, groups, 1
            work = tensors.weights.new_empty(groups * self.program.work_floats[backward])
        starts = [None if start is None else start.contiguous() for start in starts]
        arguments = [*tensors, work, *tensors.source.stride()[:2], batch, time, *starts, *ends]
        self._card.launch(self.compiled(name), grid, arguments, 1 + time * self.program.launches[backward])

    def _compile(self, name: str) -> Any:
        # The compiler may round `a * b + c` once, as the plan puts the values that it compares on the tape.
        warps = self.program.layout.warps
        compiled = self._card.compile(load(self.program.source)[name], KINDS, warps, fp_fusion=True)
        check_one_element_a_thread(compiled, warps)
        return compiled
