"""Runs a plan's compiled forward and backward passes on CPU tensors."""

import functools
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from longlag.engine.cpu import buffers
from longlag.engine.cpu.codegen import native
from longlag.engine.cpu.codegen.target import target
from longlag.engine.cpu.kernel import CpuKernel
from longlag.engine.cpu.routines import BOARD_HEAD, BOARD_LINE
from longlag.engine.cpu.rows.job import Job
from longlag.engine.cpu.rows.program import Program
from longlag.engine.cpu.shared import SHARED, address, gather, shares_for
from longlag.engine.graph import Step
from longlag.engine.plan.rows.plan import make_plan

# Weights of this many floats stay in a core's second-level cache.
_CACHED_WEIGHTS = 1 << 16
# From this many on they come from the last level at every step, and from the second number on from memory.
_STREAMED_WEIGHTS = 1 << 19, 1 << 22
_KEPT_ROWS = 96


class RowKernel(CpuKernel):
    def __init__(self, step: Step) -> None:
        self.plan = make_plan(step)
        self._program = program = Program(self.plan)
        super().__init__(step, str(program.source), program.packer, program.tables, program.sum_places)
        self.kept_bytes = program.tape_width * step.float_bytes
        self._weights = self._order.shape[0]
        self._streamed = sum(self._weights >= size for size in _STREAMED_WEIGHTS)
        # Small blocks keep a step's rows in cache; large ones read large weights less often.
        self._block = 16 if self._weights <= 2 * _CACHED_WEIGHTS else 64

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        batch, time, _ = x.shape
        shares = shares_for(x, self._weights + 64 * self._program.tape_width)
        # A thread that read such weights for a few samples would mostly wait, so it takes columns instead.
        if self._streamed:
            shares = min(shares, max(1, batch // (self._streamed * target().lanes // 2)))
        each = -(-batch // shares)
        records = each * (time + 1) if keep else 3 * min(each, self._block)
        tape = buffers.empty(flat, shares, records * self._program.tape_width)
        weights = gather(flat[None], self._order)
        saved = [tape, weights]
        if lengths is not None:
            saved += [lengths.clone(), lengths.argsort(descending=True, stable=True)]
        y = buffers.empty(flat, batch, time, self.plan.output_width)
        last = [buffers.empty(flat, *part.shape) for part in state]
        self._run("forward", saved, x, y, state, last, keep, None)
        return y, last, saved

    def backward(
        self, saved: Sequence[Tensor], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        plan, (batch, time, _) = self.plan, d_y.shape
        d_x = buffers.empty(d_y, batch, time, plan.input_width) if with_input else None
        if d_x is not None and sum(node.width for _, node in plan.backward.emitted) < plan.input_width:
            d_x.zero_()
        d_first = [buffers.empty(d_y, batch, width) for width in plan.state_widths]
        sums = buffers.empty(d_y, saved[0].shape[0], self._program.sums_size)
        self._run("backward", saved, d_y, d_x, d_last, d_first, with_input, sums)
        return d_x, d_first, self._constants_gradient(sums)

    @functools.cached_property
    def _routines(self) -> dict[str, int]:
        """The addresses that every job has."""
        names = ("multiply", "accumulate", "help_out", "dismiss")
        return {"outer": self._routine("outer")} | {name: self._routine(name, SHARED) for name in names}

    def _run(
        self,
        direction: str,
        saved: Sequence[Tensor],
        source: Tensor,
        result: Tensor | None,
        state_in: Sequence[Tensor | None],
        state_out: Sequence[Tensor],
        flag: bool,
        sums: Tensor | None,
    ) -> None:
        program = self._program
        tape, weights, *padding = saved
        lengths, order = padding or (None, None)
        shares = tape.shape[0]
        each = -(-source.shape[0] // shares)
        block = -(-each // -(-each // self._block))
        block = min(self._block, block + -block % 4)
        rows = 16 + block * (16 + program.work_width + 2 * program.carry_width)
        # A product may read a vector past the last kept row.
        scratch = buffers.empty(
            tape, shares, rows + (_KEPT_ROWS + 1) * program.kept_width * (sums is not None)
        )
        state_in = [None if part is None else part.contiguous() for part in state_in]
        states = array("q")
        for width, old, new in zip(self.plan.state_widths, state_in, state_out, strict=True):
            states.extend((width, address(old, tape), address(new, tape)))
        members = max(1, min(torch.get_num_threads() // shares, self._weights // _CACHED_WEIGHTS))
        boards = tape.new_zeros(shares, BOARD_HEAD + members * BOARD_LINE) if members > 1 else None
        if boards is not None:
            boards.view(torch.int64)[:, 0] = members
        job = Job(
            next_share=0,
            shares=shares,
            block=block,
            batch=source.shape[0],
            time=source.shape[1],
            lengths=address(lengths, tape),
            order=address(order, tape),
            step=self._routine(direction),
            **self._routines,
            boards=address(boards, tape),
            board_size=0 if boards is None else boards.shape[1],
            weights=address(weights, tape),
            tables=address(self._tables, tape),
            flag=flag,
            source=address(source, tape),
            source_batch=source.stride(0),
            source_time=source.stride(1),
            result=address(result, tape),
            result_width=0 if result is None else result.shape[2],
            parts=len(state_out),
            states=address(states, tape),
            state_at=self.plan.state_at,
            tape=address(tape, tape),
            tape_share=tape.shape[1],
            tape_width=program.tape_width,
            scratch=address(scratch, tape),
            scratch_share=scratch.shape[1],
            work_width=program.work_width,
            carry_width=program.carry_width,
            kept_width=program.kept_width,
            kept_rows=_KEPT_ROWS,
            sums=address(sums, tape),
            sums_share=program.sums_size,
        )
        native.run(
            self._routine("run", "from longlag.engine.cpu.rows.loops import ROUTINES"),
            job,
            shares * members,
        )
