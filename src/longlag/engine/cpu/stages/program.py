"""Writes a staged plan as source: a function for each stage, and those that take a chunk through them all.

A thread's memory starts at `fixed` with the sample's state, group after group. Then come `frames`, for the
states of one group within a span, `work`, and the streams at `scratch`.
"""

import contextlib
import math
from collections.abc import Iterator

from longlag.engine.cpu.moves import Tables
from longlag.engine.cpu.products import packed, packed_places, stretch, stride, vectors
from longlag.engine.cpu.stages.job import SPAN
from longlag.engine.cpu.stages.memory import Memory
from longlag.engine.cpu.stages.step import StepWriter
from longlag.engine.emit.text import Source, plus
from longlag.engine.graph import Indices, Node, Step, aligned
from longlag.engine.plan.stages.plan import Product, StagedPlan
from longlag.engine.plan.stages.stage import Stage
from longlag.engine.tables import strided

_ARGUMENTS = "fixed, tape, sums, steps"


class Program:
    def __init__(self, plan: StagedPlan, step: Step) -> None:
        self.source, self.memory = Source(), Memory(plan, step.differentiable)
        self.tables = Tables(self.source)
        self._plan, self._step = plan, step
        self._steps = StepWriter(self.source, self.memory, self.tables)
        self.state_size, self._frames_size = 0, 0
        self._state_starts: dict[int, int] = {}
        self.source(
            "from longlag.engine.cpu.codegen.vector import *", "from longlag.engine.cpu.stages.job import Job"
        )
        for index, stage in enumerate(plan.stages):
            if isinstance(stage, Stage):
                self._state_starts[index] = self.state_size
                self.state_size += math.prod(stage.groups) * _starts(stage.forward.carried)[1]
                (self._write_recurrence if stage.state else self._write_arithmetic)(index, stage)
        self._write_state("enter")
        self._write_state("leave")
        self._write_forward()
        if step.differentiable:
            self._write_backward()
        work = self.state_size + self._frames_size
        self.fixed_size = work + self._steps.work_size
        routines = "enter, leave, forward" + ", backward" * step.differentiable
        self.source("", "", f"FRAMES, WORK, SCRATCH = {self.state_size}, {work}, {self.fixed_size}")
        self.source(f"STATE = {self.state_size}", f"ROUTINES = [{routines}]")

    @contextlib.contextmanager
    def _function(self, name: str, arguments: str = _ARGUMENTS) -> Iterator[None]:
        self.source("", "")
        with self.source.block(f"def {name}(job: Job, {arguments})"):
            self.source("chunk, weights, tables = job.chunk, job.weights, job.tables")
            self.source("frames, work, scratch = fixed + FRAMES, fixed + WORK, fixed + SCRATCH")
            yield

    def _write_arithmetic(self, index: int, stage: Stage) -> None:
        for name, body in (("forward", stage.forward), ("backward", stage.backward))[
            : 1 + self._step.differentiable
        ]:
            with self._function(f"{name}_{index}"), self.source.block("for t in range(steps)"):
                self._steps.write(body, {})

    def _write_recurrence(self, index: int, stage: Stage) -> None:
        write = self.source
        starts, size = _starts(stage.forward.carried)
        kept, frame = _starts(dict(enumerate(stage.again.kept)), size)
        frame, buffer = stride(frame), stride(size)
        self._frames_size = max(
            self._frames_size, 2 * buffer + (SPAN + 1) * frame * self._step.differentiable
        )

        def places(**bases: str) -> dict[tuple[str, int], str]:
            found = {
                (op, part): plus(base, start) for op, base in bases.items() for part, start in starts.items()
            }
            return found | {("kept", number): plus("old", start) for number, start in kept.items()}

        @contextlib.contextmanager
        def each_group(name: str, current: str, other: str) -> Iterator[str]:
            """The group's state, or its gradient, takes turns in two buffers. Gives its place on the tape."""
            with (
                self._function(f"{name}_{index}"),
                write.loops({f"g{k}": n for k, n in enumerate(stage.groups)}),
            ):
                terms = [
                    f"g{k} * {size * math.prod(stage.groups[k + 1 :])}" for k in range(len(stage.groups))
                ]
                write(f"group = {plus(self._state_starts[index], *terms)}")
                write(
                    f"{current}, {other} = frames, frames + {buffer}",
                    f"copy({current}, fixed + group, {size})",
                )
                yield f"tape + {self.memory.widths['tape']} * chunk + start // {SPAN} * STATE + group"
                write(f"copy(fixed + group, {current}, {size})")

        span = f"end = min(start + {SPAN}, steps)"
        with (
            each_group("forward", "old", "new") as saved,
            write.block(f"for start in range(0, steps, {SPAN})"),
        ):
            with write.block("if job.flag"):
                write(f"copy({saved}, old, {size})")
            write(span)
            with write.block("for t in range(start, end)"):
                self._steps.write(stage.forward, places(state="old", carried="new"))
                write("old, new = new, old")
        if not self._step.differentiable:
            return
        last = f"(steps - 1) // {SPAN} * {SPAN}"
        with (
            each_group("backward", "arriving", "leaving") as saved,
            write.block(f"for start in range({last}, -1, -{SPAN})"),
        ):
            at_step = f"old = frames + {2 * buffer} + (t - start) * {frame}", f"new = old + {frame}"
            write(span, f"copy(frames + {2 * buffer}, {saved}, {size})")
            with write.block("for t in range(start, end)"):
                write(*at_step)
                self._steps.write(stage.again, places(state="old", carried="new"))
            with write.block("for t in range(end - 1, start - 1, -1)"):
                write(*at_step)
                self._steps.write(
                    stage.backward, places(state="old", next="new", d_state="arriving", carried="leaving")
                )
                write("arriving, leaving = leaving, arriving")

    def _write_state(self, name: str) -> None:
        """Copy a sample's state, or its gradient, between the cell's layout and that of the groups."""
        with self._function(name, "fixed, sample"):
            if name == "enter":
                self.source("clear(fixed, STATE)")
            for part, ours, theirs in self._state_places():
                self.source(f"part = word(job.states, {2 * part + (name == 'leave')})")
                with self.source.block("if part"):
                    self.source(f"part += sample * {theirs.size}")
                    if name == "enter":
                        self.tables.write_copy("fixed", "part", ours, theirs, add=False)
                    else:
                        self.tables.write_copy("part", "fixed", theirs, ours, add=False)

    def _state_places(self) -> Iterator[tuple[int, Indices, Indices]]:
        """Each part of the state, with the places of its elements at `fixed` and in the cell's tensor."""
        for index, stage in enumerate(self._plan.stages):
            if isinstance(stage, Stage):
                (starts, size), groups = _starts(stage.forward.carried), math.prod(stage.groups)
                for part, source in stage.state.items():
                    first, width = self._state_starts[index] + starts[part], math.prod(source.shape)
                    yield (
                        part,
                        strided((groups, width), (size, 1), first).ravel(),
                        source.table(stage.groups).ravel(),
                    )

    def _write_forward(self) -> None:
        plan, memory = self._plan, self.memory
        with self._function("forward", f"{_ARGUMENTS}, x, d_y, result"):
            self._write_rows(plan.input.width, self._rows(plan.input), ("x", "job.x_time"))
            for index, stage in enumerate(plan.stages):
                if isinstance(stage, Product):
                    self._write_product(
                        memory.start(stage.operand), stage.matrix, memory.start(stage.result), False
                    )
                else:
                    self.source(f"forward_{index}(job, {_ARGUMENTS})")
            self._write_rows(plan.output.width, ("result", str(plan.output.width)), self._rows(plan.output))

    def _write_backward(self) -> None:
        plan, memory, write = self._plan, self.memory, self.source
        with self._function("backward", f"{_ARGUMENTS}, x, d_y, result"):
            self._write_rows(plan.input.width, self._rows(plan.input), ("x", "job.x_time"))
            for index, stage in enumerate(plan.stages):
                if any(stage is other for other in memory.repeated):
                    write(f"forward_{index}(job, {_ARGUMENTS})")
            for stream in filter(memory.starts_at_zero, memory.streams):
                write(f"clear({memory.start(stream, True)}, steps * {stride(stream.width)})")
            self._write_rows(plan.output.width, self._rows(plan.output, True), ("d_y", "job.d_y_time"))
            for index, stage in reversed(list(enumerate(plan.stages))):
                if isinstance(stage, Product):
                    self._write_product_backward(stage)
                else:
                    write(f"backward_{index}(job, {_ARGUMENTS})")
            with write.block("if job.flag"):
                self._write_rows(
                    plan.input.width, ("result", str(plan.input.width)), self._rows(plan.input, True)
                )

    def _write_product_backward(self, product: Product) -> None:
        memory, (height, width) = self.memory, product.matrix.shape
        cotangent = memory.start(product.result, True)
        with self.source.block("if job.flag" if product.operand is self._plan.input else None):
            add = memory.accumulates(product.operand)
            self._write_product(cotangent, product.matrix.T, memory.start(product.operand, True), add)
        if self._step.trainable[product.matrix].any():
            start = memory.sums_size
            places, memory.sums_size = packed_places(height, width, start)
            memory.sum_places.append((product.matrix, places))
            a, b = (
                f"{memory.start(product.operand)}, {stride(height)}, {height}",
                f"{cotangent}, {stride(width)}",
            )
            self.source(f"call(job.accumulate, 0, steps, {a}, {b}, sums + {start}, {vectors(width)})")

    def _write_product(self, operand: str, matrix: Indices, result: str, add: bool) -> None:
        height, width = matrix.shape
        a, b = (
            f"{operand}, {stride(height)}, {height}, {stretch(height)}",
            self.memory.packer.add(packed(matrix)),
        )
        c = f"{result}, {stride(width)}, {vectors(width)}"
        self.source(f"call(job.multiply, 0, steps, {a}, weights + {b}, {c}, {int(add)}, 0, 0)")

    def _rows(self, stream: Node, gradient: bool = False) -> tuple[str, str]:
        return self.memory.start(stream, gradient), str(stride(stream.width))

    def _write_rows(self, width: int, to: tuple[str, str], source: tuple[str, str]) -> None:
        """Copy a chunk between two places, each an address and the distance between its rows."""
        with self.source.block("for t in range(steps)"):
            self.source(f"copy({to[0]} + t * {to[1]}, {source[0]} + t * {source[1]}, {width})")


def _starts(nodes: dict[int, Node], start: int = 0) -> tuple[dict[int, int], int]:
    """Where each node lies when each begins on a cache line, and where they end."""
    starts = {}
    for key, node in nodes.items():
        starts[key], start = start, start + aligned(node.width)
    return starts, start
