"""Where the streams of a staged plan lie, and where its weights and their gradients do.

A stream holds a chunk of steps, a row for each. The results of products and recurrences that the backward
pass reads are on the tape. It computes the others again, in the scratch memory of its thread.
"""

import itertools

import numpy as np

from longlag.engine import tables
from longlag.engine.cpu.products import stride
from longlag.engine.emit.text import plus
from longlag.engine.emit.weights import Packer
from longlag.engine.graph import Indices, Node, aligned
from longlag.engine.plan.stages.plan import Product, StagedPlan
from longlag.engine.plan.stages.stage import Access, Stage


class Memory:
    def __init__(self, plan: StagedPlan, differentiable: bool) -> None:
        self.packer, self.sums_size = Packer(), 16
        self.sum_places: list[tuple[Indices, Indices]] = []
        self.repeated: list[Stage] = []
        """The stages without a state whose results the backward pass reads."""
        needed, taped = set[Node](), set[Node]()
        for stage in reversed(plan.stages if differentiable else []):
            if isinstance(stage, Product):
                taped |= needed & {stage.result}
                needed.add(stage.operand)
                continue
            results = needed & {target.value for target, _ in stage.forward.writes}
            reads = [*stage.again.reads, *stage.backward.reads]
            if stage.state:
                taped |= results
            elif results:
                self.repeated.insert(0, stage)
                reads += stage.forward.reads
            needed.update(source.value for source in reads if not source.gradient)
        self.streams = list(dict.fromkeys([plan.input, *itertools.chain(*map(_results, plan.stages))]))
        self.widths = {"tape": 0, "scratch": 0}
        """The floats that all streams have for each step."""
        self._starts: dict[tuple[Node, bool], str] = {}
        for stream, gradient in itertools.product(self.streams, (False, True)[: 1 + differentiable]):
            area = "tape" if stream in taped and not gradient else "scratch"
            self._starts[stream, gradient] = plus(
                area, f"{self.widths[area]} * chunk" * bool(self.widths[area])
            )
            self.widths[area] += stride(stream.width)
        self._writers: dict[Node, list[Indices]] = {stream: [] for stream in self.streams}
        self._writers[plan.output].append(np.arange(plan.output.width))
        for stage in plan.stages:
            if isinstance(stage, Product):
                self._writers[stage.operand].append(np.arange(stage.operand.width))
            else:
                for target, _ in stage.backward.writes:
                    self._writers.get(target.value, []).append(target.table(stage.groups))

    def start(self, value: Node, gradient: bool = False) -> str:
        """The address of a stream's first row, or of a weight, or of either's gradient."""
        if (value, gradient) not in self._starts:
            if gradient:
                self.sum_places.append((value.attr, self.sums_size + tables.places(value.shape)))
                self._starts[value, True] = f"sums + {self.sums_size}"
                self.sums_size += aligned(value.width)
            else:
                self._starts[value, False] = f"weights + {self.packer.add(value.attr)}"
        return self._starts[value, gradient]

    def row(self, source: Access) -> str:
        """Where the value of an access starts at step `t`, for the group `g0`, `g1` and so on."""
        groups = [f"g{axis} * {step}" for axis, step in enumerate(source.group_strides) if step]
        step = "" if source.value.op == "weight" else f"t * {stride(source.value.width)}"
        return plus(self.start(source.value, source.gradient), *groups, step)

    def accumulates(self, value: Node) -> bool:
        """Whether parts of the value's gradient must be added, as some of them meet."""
        return value.op == "weight" or tables.coverage(self._writers[value], value.width)[0]

    def starts_at_zero(self, stream: Node) -> bool:
        """Whether the stream's gradient must be cleared for each chunk."""
        return any(tables.coverage(self._writers[stream], stream.width))


def _results(stage: Product | Stage) -> list[Node]:
    return (
        [stage.result] if isinstance(stage, Product) else [target.value for target, _ in stage.forward.writes]
    )
