"""Runs a plan's Triton kernels on CUDA tensors, with the products over all steps at once left to cuBLAS."""

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from longlag.engine.eager import live_steps
from longlag.engine.gpu import language
from longlag.engine.gpu.program import Card, Layout, Program, layouts
from longlag.engine.gpu.tiles import COUNTERS, Tiles
from longlag.engine.graph import ancestors
from longlag.engine.plan import Plan, aligned, make_plan
from longlag.engine.trace import Trace
from longlag.engine.weights import Packer, Unpacker

# A narrower input is multiplied inside the loop, which spares memory and two launches.
_PROJECTED_FROM = 17
_RING = 2


@functools.cache
def load(source: str) -> dict[str, Any]:
    """The names that generated source defines. Triton reads a kernel's text back, through `linecache`."""
    name = f"<longlag kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "longlag_kernel"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


class _Loaded:
    """A program on a device."""

    def __init__(self, plan: Plan, layout: Layout, card: Card, device: torch.device) -> None:
        self.program = program = Program(plan, layout)
        self._card, self._kernels = card, load(program.source)
        self._weights, self._matrices = (
            program.weights.order(plan, device),
            program.matrices.order(plan, device),
        )

    def pack(self, flat: Tensor) -> tuple[Tensor, Tensor | None]:
        layout, matrices = self.program.layout, None
        if isinstance(layout, Tiles):
            size = self._matrices.shape[0]
            matrices = flat.new_empty(size)
            language.gather_rounded[(-(-size // 1024),)](
                flat, self._matrices, matrices, size, layout.precision
            )
        return flat.index_select(0, self._weights), matrices

    def launch(
        self, backward: bool, tensors: Sequence[Any], lengths: Tensor | None, rest: Sequence[Any], batch: int
    ) -> None:
        layout, work = self.program.layout, None
        grid, options = (batch, 1), {"num_warps": layout.warps, "num_stages": 1}
        if isinstance(layout, Tiles):
            groups = min(-(-batch // layout.samples), max(1, self._card.multiprocessors // layout.programs))
            work = tensors[0].new_zeros(
                groups, COUNTERS + 2 * layout.samples * self.program.work_widths[backward]
            )
            grid = (layout.programs, groups)
            options["launch_cooperative_grid"] = layout.programs > 1
        else:
            work = tensors[0].new_empty(batch, 2 * self.program.work_widths[backward])
        self._kernels["backward" if backward else "forward"][grid](*tensors, work, lengths, *rest, **options)


class GpuKernel:
    def __init__(self, trace: Trace, device: torch.device, precision: str, card: Card | None = None) -> None:
        self.plan = plan = make_plan(trace, project=trace.input.width >= _PROJECTED_FROM, read_next=False)
        self.tolerance = 2e-2 if precision == "tf32" else 1e-3
        self._device, self._precision, self._card = device, precision, card or _card(device)
        self._programs: dict[Layout, _Loaded] = {}
        self._by_batch: dict[int, list[Layout]] = {}
        self._reads_input = any(node.op == "input" for node in ancestors(plan.backward.roots()))
        self._input_gaps = sum(node.width for _, node in plan.backward.emitted) < plan.input_width
        # One product of the tape and the cotangents holds every block of the weights' gradient.
        low = min((row for row, _, _ in plan.outers), default=0) // 4 * 4
        high = aligned(max((row + len(indices) for row, _, indices in plan.outers), default=low), 4)
        self._operands = slice(low, high)
        self._sums = (high - low) * plan.kept_width
        places = np.arange(self._sums).reshape(high - low, plan.kept_width)
        blocks = [(i, places[r - low : r - low + i.shape[0], c : c + i.shape[1]]) for r, c, i in plan.outers]
        self._projection = None
        if plan.projection is not None:
            packer = Packer()
            start = packer.add(plan.projection)
            self._projection = packer.order(plan, device)[start : start + plan.projection.size]
            blocks.append((plan.projection, self._sums + np.arange(plan.projection.size)))
        self._unpack = Unpacker(plan, blocks, device)

    def source(self, batch: int) -> str:
        return self._loaded(batch).program.source

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Any]]:
        plan, (batch, time, _) = self.plan, x.shape
        loaded = self._loaded(batch)
        # Kernels leave padding alone, and the products over all steps must find zeros there.
        new = x.new_empty if lengths is None else x.new_zeros
        with torch.cuda.device_of(x):
            raw, projection = None, None
            if self._projection is not None:
                live = live_steps(lengths, time)
                raw = x if live is None else x.where(live[..., None], 0)
                projection = flat.index_select(0, self._projection).view(x.shape[2], -1)
                with self._matmul_precision():
                    x = torch.cat([raw @ projection, raw], 2) if plan.keeps_input else raw @ projection
            y, last = new(batch, time, plan.output_width), [x.new_empty(part.shape) for part in state]
            tape = new(time if keep else _RING, batch, plan.tape_width)
            weights, matrices = loaded.pack(flat)
            parts = [
                part for pair in zip(state, last, strict=True) for part in (pair[0].contiguous(), pair[1])
            ]
            numbers = *x.stride()[:2], batch, time, -1 if keep else _RING - 1
            loaded.launch(
                False, (x, y, tape, None, None, weights, matrices), lengths, (*parts, *numbers), batch
            )
        inputs = x if raw is not None and self._reads_input else None
        return y, last, [tape, weights, matrices, lengths, inputs, raw, projection]

    def backward(
        self, saved: Sequence[Any], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        plan, (batch, time, _) = self.plan, d_y.shape
        tape, weights, matrices, lengths, inputs, raw, projection = saved
        new = tape.new_empty if lengths is None else tape.new_zeros
        kept, d_x = new(time, batch, max(1, plan.kept_width)), None
        if with_input or raw is not None:
            d_x = (tape.new_zeros if self._input_gaps else new)(batch, time, plan.input_width)
        d_first = [tape.new_empty(batch, width) for width in plan.state_widths]
        parts = [
            p
            for d, out in zip(d_last, d_first, strict=True)
            for p in (d if d is None else d.contiguous(), out)
        ]
        tensors = d_y, d_x, tape, kept, inputs, weights, matrices
        self._loaded(batch).launch(
            True, tensors, lengths, (*parts, *d_y.stride()[:2], batch, time, -1), batch
        )
        with self._matmul_precision():
            sums = tape.view(time * batch, -1)[:, self._operands].T @ kept.view(time * batch, -1)
            if d_x is not None and raw is not None:
                d_projected, d_raw = d_x.split(
                    [projection.shape[1], plan.input_width - projection.shape[1]], 2
                )
                d_projection = raw.flatten(0, 1).T @ d_projected.flatten(0, 1)
                sums = torch.cat([sums.view(-1), d_projection.view(-1)])
                d_x = d_projected @ projection.T if with_input else None
                if d_x is not None and plan.keeps_input:
                    d_x += d_raw
        return (
            d_x,
            d_first,
            self._unpack(sums.view(-1).index_select(0, self._unpack.source))
            if sums.numel()
            else tape.new_zeros(len(plan.constants.trainable)),
        )

    def fall_back(self, batch: int) -> bool:
        del self._by_batch.setdefault(batch, [])[:1]
        return bool(self._by_batch[batch])

    def _loaded(self, batch: int) -> _Loaded:
        if batch not in self._by_batch:
            self._by_batch[batch] = layouts(self.plan, batch, self._card, self._precision)
        layout = self._by_batch[batch][0]
        if layout not in self._programs:
            self._programs[layout] = _Loaded(self.plan, layout, self._card, self._device)
        return self._programs[layout]

    @contextlib.contextmanager
    def _matmul_precision(self) -> Iterator[None]:
        """cuDNN's precision for cuBLAS too, as inside torch's own recurrent layers."""
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, self._precision
        try:
            yield
        finally:
            matmul.fp32_precision = before


def _card(device: torch.device) -> Card:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Card(properties["multiprocessor_count"], properties["max_shared_mem"])
