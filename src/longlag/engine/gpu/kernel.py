"""Runs a plan on CUDA tensors: the time loop in Triton, and the products over all steps at once in cuBLAS."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from longlag.engine.eager import live_steps
from longlag.engine.gpu.launcher import Launcher, Tensors
from longlag.engine.gpu.program import Layout, layouts
from longlag.engine.graph import ancestors
from longlag.engine.plan import aligned, make_plan
from longlag.engine.trace import Trace
from longlag.engine.weights import Packer, Unpacker

# A narrower input is multiplied inside the loop, which spares memory and two launches.
_PROJECTED_FROM = 17


class GpuKernel:
    def __init__(self, trace: Trace, device: torch.device, precision: str) -> None:
        self.plan = plan = make_plan(trace, project=trace.input.width >= _PROJECTED_FROM, read_next=False)
        self.tolerance = 2e-2 if precision == "tf32" else 1e-3
        self._device, self._precision = device, precision
        self._layouts = layouts(plan, shared_bytes(device), precision)
        self._launchers: dict[Layout, Launcher] = {}
        self._failures: dict[int, int] = {}
        self._reads_input = any(node.op == "input" for node in ancestors(plan.backward.roots()))
        self._input_gaps = sum(node.width for _, node in plan.backward.emitted) < plan.input_width
        # One product of the tape and the cotangents holds every block of the weights' gradient.
        low = min((row for row, _, _ in plan.outers), default=0) // 4 * 4
        high = aligned(max((row + len(indices) for row, _, indices in plan.outers), default=4), 4)
        self._operands, self._kept_width = slice(low, high), max(1, plan.kept_width)
        places = np.arange((high - low) * self._kept_width).reshape(high - low, -1)
        blocks = [(i, places[r - low : r - low + i.shape[0], c : c + i.shape[1]]) for r, c, i in plan.outers]
        self._projection = None
        if plan.projection is not None:
            packer = Packer()
            start = packer.add(plan.projection)
            self._projection = packer.order(plan, device)[start : start + plan.projection.size]
            blocks.append((plan.projection, places.size + np.arange(plan.projection.size)))
        self._unpack = Unpacker(plan, blocks, device)

    def source(self, batch: int) -> str:
        return self._launcher(batch).program.source

    def fall_back(self, batch: int) -> bool:
        self._failures[batch] = self._failures.get(batch, 0) + 1
        return self._failures[batch] < len(self._layouts)

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Any]]:
        plan, (batch, time, _) = self.plan, x.shape
        raw, projection, launcher = None, None, self._launcher(batch)
        if self._projection is not None:
            live = live_steps(lengths, time)
            raw = x if live is None else x.where(live[..., None], 0)
            projection = flat.index_select(0, self._projection).view(x.shape[2], -1)
            with self._matmul_precision():
                x = torch.cat([raw @ projection, raw], 2) if plan.keeps_input else raw @ projection
        # Kernels leave padding alone, and the products over all steps must find zeros there.
        new = x.new_empty if lengths is None else x.new_zeros
        y, last = new(batch, time, plan.output_width), [x.new_empty(part.shape) for part in state]
        tape = new(time if keep else 1, batch, plan.tape_width)
        with torch.cuda.device_of(x):
            weights, matrices = launcher.pack(flat)
            launcher.launch(Tensors(x, y, tape, None, None, weights, matrices, lengths), state, last)
        inputs = x if raw is not None and self._reads_input else None
        return y, last, [tape, inputs, weights, matrices, lengths, raw, projection]

    def backward(
        self, saved: Sequence[Any], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        plan, (batch, time, _) = self.plan, d_y.shape
        tape, inputs, weights, matrices, lengths, raw, projection = saved
        new = tape.new_empty if lengths is None else tape.new_zeros
        kept, d_x = new(time * batch, self._kept_width), None
        if with_input or raw is not None:
            d_x = (tape.new_zeros if self._input_gaps else new)(batch, time, plan.input_width)
        d_first = [tape.new_empty(batch, width) for width in plan.state_widths]
        tensors = Tensors(d_y, d_x, tape, kept, inputs, weights, matrices, lengths)
        self._launcher(batch).launch(tensors, d_last, d_first)
        with self._matmul_precision():
            sums = (tape.view(time * batch, -1)[:, self._operands].T @ kept).view(-1)
            if d_x is not None and raw is not None:
                d_projected, d_raw = d_x.tensor_split([projection.shape[1]], 2)
                sums = torch.cat([sums, (raw.flatten(0, 1).T @ d_projected.flatten(0, 1)).view(-1)])
                d_x = d_projected @ projection.T if with_input else None
                if d_x is not None and plan.keeps_input:
                    d_x += d_raw
        return d_x, d_first, self._unpack(sums.index_select(0, self._unpack.source))

    def _launcher(self, batch: int) -> Launcher:
        layout = self._layouts[self._failures.get(batch, 0)]
        if layout not in self._launchers:
            self._launchers[layout] = Launcher(self.plan, layout, self._device)
        return self._launchers[layout]

    @contextlib.contextmanager
    def _matmul_precision(self) -> Iterator[None]:
        """cuDNN's precision for cuBLAS too, as inside torch's own recurrent layers."""
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, self._precision
        try:
            yield
        finally:
            matmul.fp32_precision = before


def shared_bytes(device: torch.device) -> int:
    """The shared memory that one program can have."""
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])
