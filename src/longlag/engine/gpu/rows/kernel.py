"""Runs a row plan on CUDA tensors: the time loop in Triton, and the products over all steps in cuBLAS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longlag.engine.eager import live_steps
from longlag.engine.emit.weights import Unpacker
from longlag.engine.gpu.card import Card
from longlag.engine.gpu.rows.launcher import Launcher, Tensors
from longlag.engine.gpu.rows.layouts import layouts
from longlag.engine.gpu.rows.program import Layout
from longlag.engine.graph import Indices, Step, aligned, ancestors, terms
from longlag.engine.plan.rows.plan import Plan, make_plan

# A narrower input is multiplied inside the loop, which spares memory and two launches.
_PROJECTED_FROM = 17


class _Block(NamedTuple):
    """A product of some columns of one matrix that adds to some of another.

    One larger product, filled up with zeros, would spread an infinity in any column to all the others.
    """

    operand: slice
    result: slice
    indices: Tensor


class RowKernel:
    def __init__(self, step: Step, plan: Plan, device: torch.device, card: Card, precision: str) -> None:
        self.step, self.tolerance = step, 2e-2 if precision == "tf32" else 1e-3
        self._device, self._card, self._precision = device, card, precision
        to_input = _to_input(plan) if step.input.width < _PROJECTED_FROM else None
        if to_input is None:
            self.loop = plan = make_plan(step, project=True, for_gpu=True)
        else:
            self.loop = plan = replace(plan, backward=replace(plan.backward, emitted=[]))
        self._to_input = None if to_input is None else [self._block(*block) for block in to_input]
        self._projections: list[_Block] = []
        self._projected_width = 0
        for column, matrix in plan.projections:
            self._projections.append(self._block(column, self._projected_width, matrix))
            self._projected_width += matrix.shape[1]
        self._layouts: dict[int, list[Layout]] = {}
        self._launchers: dict[Layout, Launcher] = {}
        reads_input = any(node.op == "input" for node in ancestors(plan.backward.roots()))
        self._saves_input = reads_input and plan.input_at < 0
        self._input_gaps = sum(node.width for _, node in plan.backward.emitted) < plan.input_width
        # One product of the tape and the cotangents holds every block of the weights' gradient.
        low = min((row for row, _, _ in plan.outers), default=0) // 4 * 4
        high = aligned(max((row + len(indices) for row, _, indices in plan.outers), default=4), 4)
        self._operands, self._kept_width = (low, high - low), max(1, plan.kept_width)
        # The sums begin with a zero, for the constants that have no gradient.
        places = 1 + np.arange((high - low) * self._kept_width).reshape(high - low, -1)
        blocks = [(i, places[r - low : r - low + i.shape[0], c : c + i.shape[1]]) for r, c, i in plan.outers]
        start = 1 + places.size
        for _, matrix in plan.projections:
            blocks.append((matrix, start + np.arange(matrix.size)))
            start += matrix.size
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
        raw, launcher = None, self._launcher(batch)
        if self._projections:
            live = live_steps(lengths, time)
            raw = x if live is None else x.where(live[..., None], 0)
            parts = [
                self._matmul(raw[..., block.operand], flat[block.indices]) for block in self._projections
            ]
            parts += [raw] * plan.keeps_input
            x = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
        # Kernels leave padding alone, and the products over all steps must find zeros there.
        new = x.new_empty if lengths is None else x.new_zeros
        y, last = new(batch, time, plan.output_width), [x.new_empty(part.shape) for part in state]
        tape = new(batch * time, plan.tape_width) if keep else None
        weights = launcher.pack(flat)
        launcher.launch(Tensors(x, y, tape, None, None, weights, lengths), state, last)
        inputs = x.contiguous() if keep and self._saves_input else None
        return y, last, [tape, inputs, weights, lengths, flat, raw]

    def backward(
        self, saved: Sequence[Any], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        plan, (batch, time, _) = self.loop, d_y.shape
        tape, inputs, weights, lengths, flat, raw = saved
        new = tape.new_empty if lengths is None else tape.new_zeros
        kept, d_x = new(batch * time, self._kept_width), None
        if self._to_input is None and plan.input_width:
            d_x = (tape.new_zeros if self._input_gaps else new)(batch, time, plan.input_width)
        d_first = [tape.new_empty(batch, width) for width in plan.state_widths]
        self._launcher(batch).launch(Tensors(d_y, d_x, tape, kept, inputs, weights, lengths), d_last, d_first)
        sums = [tape.new_zeros(1), self._matmul(tape.narrow(1, *self._operands).T, kept).view(-1)]
        if self._to_input is not None and with_input:
            d_x = kept.new_zeros(batch * time, plan.input_width)
            for block in self._to_input:
                d_x[:, block.result] += self._matmul(kept[:, block.operand], flat[block.indices])
        elif d_x is not None and raw is not None:
            d_projected, d_raw = d_x.flatten(0, 1).tensor_split([self._projected_width], 1)
            raw = raw.flatten(0, 1)
            d_x = d_raw.contiguous() if plan.keeps_input else raw.new_zeros(raw.shape)
            for block in self._projections:
                sums.append(self._matmul(raw[:, block.operand].T, d_projected[:, block.result]).view(-1))
                if with_input:
                    d_x[:, block.operand] += self._matmul(d_projected[:, block.result], flat[block.indices].T)
        d_flat = self._unpack(torch.cat(sums).index_select(0, self._unpack.source))
        return d_x.view(batch, time, -1) if with_input and d_x is not None else None, d_first, d_flat

    def _launcher(self, batch: int) -> Launcher:
        if batch not in self._layouts:
            self._layouts[batch] = layouts(self.loop, batch, self._card.multiprocessors, self._precision)
        layout = self._layouts[batch][0]
        if layout not in self._launchers:
            self._launchers[layout] = Launcher(self.loop, layout, self._device, self._card)
        return self._launchers[layout]

    def _block(self, operand: int, result: int, matrix: Indices) -> _Block:
        indices = torch.tensor(matrix.copy(), dtype=torch.int64, device=self._device)
        return _Block(slice(operand, operand + len(matrix)), slice(result, result + matrix.shape[1]), indices)

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """At cuDNN's precision, as inside torch's own recurrent layers."""
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, self._precision
        try:
            with torch.autocast(a.device.type, enabled=False):
                return a @ b
        finally:
            matmul.fp32_precision = before


def _to_input(plan: Plan) -> list[tuple[int, int, Indices]] | None:
    """The products that take the kept cotangents to the input's gradient, if that is all there is to it.

    Each is its first column among the cotangents, its first in the input, and its matrix.
    """
    starts = {node: at for at, node in plan.backward.kept}
    found: list[tuple[int, int, Indices]] = []
    for column, node in plan.backward.emitted:
        if node.op != "product" or not starts.keys() >= set(node.args):
            return None
        for arg, matrix in sorted(terms(node), key=lambda term: starts[term[0]]):
            # Cotangents that lie side by side share one product.
            if found and (found[-1][0] + len(found[-1][2]), found[-1][1]) == (starts[arg], column):
                found[-1] = found[-1][0], column, np.vstack([found[-1][2], matrix])
            else:
                found.append((starts[arg], column, matrix))
    return found
