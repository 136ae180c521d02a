"""The kernel for narrow cells: a program for each sample, with the weights in registers.

Programs share nothing, so none waits for another, and products are plain float32. Operands pass between
threads through shared memory. It has two halves, used in turn, so that one barrier a stage is enough: a fast
thread never overwrites what a slow one still reads.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longlag.engine.emit.text import Source
from longlag.engine.emit.weights import Packer
from longlag.engine.gpu.rows.segments import Segment, segments
from longlag.engine.gpu.rows.writer import SHARED_BYTES, Writer, balanced
from longlag.engine.graph import Node, Unsupported, aligned
from longlag.engine.plan.rows.plan import Plan

# A thread that adds to fewer sums than this waits for each addition.
_CHAINS = 4


@dataclass(frozen=True)
class Narrow:
    warps: int

    def slots(self, width: int) -> int:
        return -(-width // (32 * self.warps))

    def repeats(self, width: int) -> int:
        """How many neighbouring threads hold each column."""
        return min(32, 1 << max(0, (32 * self.warps // width).bit_length() - 1))

    def groups(self, nodes: Sequence[Node]) -> list["Group"]:
        by_width: dict[int, list[Segment]] = defaultdict(list)
        for segment in segments(nodes):
            by_width[segment.width].append(segment)
        found = []
        for width, members in by_width.items():
            choices = [n for n in (1, 2, 4, 8) if n * self.repeats(width) <= 32]
            found.append(min((Group(self, members, n) for n in choices), key=Group.cycles))
        return found


@dataclass(frozen=True)
class Group:
    """Products of one width. `lanes` neighbours split the rows, and each sums for `outputs` columns.

    More outputs mean fewer operands to read, but more sums to pass between threads.
    """

    layout: Narrow
    segments: list[Segment]
    outputs: int

    @property
    def width(self) -> int:
        return self.segments[0].width

    @property
    def products(self) -> list[Node]:
        return list(dict.fromkeys(node for segment in self.segments for node in segment.matrices))

    @property
    def lanes(self) -> int:
        return self.outputs * self.layout.repeats(self.width)

    def chunks(self, segment: Segment) -> int:
        """How many times a thread reads four rows."""
        return -(-len(segment.operands) * segment.depth // (4 * self.lanes))

    def weights(self) -> int:
        """How many a thread has."""
        quads = sum(self.chunks(segment) * len(segment.matrices) for segment in self.segments)
        return 4 * quads * self.outputs * self.layout.slots(self.width)

    def cycles(self) -> float:
        warps, levels = self.layout.warps, self.layout.repeats(self.width).bit_length() - 1
        shuffles = len(self.products) * self.layout.slots(self.width) * (self.outputs - 1 + levels)
        reads = sum(map(self.chunks, self.segments))
        issue = (self.weights() + 2 * shuffles) * max(1, warps / 4)
        return issue + warps * (2 * reads + shuffles) + 25 * (levels + (self.outputs > 1))


class NarrowWriter(Writer):
    ragged, spare = False, 50

    def __init__(self, layout: Narrow, plan: Plan, backward: bool, write: Source, weights: Packer) -> None:
        self.layout = layout
        super().__init__(plan, backward, layout.warps, write, weights)
        self._groups = [layout.groups(stage.mixed) for stage in self.stages]
        self._homes: dict[Segment | Node, int] = {}
        self._quads: dict[tuple[Segment, Node, int, int, int], str] = {}
        self._half = 0
        for stage, groups in enumerate(self._groups):
            sizes: dict[Segment | Node, int] = dict.fromkeys(self.reductions(stage), 4 * layout.warps)
            sizes |= {s: 16 * group.lanes * group.chunks(s) for group in groups for s in group.segments}
            for owner, size in sizes.items():
                self._homes[owner], self._half = self._half, self._half + aligned(size)
        if 2 * self._half > SHARED_BYTES:
            raise Unsupported("its operands do not fit a GPU's shared memory")

    def slots(self, width: int) -> int:
        return self.layout.slots(width)

    def stride(self, width: int) -> int:
        return self.threads

    def columns(self, width: int, slot: int) -> tuple[str, str, str]:
        if width == 1:
            return "thread * 0", "thread >= 0", "thread == 0"
        repeats = self.layout.repeats(width)
        column = f"thread // {repeats} + {slot * self.threads}"
        return column, f"c{width}_{slot} < {width}", f"in{width}_{slot} & (thread % {repeats} == 0)"

    def thread_weights(self) -> int:
        return sum(group.weights() for groups in self._groups for group in groups)

    def write_threads(self) -> None:
        self.write("own_weights = weights + 4 * thread")

    def write_samples(self) -> None:
        write, total = self.write, 2 * self._half
        for group in (group for groups in self._groups for group in groups):
            self._load_matrices(group)
        write("b, length = tl.program_id(0).to(tl.int64), time")
        with write.block("if language.given(lengths)"):
            write("length = tl.load(lengths + b).to(tl.int32)")
        write(f"steps, shared = length, ptx.shared_memory({max(16, total)})")
        # Products read past their operands, where the weights are zero, so what lies there must be finite.
        for start in range(0, total, 4 * self.threads):
            write(f"ptx.put(shared + 4 * thread, {start}, zero, 4 * thread < {total - start})")
        write("tl.debug_barrier()")
        self.write_sequence()

    def write_send(self, stage: int) -> None:
        write = self.write
        write(f"half = shared + i % 2 * {self._half}")
        for segment in (segment for group in self._groups[stage] for segment in group.segments):
            for index, arg in enumerate(segment.operands):
                for slot in range(self.slots(arg.width)):
                    offset = self._homes[segment] + 4 * (index * arg.width + slot * self.threads)
                    value, mask = self.name(arg, slot), f"own{arg.width}_{slot}"
                    write(f"ptx.put(half + 4 * c{arg.width}_0, {offset}, {value}, {mask})")
        for node in self.reductions(stage):
            self.write_reduction(node, self.owned_parts(node), 32)
            write(
                f"ptx.put(half + thread // 32 * 4, {self._homes[node]}, {self.name(node)}, thread % 32 == 0)"
            )

    def write_receive(self, stage: int) -> dict[Node, list[list[str]]]:
        warps = self.layout.warps
        for node in self.reductions(stage):
            name, home = self.name(node), self._homes[node]
            self.write(*(f"{name}_{k} = ptx.get4(half + c1_0, {home + 4 * k})" for k in range(0, warps, 4)))
            self.write_reduction(node, [f"{name}_{k // 4 * 4}[{k % 4}]" for k in range(warps)], 1)
        return {node: slots for group in self._groups[stage] for node, slots in self._multiply(group).items()}

    def _load_matrices(self, group: Group) -> None:
        """A thread's output j is its own column xor j, so that one shuffle delivers it."""
        thread, repeats = np.arange(self.threads), self.layout.repeats(group.width)
        slots, rows = self.slots(group.width), 4 * (thread % group.lanes)[:, None] + np.arange(4)
        for segment in group.segments:
            chunks = group.chunks(segment)
            for node in segment.matrices:
                matrix = segment.stacked(node, segment.depth, 4 * group.lanes * chunks, slots * self.threads)
                for chunk, slot, output in np.ndindex(chunks, slots, group.outputs):
                    columns = (thread // repeats ^ output) + slot * self.threads
                    quad = matrix[rows + 4 * group.lanes * chunk, columns[:, None]]
                    self._quads[segment, node, chunk, slot, output] = self.load_quad(quad)

    def _multiply(self, group: Group) -> dict[Node, list[list[str]]]:
        write, slots, repeats = self.write, self.slots(group.width), self.layout.repeats(group.width)
        chains = -(-_CHAINS // (len(group.products) * slots * group.outputs))
        sums: dict[tuple[Node, int, int], list[str]] = defaultdict(list)
        for segment in group.segments:
            for chunk in range(group.chunks(segment)):
                offset = self._homes[segment] + 16 * group.lanes * chunk
                write(f"x = ptx.get4(half + thread % {group.lanes} * 16, {offset})")
                for node in segment.matrices:
                    for slot, output in np.ndindex(slots, group.outputs):
                        name = f"{self.name(node, slot)}_sum{output}_{chunk % chains}"
                        quad, started = (
                            self._quads[segment, node, chunk, slot, output],
                            sums[node, slot, output],
                        )
                        write(f"{name} = language.dot4({quad}, x, {name if name in started else 'zero'})")
                        started += [name] * (name not in started)
        for node in group.products:
            for slot in range(slots):
                own, *others = (" + ".join(sums[node, slot, output]) for output in range(group.outputs))
                parts = [own, *(f"ptx.shuffle({part}, {repeats * k})" for k, part in enumerate(others, 1))]
                name = self.name(node, slot)
                write(f"{name} = {balanced(parts)}")
                write(*(f"{name} += ptx.shuffle({name}, {1 << k})" for k in range(repeats.bit_length() - 1)))
        return {node: [[self.name(node, slot)] for slot in range(slots)] for node in group.products}
