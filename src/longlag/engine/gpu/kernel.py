"""Runs a plan on CUDA tensors: the time loop in Triton, and the products over all steps at once in cuBLAS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag.engine.eager import live_steps
from longlag.engine.gpu.launcher import Launcher, Tensors
from longlag.engine.gpu.layouts import layouts
from longlag.engine.gpu.program import Layout
from longlag.engine.graph import MOVES, ZERO, Indices, Step, Unsupported, aligned, ancestors, terms
from longlag.engine.plan.rows.plan import Plan, make_plan
from longlag.engine.weights import Unpacker

# A narrower input is multiplied inside the loop, which spares memory and two launches.
_PROJECTED_FROM = 17


class GpuKernel:
    def __init__(self, step: Step, device: torch.device, precision: str, multiprocessors: int) -> None:
        self.step, self.plan = step, make_plan(step, for_gpu=True)
        if any(node.op in MOVES for node in ancestors(self.plan.forward.roots())):
            raise Unsupported("on a GPU, a rearrangement of more than 16 runs of columns is not fused")
        self.tolerance = 2e-2 if precision == "tf32" else 1e-3
        self._device, self._precision, self._multiprocessors = device, precision, multiprocessors
        to_input = _to_input(self.plan) if step.input.width < _PROJECTED_FROM else None
        if to_input is None:
            self.loop = plan = make_plan(step, project=True, for_gpu=True)
        else:
            self.loop = plan = replace(self.plan, backward=replace(self.plan.backward, emitted=[]))
        self._to_input, self._projection = self._on_device(to_input), self._on_device(plan.projection)
        self._layouts: dict[int, list[Layout]] = {}
        self._launchers: dict[Layout, Launcher] = {}
        reads_input = any(node.op == "input" for node in ancestors(plan.backward.roots()))
        self._saves_input = reads_input and plan.input_at < 0
        self._input_gaps = sum(node.width for _, node in plan.backward.emitted) < plan.input_width
        # One product of the tape and the cotangents holds every block of the weights' gradient.
        low = min((row for row, _, _ in plan.outers), default=0) // 4 * 4
        high = aligned(max((row + len(indices) for row, _, indices in plan.outers), default=4), 4)
        self._operands, self._kept_width = (low, high - low), max(1, plan.kept_width)
        places = np.arange((high - low) * self._kept_width).reshape(high - low, -1)
        blocks = [(i, places[r - low : r - low + i.shape[0], c : c + i.shape[1]]) for r, c, i in plan.outers]
        if plan.projection is not None:
            blocks.append((plan.projection, places.size + np.arange(plan.projection.size)))
        self._unpack = Unpacker(plan.trainable, blocks, device)

    def source(self, batch: int) -> str:
        return self._launcher(batch).program.source

    def fall_back(self, batch: int) -> bool:
        remaining = self._layouts.pop(batch, [])[1:]
        if remaining:
            self._layouts[batch] = remaining
        return bool(remaining)

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Any]]:
        plan, (batch, time, _) = self.loop, x.shape
        raw, projection, launcher = None, None, self._launcher(batch)
        if self._projection is not None:
            live = live_steps(lengths, time)
            raw, projection = x if live is None else x.where(live[..., None], 0), flat[self._projection]
            x = self._matmul(raw, projection)
            x = torch.cat([x, raw], 2) if plan.keeps_input else x
        # Kernels leave padding alone, and the products over all steps must find zeros there.
        new = x.new_empty if lengths is None else x.new_zeros
        y, last = new(batch, time, plan.output_width), [x.new_empty(part.shape) for part in state]
        tape = new(batch * time, plan.tape_width) if keep else None
        weights = launcher.pack(flat)
        launcher.launch(Tensors(x, y, tape, None, None, weights, lengths), state, last)
        inputs = x.contiguous() if keep and self._saves_input else None
        return y, last, [tape, inputs, weights, lengths, flat, raw, projection]

    def backward(
        self, saved: Sequence[Any], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        plan, (batch, time, _) = self.loop, d_y.shape
        tape, inputs, weights, lengths, flat, raw, projection = saved
        new = tape.new_empty if lengths is None else tape.new_zeros
        kept, d_x = new(batch * time, self._kept_width), None
        if self._to_input is None and plan.input_width:
            d_x = (tape.new_zeros if self._input_gaps else new)(batch, time, plan.input_width)
        d_first = [tape.new_empty(batch, width) for width in plan.state_widths]
        self._launcher(batch).launch(Tensors(d_y, d_x, tape, kept, inputs, weights, lengths), d_last, d_first)
        sums = self._matmul(tape.narrow(1, *self._operands).T, kept).view(-1)
        if self._to_input is not None and with_input:
            d_x = self._matmul(kept[:, : len(self._to_input)], flat[self._to_input]).view(batch, time, -1)
        elif d_x is not None and raw is not None:
            d_projected, d_raw = d_x.tensor_split([projection.shape[1]], 2)
            sums = torch.cat([sums, self._matmul(raw.flatten(0, 1).T, d_projected.flatten(0, 1)).view(-1)])
            d_x = self._matmul(d_projected, projection.T) if with_input else None
            if d_x is not None and plan.keeps_input:
                d_x += d_raw
        return d_x if with_input else None, d_first, self._unpack(sums.index_select(0, self._unpack.source))

    def _launcher(self, batch: int) -> Launcher:
        if batch not in self._layouts:
            self._layouts[batch] = layouts(self.loop, batch, self._multiprocessors, self._precision)
        layout = self._layouts[batch][0]
        if layout not in self._launchers:
            self._launchers[layout] = Launcher(self.loop, layout, self._device)
        return self._launchers[layout]

    def _on_device(self, indices: Indices | None) -> Tensor | None:
        return None if indices is None else torch.tensor(indices, dtype=torch.int64, device=self._device)

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """At cuDNN's precision, as inside torch's own recurrent layers."""
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, self._precision
        try:
            return a @ b
        finally:
            matmul.fp32_precision = before


def _to_input(plan: Plan) -> Indices | None:
    """The matrix that takes the kept cotangents to the input's gradient, if that is all there is to it."""
    starts = {node: at for at, node in plan.backward.kept}
    matrix = np.full((sum(node.width for node in starts), plan.input_width), ZERO)
    for column, node in plan.backward.emitted:
        if node.op != "product" or len(starts.keys() & set(node.args)) < len(node.args):
            return None
        for arg, block in terms(node):
            matrix[starts[arg] :, column:][: arg.width, : node.width] = block
    return matrix
