"""Writes a plan as a Triton time loop. A subclass says how samples and columns are dealt to programs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from longlag.engine.graph import ONE, Indices, Node, ancestors
from longlag.engine.plan import Plan
from longlag.engine.schedule import Stage, for_input_only, schedule
from longlag.engine.text import Source, expression, plus
from longlag.engine.weights import Packer

HEADER = (
    "import triton",
    "import triton.language as tl",
    "",
    "from longlag.engine.gpu import language as fn",
)
# `source` is the input, or backward the output's gradient; `result` the output, or the input's gradient.
# `ring` masks the tape's time index, so that a pass without gradients reuses one record.
_TENSORS = "source, result, tape, kept, inputs, weights, matrices, lengths, work"
_BUILT_IN = ("abs", "cos", "erf", "exp", "floor", "log", "sigmoid", "sin", "sqrt")
_NUMBERS = ("source_batch", "source_time", "batch", "time", "ring")
Layout = TypeVar("Layout")


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Writer(ABC, Generic[Layout]):
    """One direction's kernel. Every value is a tensor whose last axis is a row, padded to a power of two.

    A sample's `work` row has two halves, used in turn, so that one barrier a stage is enough: a fast thread
    never overwrites what a slow one still reads.
    """

    live: ClassVar[str | None] = None
    """The mask of samples that take a step, where a program has several."""

    def __init__(
        self, layout: Layout, plan: Plan, backward: bool, write: Source, weights: Packer, matrices: Packer
    ) -> None:
        self.layout, self.plan, self.backward, self.write = layout, plan, backward, write
        self.weights, self.matrices = weights, matrices
        self.step = plan.backward if backward else plan.forward
        self.stages = schedule(self.step)
        self.nodes = ancestors([*self.step.roots(), *([] if backward else [ONE])])
        self.optional = for_input_only(self.step) if backward else set()
        self.work_width = 0
        self._names = {node: f"v{index}" for index, node in enumerate(self.nodes)}
        self._stores: dict[Node, list[tuple[str, int]]] = defaultdict(list)
        for row, placed in (("kept" if backward else "tape", self.step.kept), ("result", self.step.emitted)):
            for column, node in placed:
                self._stores[node].append((row, column))
        for node in self.nodes:
            if not backward and (taped := self._taped(node)) is not None:
                self._stores[node].append(("tape", taped))
        self._streams = [node for node in self.nodes if self._stream(node)]

    @abstractmethod
    def write_samples(self) -> None:
        """Define `b`, `length` and `steps`, and call `write_sequence`."""

    @abstractmethod
    def columns(self, width: int) -> tuple[str, str | None]:
        """Source for the columns of a row, and for which of them exist, if not all."""

    @abstractmethod
    def shape(self, width: int) -> str: ...

    @abstractmethod
    def write_mixed(self, nodes: Sequence[Node]) -> None:
        """A stage's products and reductions."""

    def owns(self, width: int) -> str | None:
        """The mask of elements that are stored."""
        return self.columns(width)[1]

    def write_kernel(self) -> None:
        parts = "".join(f", {end}{k}" for end in ("start", "end") for k in range(len(self.plan.state_widths)))
        name = "backward" if self.backward else "forward"
        self.write("", "", f"@triton.jit(do_not_specialize={list(_NUMBERS)})")
        with self.write.block(f"def {name}({_TENSORS}{parts}, {', '.join(_NUMBERS)})"):
            for width in sorted({node.width for node in self.nodes}):
                self.write(f"c{width} = {self.columns(width)[0]}")
            for node in self.nodes:
                if node.op == "weight":
                    self.write(f"{self.name(node)} = {self.vector(node.attr)}")
                elif node.op in ("literal", "one"):
                    number = 1.0 if node.op == "one" else node.attr
                    self.write(f"{self.name(node)} = tl.full({self.shape(node.width)}, {number}, tl.float32)")
            self.write_samples()

    def write_sequence(self) -> None:
        """The samples in `b`, from their first state to their last."""
        write, carried = self.write, self.step.carried
        for column, node in carried:
            part, place = self._state_place(column, node.width)
            write(f"s{column} = tl.zeros({self.shape(node.width)}, tl.float32)")
            with write.block(f"if start{part} is not None"):
                write(f"s{column} = tl.load(start{part} + {place}{self._mask('b < batch', node.width)})")
        write(f"u = {'steps - 1' if self.backward else 'steps * 0'}")
        self.write_lookahead()
        with write.block("for i in range(steps)"):
            write("t, u = steps - 1 - i, steps - 2 - i" if self.backward else "t, u = i, i + 1")
            if self.live:
                write(f"{self.live} = t < length")
            write(*(f"{self.name(node)} = {self.name(node)}_ahead" for node in self._streams))
            carry = "d_state" if self.backward else "state"
            write(*(f"{self.name(node)} = s{node.attr}" for node in self.nodes if node.op == carry))
            self.write_lookahead()
            write(f"half = work + (2 * b + i % 2) * {self.work_width}")
            for stage in self.stages:
                self._write_stage(stage)
            for column, node in carried:
                new = self.name(node)
                write(f"s{column} = " + (f"tl.where({self.live}, {new}, s{column})" if self.live else new))
        for column, node in carried:
            part, place = self._state_place(column, node.width)
            mask = self._mask("b < batch", node.width, store=True)
            write(f"tl.store(end{part} + {place}, s{column}{mask})")

    def write_lookahead(self) -> None:
        """Load step `u`'s values a step early, so that their latency is hidden."""
        for node in self._streams:
            place = f"{self.stream_place(node, 'u')} + c{node.width}"
            mask = " & ".join(filter(None, ["(u >= 0) & (u < length)", self.columns(node.width)[1]]))
            self.write(f"{self.name(node)}_ahead = tl.load({place}, {mask}, 0.0)")

    def stream_place(self, node: Node, time: str) -> str:
        row, column = self._stream(node) or ("", 0)
        return plus(self._row(row, time), column)

    def name(self, node: Node) -> str:
        return self._names[node]

    def vector(self, indices: Indices) -> str:
        """Source that loads a row of constants."""
        (width,) = indices.shape
        mask = self.columns(width)[1]
        place = f"weights + {self.weights.add(indices)} + c{width}"
        loaded = f"tl.load({place}, {mask}, 0.0)" if mask else f"tl.load({place})"
        return f"tl.broadcast_to({loaded}, {self.shape(width)})"

    def reduction(self, node: Node) -> str:
        (arg,) = node.args
        inside = self.owns(arg.width) or f"c{arg.width} >= 0"
        return f"{self.name(node)} = fn.row_{node.op}({self.name(arg)}, {inside})"

    def guard(self, node: Node) -> str | None:
        return "if result is not None" if node in self.optional else None

    def _write_stage(self, stage: Stage) -> None:
        if stage.mixed:
            self.write_mixed(stage.mixed)
        for node in stage.elementwise:
            args = [self.name(arg) for arg in node.args]
            module = "tl." if node.op in _BUILT_IN else "fn."
            spread = f"tl.broadcast_to({args[0]}, {self.shape(node.width)})"
            value = spread if node.op == "spread" else expression(node.op, args, module)
            with self.write.block(self.guard(node)):
                self.write(f"{self.name(node)} = {value}")
        # Leaves are stored late, to keep them out of the way of the first products.
        leaves = [node for node in self._stores if not node.args] if stage is self.stages[-1] else []
        for node in (*stage.mixed, *stage.elementwise, *leaves):
            for row, column in self._stores.get(node, []):
                place = plus(self._row(row, "t"), column, f"c{node.width}")
                with self.write.block("if result is not None" if self.backward and row == "result" else None):
                    mask = self._mask(self.live, node.width, store=True)
                    self.write(f"tl.store({place}, {self.name(node)}{mask})")

    def _taped(self, node: Node) -> int | None:
        """A leaf's column on the tape, if the backward pass or a weight's gradient reads it there."""
        plan = self.plan
        if node.op == "one":
            return plan.state_at - 1
        if node.op == "state":
            return int(plan.state_at + node.attr)
        return int(plan.input_at + node.attr) if node.op == "input" and plan.projection is None else None

    def _stream(self, node: Node) -> tuple[str, int] | None:
        """The row and column of a leaf that is loaded at each step."""
        if node.op == "d_output" or (node.op == "input" and not self.backward):
            return "source", node.attr
        if node.op == "saved":
            return "tape", node.attr
        if self.backward and node.op in ("input", "state"):
            column = self._taped(node)
            return ("inputs", node.attr) if column is None else ("tape", column)
        return None

    def _row(self, row: str, time: str) -> str:
        plan = self.plan
        result_width = plan.input_width if self.backward else plan.output_width
        return {
            "source": f"source + b * source_batch + {time} * source_time.to(tl.int64)",
            "result": f"result + (b * time + {time}) * {result_width}",
            "inputs": f"inputs + (b * time + {time}) * {plan.input_width}",
            "tape": f"tape + (({time} & ring) * batch.to(tl.int64) + b) * {plan.tape_width}",
            "kept": f"kept + ({time} * batch.to(tl.int64) + b) * {plan.kept_width}",
        }[row]

    def _state_place(self, column: int, width: int) -> tuple[int, str]:
        part = 0
        while column >= self.plan.state_widths[part]:
            column, part = column - self.plan.state_widths[part], part + 1
        return part, plus(f"b * {self.plan.state_widths[part]}", column, f"c{width}")

    def _mask(self, rows: str | None, width: int, store: bool = False) -> str:
        columns = self.owns(width) if store else self.columns(width)[1]
        mask = " & ".join(filter(None, [f"({rows})" if self.live else None, columns]))
        return f", {mask}{'' if store else ', 0.0'}" if mask else ""
