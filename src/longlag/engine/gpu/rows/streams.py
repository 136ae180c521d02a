"""Writes a GPU kernel's loads and stores along time. Every array is `[batch, time, columns]`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from longlag.engine.emit.text import Source
from longlag.engine.graph import Node
from longlag.engine.plan.rows.plan import Pass, Plan

# `source` is the input, or backward the output's gradient; `result` the output, or the input's gradient.
# `inputs` is the input where the tape leaves it out. A missing array is a null pointer, so that one compiled
# kernel serves every call.
ARGUMENTS = {
    **dict.fromkeys(("source", "result", "tape", "kept", "inputs", "weights"), "*fp32"),
    "lengths": "*i64",
    "work": "*fp32",
    "source_batch": "i64",
    "source_time": "i64",
    "batch": "i32",
    "time": "i32",
}
# Memory takes several steps to answer.
_PREFETCH_STEPS = 8


class Loop(Protocol):
    plan: Plan
    step: Pass
    backward: bool
    nodes: list[Node]
    write: Source

    def name(self, node: Node, slot: int) -> str: ...

    def slots(self, width: int) -> int: ...

    def stride(self, width: int) -> int: ...


class Streams:
    """A thread has a pointer into each array for each width, which moves a step at a time."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._write = loop, loop.write
        self._loads = {node: place for node in loop.nodes if (place := self._source(node))}
        self.loaded = list(self._loads)
        self._stores: dict[Node, list[tuple[str, int]]] = defaultdict(list)
        for array, placed in (
            ("kept" if loop.backward else "tape", loop.step.kept),
            ("result", loop.step.emitted),
        ):
            for column, node in placed:
                self._stores[node].append((array, column))
        for node in [] if loop.backward else loop.nodes:
            if (taped := self._taped(node)) is not None:
                self._stores[node].append(("tape", taped))
        self._read = sorted({(array, node.width) for node, (array, _) in self._loads.items()})
        self._written = sorted({(a, node.width) for node, places in self._stores.items() for a, _ in places})

    def write_start(self, done: str = "steps * 0") -> None:
        """Point at the last of the steps that are `done`, and load the next."""
        self._write(f"u = steps - ({done})" if self._loop.backward else f"u = {done} - 1")
        for array, width in (*self._read, *self._written):
            sample = "b * source_batch" if array == "source" else f"b * time * {self._pitch(array)}"
            step = f"u.to(tl.int64) * {self._pitch(array)}"
            self._write(f"{array}{width} = {array} + {sample} + {step} + c{width}_0")
        self.write_lookahead()

    def write_step_start(self) -> None:
        loop = self._loop
        self._write("live = u < length")
        for node in self._loads:
            names = [loop.name(node, slot) for slot in range(loop.slots(node.width))]
            self._write(*(f"{name} = {name}_ahead" for name in names))
        self._advance(self._written)

    def write_lookahead(self) -> None:
        """Load step `u` a step early, so that the latency is hidden, and start fetching a later one."""
        loop, sign = self._loop, "-" if self._loop.backward else "+"
        self._write(f"u {sign}= 1", f"far = u {sign} {_PREFETCH_STEPS}")
        self._write("soon, later = (u >= 0) & (u < length), (far >= 0) & (far < length)")
        self._advance(self._read)
        for node, (array, column) in self._loads.items():
            for slot in range(loop.slots(node.width)):
                offset, inside = column + slot * loop.stride(node.width), f"in{node.width}_{slot}"
                pointer, ahead = f"{array}{node.width}", f"{sign} {_PREFETCH_STEPS} * {self._pitch(array)}"
                self._write(
                    f"{loop.name(node, slot)}_ahead = tl.load({pointer} + {offset}, soon & {inside}, 0.0)",
                    f"ptx.prefetch({pointer} {ahead} + {offset}, later & {inside})",
                )

    def write_stores(self, nodes: Sequence[Node]) -> None:
        loop = self._loop
        for node in nodes:
            for array, column in self._stores.get(node, []):
                wanted = "live & language.given(tape)" if array == "tape" else "live"
                for slot in range(loop.slots(node.width)):
                    place = f"{array}{node.width} + {column + slot * loop.stride(node.width)}"
                    self._write(
                        f"tl.store({place}, {loop.name(node, slot)}, {wanted} & own{node.width}_{slot})"
                    )

    def _advance(self, pointers: Sequence[tuple[str, int]]) -> None:
        sign = "-" if self._loop.backward else "+"
        self._write(*(f"{array}{width} {sign}= {self._pitch(array)}" for array, width in pointers))

    def _pitch(self, array: str) -> int | str:
        plan = self._loop.plan
        pitches: dict[str, int | str] = {
            "source": "source_time",
            "result": plan.input_width if self._loop.backward else plan.output_width,
            "inputs": plan.input_width,
            "tape": plan.tape_width,
            "kept": plan.kept_width,
        }
        return pitches[array]

    def _taped(self, node: Node) -> int | None:
        """A leaf's column on the tape."""
        plan = self._loop.plan
        if node.op == "one":
            return plan.state_at - 1
        if node.op == "state":
            return int(plan.state_at + node.attr)
        return int(plan.input_at + node.attr) if node.op == "input" and plan.input_at >= 0 else None

    def _source(self, node: Node) -> tuple[str, int] | None:
        """The array and column of a leaf that is loaded at each step."""
        if node.op == "d_output" or (node.op == "input" and not self._loop.backward):
            return "source", node.attr
        if node.op == "saved":
            return "tape", node.attr
        if self._loop.backward and node.op in ("input", "state"):
            column = self._taped(node)
            return ("inputs", node.attr) if column is None else ("tape", column)
        return None
