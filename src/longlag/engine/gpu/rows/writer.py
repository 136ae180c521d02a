"""Writes a plan as a Triton time loop. A subclass says how samples and columns are dealt to threads.

Every tensor has one element a thread, so Triton has no layouts to convert, which would cost more than the
step. A thread works on one sample. Where it has several columns of a row, each is a variable, or slot.
"""

import bisect
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from longlag.engine.emit.text import Source
from longlag.engine.emit.weights import Packer
from longlag.engine.gpu.rows.streams import ARGUMENTS, Streams
from longlag.engine.gpu.source import elementwise, number
from longlag.engine.graph import REDUCTIONS, Indices, Node, ancestors, terms
from longlag.engine.plan.rows.nodes import ONE
from longlag.engine.plan.rows.plan import Plan
from longlag.engine.plan.rows.schedule import Stage, schedule

# What a kernel can declare on any card, less some for Triton.
SHARED_BYTES = 47 * 1024
IDENTITY = {"sum": "0.0", "max": "-float('inf')"}
# These lie on the way from one step to the next in most cells, and `language` has shorter code for them.
_GATES = ("sigmoid", "tanh")


def balanced(addends: Sequence[str]) -> str:
    """A sum whose additions wait for each other as little as they can."""
    half = len(addends) // 2
    return f"({balanced(addends[:half])} + {balanced(addends[half:])})" if half else addends[0]


class Writer(ABC):
    """One direction's kernel. Each stage sends its operands, meets the other threads, and receives."""

    ragged: ClassVar[bool]
    """Whether a program's samples can differ in length."""
    spare: ClassVar[int]
    """The registers that a thread needs for other things than weights and the step's values."""

    def __init__(self, plan: Plan, backward: bool, warps: int, write: Source, weights: Packer) -> None:
        self.plan, self.backward, self.write, self.weights = plan, backward, write, weights
        self.threads = 32 * warps
        self.step = plan.backward if backward else plan.forward
        self.stages = self.scheduled()
        self.nodes = ancestors([*self.step.roots(), ONE])
        self.work_floats = 0
        """The global memory that the programs of one tile of samples talk through."""
        self.launches = 0
        """For each step, after the first launch."""
        self.quads: list[slice] = []
        """Where the matrices lie among the weights."""
        self._numbers = {node: index for index, node in enumerate(self.nodes)}
        self.streams = Streams(self)

    @abstractmethod
    def slots(self, width: int) -> int: ...

    @abstractmethod
    def stride(self, width: int) -> int:
        """How many columns lie between a thread's slots."""

    @abstractmethod
    def columns(self, width: int, slot: int) -> tuple[str, str, str]:
        """Source for a slot's column, for whether it exists, and for whether this thread stores it."""

    @abstractmethod
    def write_samples(self) -> None:
        """Load the matrices, define `b`, `length` and `steps`, and write the steps."""

    @abstractmethod
    def write_send(self, stage: int) -> None: ...

    @abstractmethod
    def write_receive(self, stage: int) -> dict[Node, list[list[str]]]:
        """Define the stage's reductions, and give the addends of each slot of its products."""

    def scheduled(self) -> list[Stage]:
        return schedule(self.step)

    def write_kernel(self) -> None:
        write = self.write
        parts = "".join(f", {end}{k}" for end in ("start", "end") for k in range(len(self.plan.state_widths)))
        write("", "", "@triton.jit")
        with write.block(
            f"def {'backward' if self.backward else 'forward'}({', '.join(ARGUMENTS)}{parts}, launch)"
        ):
            write(f"thread, zero = tl.arange(0, {self.threads}), tl.full(({self.threads},), 0.0, tl.float32)")
            self.write_threads()
            for width in sorted({node.width for node in self.nodes}):
                for slot in range(self.slots(width)):
                    for name, value in zip(("c", "in", "own"), self.columns(width, slot), strict=True):
                        write(f"{name}{width}_{slot} = {value}")
            for node in self.nodes:
                self._write_constants(node)
            self.write_samples()

    @abstractmethod
    def write_threads(self) -> None:
        """Define what `columns` uses, and `own_weights`, which `load_quad` reads from."""

    def write_sequence(self) -> None:
        """The sample `b`, from its first state to its last, in one loop."""
        write, streams = self.write, self.streams
        self.write_first_state()
        streams.write_start()
        with write.block("for i in range(steps)"):
            self.write_step_start()
            # Traffic with global memory follows a barrier, where it is out of the way of the next operands.
            unstored = self.write_stage(0)
            for stage in range(1, len(self.stages)):
                self.write_send(stage)
                write("tl.debug_barrier()")
                if stage == 1:
                    streams.write_lookahead()
                streams.write_stores(unstored)
                unstored = self.write_stage(stage)
            if len(self.stages) == 1:
                streams.write_lookahead()
            streams.write_stores(unstored)
            self.write_new_state()
        self.write_last_state()

    def write_first_state(self) -> None:
        for name, node, slot, place in self.state():
            mask = f"language.given(start{place.split()[0]}) & (b < batch) & in{node.width}_{slot}"
            self.write(f"{name} = tl.load(start{place}, {mask}, 0.0)")

    def write_step_start(self) -> None:
        self.streams.write_step_start()
        for node in (node for node in self.nodes if node.op == ("d_state" if self.backward else "state")):
            self.write(*(f"{self.name(node, k)} = s{node.attr}_{k}" for k in range(self.slots(node.width))))

    def write_stage(self, index: int) -> list[Node]:
        """Compute a stage whose operands were sent, and give its nodes. The first has the leaves."""
        stage = self.stages[index]
        if index:
            self._write_products(stage.mixed, self.write_receive(index))
        for node in stage.elementwise:
            self._write_elementwise(node)
        return [
            *(stage.mixed if index else (node for node in self.nodes if not node.args)),
            *stage.elementwise,
        ]

    def write_new_state(self) -> None:
        for name, node, slot, _ in self.state():
            new = self.name(node, slot)
            self.write(f"{name} = tl.where(live, {new}, {name})" if self.ragged else f"{name} = {new}")

    def write_last_state(self) -> None:
        for name, node, slot, place in self.state():
            self.write(f"tl.store(end{place}, {name}, (b < batch) & own{node.width}_{slot})")

    def state(self) -> Iterator[tuple[str, Node, int, str]]:
        """Each slot of the state: its name, its next value, and its part's number plus its place there."""
        widths = self.plan.state_widths
        for at, node in self.step.carried:
            part = bisect.bisect(list(itertools.accumulate(widths)), at)
            for slot in range(self.slots(node.width)):
                place = f"{part} + b * {widths[part]} + {at - sum(widths[:part])} + c{node.width}_{slot}"
                yield f"s{at}_{slot}", node, slot, place

    def name(self, node: Node, slot: int = 0) -> str:
        return f"v{self._numbers[node]}_{slot}"

    def reductions(self, stage: int) -> list[Node]:
        return [node for node in self.stages[stage].mixed if node.op in REDUCTIONS]

    def write_reduction(self, node: Node, parts: Sequence[str], lanes: int) -> None:
        """Reduce a thread's parts, then those of `lanes` neighbours."""
        name, function = self.name(node), "language.add" if node.op == "sum" else "fn.maximum"
        self.write(f"{name} = {parts[0]}", *(f"{name} = {function}({name}, {part})" for part in parts[1:]))
        for level in range(lanes.bit_length() - 1):
            self.write(f"{name} = {function}({name}, ptx.shuffle({name}, {1 << level}))")

    def owned_parts(self, node: Node) -> list[str]:
        """What this thread contributes to a reduction."""
        (arg,) = node.args
        return [
            f"tl.where(own{arg.width}_{slot}, {self.name(arg, slot)}, {IDENTITY[node.op]})"
            for slot in range(self.slots(arg.width))
        ]

    def load_quad(self, indices: Indices) -> str:
        """Source for four weights a thread, from their indices, `[program, thread, 4]`.

        What the registers cannot hold comes from the cache at every step, spread out among the rest.
        """
        start = self.weights.add(indices)
        self.quads.append(slice(start, start + indices.size))
        loaded, count = f"ptx.load4(own_weights, {4 * start}, True)", len(self.quads)
        if count * self._streamed % self.thread_weights() < self._streamed:
            return loaded
        self.write(f"w{count} = {loaded}")
        return f"w{count}"

    @abstractmethod
    def thread_weights(self) -> int:
        """How many weights of matrices each thread reads."""

    @functools.cached_property
    def _streamed(self) -> int:
        return max(0, self.thread_weights() - max(0, self.registers()))

    def registers(self) -> int:
        """How many weights a thread can keep."""
        kept = [*self.streams.loaded * 2, *(node for _, node in self.step.carried)]
        kept += [node for node in self.nodes if node.op in ("weight", "product")] * 2
        return min(255, 65536 // self.threads) - self.spare - sum(self.slots(node.width) for node in kept)

    def _write_constants(self, node: Node) -> None:
        vectors = {"": node.attr} if node.op == "weight" else {}
        if node.op == "product":
            vectors = {f"_b{k}": matrix[0] for k, (arg, matrix) in enumerate(terms(node)) if arg.width == 1}
        starts = {suffix: self.weights.add(vector) for suffix, vector in vectors.items()}
        for slot in range(self.slots(node.width)):
            name, columns = self.name(node, slot), f"c{node.width}_{slot}, in{node.width}_{slot}"
            self.write(*(f"{name}{k} = tl.load(weights + {at} + {columns}, 0.0)" for k, at in starts.items()))
            if node.op in ("literal", "one"):
                value = number(1.0 if node.op == "one" else node.attr)
                self.write(f"{name} = tl.full(zero.shape, {value}, tl.float32)")

    def _write_products(self, nodes: Sequence[Node], addends: dict[Node, list[list[str]]]) -> None:
        for node in (node for node in nodes if node.op == "product"):
            for slot in range(self.slots(node.width)):
                name = self.name(node, slot)
                scaled = [f"{name}_b{k} * {self.name(a)}" for k, a in enumerate(node.args) if a.width == 1]
                self.write(f"{name} = {balanced(scaled + (addends[node][slot] if node in addends else []))}")

    def _write_elementwise(self, node: Node) -> None:
        for slot in range(self.slots(node.width)):
            if node.op == "spread":
                value = self.name(node.args[0])
            elif node.op in _GATES:
                value = f"language.{node.op}({self.name(node.args[0], slot)})"
            else:
                value = elementwise(node.op, [self.name(arg, slot) for arg in node.args])
            self.write(f"{self.name(node, slot)} = {value}")
