"""Runs a staged plan's compiled forward and backward passes on CPU tensors."""

from array import array
from collections.abc import Sequence

from torch import Tensor

from longlag.engine.cpu import buffers
from longlag.engine.cpu.codegen import native
from longlag.engine.cpu.codegen.target import target
from longlag.engine.cpu.kernel import CpuKernel
from longlag.engine.cpu.shared import address, gather, shared_routine, shares_for
from longlag.engine.cpu.stages.job import SPAN, Job
from longlag.engine.cpu.stages.program import Program
from longlag.engine.graph import Step, aligned
from longlag.engine.plan.stages.groups import split
from longlag.engine.plan.stages.plan import make_staged_plan
from longlag.engine.plan.stages.stage import Stage

# The copies that a backward step needs of a state this large stay in the first-level cache.
_GROUP_FLOATS = 1024
# Products over this many steps repay reading the weights.
_CHUNK = 96


def _in_groups(stage: Stage) -> Stage:
    lanes = target().lanes
    return split(stage, _GROUP_FLOATS, lambda width: width >= 32 and width % lanes == 0)


class StagedKernel(CpuKernel):
    def __init__(self, step: Step) -> None:
        self._program = program = Program(make_staged_plan(step, _in_groups), step)
        memory = program.memory
        super().__init__(step, str(program.source), memory.packer, program.tables, memory.sum_places)
        self.kept_bytes = (memory.widths["tape"] + program.state_size // SPAN) * step.float_bytes

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        (batch, time, _), program = x.shape, self._program
        chunk = _chunk(time)
        size = chunk * program.memory.widths["tape"] + -(-chunk // SPAN) * program.state_size
        tape = buffers.empty(flat, batch * -(-time // chunk) if keep else self._shares(x), size)
        saved = [x, tape, gather(flat[None], self._order)]
        if lengths is not None:
            saved += [lengths.clone(), lengths.argsort(descending=True, stable=True)]
        y = buffers.empty(flat, batch, time, self.step.output.width)
        last = [buffers.empty(flat, *part.shape) for part in state]
        self._run(saved, None, y, state, last, keep)
        return y, last, saved

    def backward(
        self, saved: Sequence[Tensor], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        x = saved[0]
        d_x = buffers.empty(d_y, *x.shape) if with_input else None
        d_first = [buffers.empty(d_y, len(x), part.width) for part in self.step.state]
        sums = self._run(saved, d_y, d_x, d_last, d_first, with_input)
        return d_x, d_first, self._constants_gradient(sums)

    def _shares(self, x: Tensor) -> int:
        return shares_for(
            x, len(self._order) + 16 * self._program.state_size + 64 * self._program.memory.widths["scratch"]
        )

    def _run(
        self,
        saved: Sequence[Tensor],
        d_y: Tensor | None,
        result: Tensor | None,
        state_in: Sequence[Tensor | None],
        state_out: Sequence[Tensor],
        flag: bool,
    ) -> Tensor:
        """Forward, or backward if there is a `d_y`. Gives each thread's sums of the weights' gradients."""
        program, (x, tape, weights, *padding) = self._program, saved
        lengths, order = padding or (None, None)
        shares, chunk = self._shares(x), _chunk(x.shape[1])
        scratch = buffers.empty(
            tape, shares, aligned(program.fixed_size + chunk * program.memory.widths["scratch"])
        )
        sums = buffers.empty(tape, shares, 0 if d_y is None else aligned(program.memory.sums_size))
        state_in = [None if part is None else part.contiguous() for part in state_in]
        states = array(
            "q", (address(part, tape) for pair in zip(state_in, state_out, strict=True) for part in pair)
        )
        job = Job(
            next_share=0,
            shares=shares,
            batch=len(x),
            time=x.shape[1],
            chunk=chunk,
            lengths=address(lengths, tape),
            order=address(order, tape),
            enter=self._routine("enter"),
            step=self._routine("forward" if d_y is None else "backward"),
            leave=self._routine("leave"),
            multiply=shared_routine("multiply", tape),
            accumulate=shared_routine("accumulate", tape),
            weights=address(weights, tape),
            tables=address(self._tables, tape),
            flag=flag,
            x=address(x, tape),
            x_batch=x.stride(0),
            x_time=x.stride(1),
            d_y=address(d_y, tape),
            d_y_batch=0 if d_y is None else d_y.stride(0),
            d_y_time=0 if d_y is None else d_y.stride(1),
            result=address(result, tape),
            result_width=0 if result is None else result.shape[2],
            states=address(states, tape),
            tape=address(tape, tape),
            tape_chunk=tape.shape[1],
            scratch=address(scratch, tape),
            scratch_share=scratch.shape[1],
            sums=0 if d_y is None else address(sums, tape),
            sums_share=sums.shape[1],
        )
        native.run(
            self._routine("run", "from longlag.engine.cpu.stages.loops import ROUTINES"),
            job,
            shares,
        )
        return sums


def _chunk(time: int) -> int:
    """Chunks of about equal length, in whole spans."""
    return min(time, aligned(-(-time // -(-time // _CHUNK)), SPAN))
