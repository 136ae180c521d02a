"""The kernel for narrow cells: a program for each sample, with all weights in registers.

Programs share nothing, so none waits for another, and products are plain float32. Weights beyond the
registers spill to the first-level cache.

Every tensor has one element a thread, with a column repeated over neighbouring threads, and operands pass
between threads through `work`. Triton then has no layouts to convert, which would cost more than the step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from longlag.engine.gpu.writer import Writer, power_of_two
from longlag.engine.graph import ZERO, Indices, Node, terms
from longlag.engine.plan import aligned

# Memory takes several steps to answer.
_PREFETCH_STEPS = 8


@dataclass(frozen=True)
class Rows:
    warps: int
    samples: ClassVar[int] = 1


@dataclass
class _Group:
    """Products of one width and the same operands. `lanes` threads share the sums of `outputs` columns."""

    nodes: list[Node]
    start: int
    lanes: int
    outputs: int
    chunks: list[int]


class RowsWriter(Writer[Rows]):
    def size(self, width: int) -> int:
        return max(32 * self.layout.warps, power_of_two(width))

    def repeats(self, width: int) -> int:
        """The threads that hold each column."""
        return self.size(width) // power_of_two(width)

    def columns(self, width: int) -> tuple[str, str | None]:
        if width == 1:
            return "tl.arange(0, 1)", None
        mask = f"(c{width} < {width})" if width < power_of_two(width) else None
        return f"tl.arange(0, {self.size(width)}) // {self.repeats(width)}", mask

    def owns(self, width: int) -> str | None:
        first = f"(tl.arange(0, {self.size(width)}) % {self.repeats(width)} == 0)"
        return None if width == 1 else " & ".join(filter(None, [first, self.columns(width)[1]]))

    def shape(self, width: int) -> str:
        return f"({1 if width == 1 else self.size(width)},)"

    def write_samples(self) -> None:
        self._homes: dict[tuple[int, Node], int] = {}
        self._groups = {id(stage.mixed): self._load_matrices(stage.mixed) for stage in self.stages}
        self.write("b, length = tl.program_id(0).to(tl.int64), time")
        with self.write.block("if lengths is not None"):
            self.write("length = tl.load(lengths + b).to(tl.int32)")
        # Products read past their operands, where the weights are zero, so `work` must be finite.
        total, threads = 2 * self.work_width, 32 * self.layout.warps
        with self.write.block(f"for start in range(0, {total}, {threads})"):
            self.write(f"blank = start + tl.arange(0, {threads})")
            self.write(f"tl.store(work + b * {total} + blank, 0.0, blank < {total})")
        self.write("tl.debug_barrier()", "steps = length")
        self.write_sequence()

    def write_lookahead(self) -> None:
        super().write_lookahead()
        far = f"u {'-' if self.backward else '+'} {_PREFETCH_STEPS}"
        self.write(f"far = tl.minimum(tl.maximum({far}, 0), time - 1)")
        for node in self._streams:
            columns = f"tl.minimum(c{node.width}, {node.width - 1})"
            self.write(f"fn.prefetch({self.stream_place(node, 'far')} + {columns})")

    def write_mixed(self, nodes: Sequence[Node]) -> None:
        write, groups = self.write, self._groups[id(nodes)]
        for (stage, arg), home in self._homes.items():
            if stage == id(nodes):
                with write.block(self.guard(arg)):
                    write(f"tl.store(half + {home} + c{arg.width}, {self.name(arg)}, {self.owns(arg.width)})")
        if any(group.chunks for group in groups):
            write("tl.debug_barrier()")
        for group in groups:
            with write.block(self.guard(group.nodes[0])):
                self._write_products(group)
        for node in nodes:
            if node.op != "product":
                with write.block(self.guard(node)):
                    write(self.reduction(node))

    def _load_matrices(self, nodes: Sequence[Node]) -> list[_Group]:
        """Lay out a stage's operands and load its weights, as `[thread, chunk, 4]` for each output."""
        members: dict[tuple[bool, int, tuple[Node, ...]], list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op == "product":
                wide = sorted({arg for arg in node.args if arg.width > 1}, key=lambda arg: arg.serial)
                members[node in self.optional, node.width, tuple(wide)].append(node)
        groups, end = [], self.work_width
        for (_, width, operands), products in members.items():
            for arg in operands:
                if (id(nodes), arg) not in self._homes:
                    self._homes[id(nodes), arg], end = end, end + aligned(arg.width, 4)
            homes = {arg: self._homes[id(nodes), arg] for arg in operands}
            start = min(homes.values(), default=0)
            depth = max((home + arg.width for arg, home in homes.items()), default=0) - start
            outputs = self._outputs(width, depth, len(products))
            lanes = self.repeats(width) * outputs
            count = -(-depth // (4 * lanes))
            chunks = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
            groups.append(group := _Group(products, start, lanes, outputs, chunks))
            self.work_width = aligned(max(self.work_width, end, start + 4 * lanes * count))
            for node in products:
                with self.write.block(self.guard(node)):
                    self._load_product(node, group, homes)
        return groups

    def _outputs(self, width: int, depth: int, products: int) -> int:
        """More outputs a thread mean fewer operands to read, but more sums to pass between threads."""
        repeats = self.repeats(width)
        choices = [n for n in (1, 2, 4, 8) if n == 1 or n <= 32 // repeats]
        return min(
            choices, key=lambda n: depth / (repeats * n) + 2 * products * n * ((repeats * n).bit_length() - 1)
        )

    def _load_product(self, node: Node, group: _Group, homes: dict[Node, int]) -> None:
        size, name = self.size(node.width), self.name(node)
        blank = np.full((4 * group.lanes * sum(group.chunks), power_of_two(node.width)), ZERO, np.int32)
        # An operand that meets two matrices needs a second layer of weights.
        layers: list[Indices] = []
        for index, (arg, matrix) in enumerate(terms(node)):
            if arg.width == 1:
                self.write(f"{name}_b{index} = {self.vector(matrix[0])}")
                continue
            layer = node.args[:index].count(arg)
            layers += [blank.copy()] * (layer == len(layers))
            layers[layer][homes[arg] - group.start :][: arg.width, : node.width] = matrix
        for layer, matrix in enumerate(layers):
            # [chunk, lane, 4, column group, output] to [output, chunk, column group, lane, 4]
            packed = matrix.reshape(sum(group.chunks), group.lanes, 4, -1, group.outputs)
            for output, block in enumerate(packed.transpose(4, 0, 3, 1, 2)):
                start = self.weights.add(block)
                for chunk in group.chunks:
                    place = f"weights + {start} + fn.quads({size}, {size}, {chunk})"
                    self.write(f"{name}_w{layer}_{output}_{chunk} = tl.load({place})")
                    start += 4 * size * chunk

    def _write_products(self, group: _Group) -> None:
        width, start, operand = group.nodes[0].width, group.start, f"{self.name(group.nodes[0])}_operand"
        for chunk in group.chunks:
            place = f"half + {start} + fn.quads({self.size(width)}, {group.lanes}, {chunk})"
            self.write(f"{operand}{chunk} = tl.load({place})")
            start += 4 * group.lanes * chunk
        for node in group.nodes:
            name = self.name(node)
            layers = max((node.args.count(arg) for arg in node.args if arg.width > 1), default=0)
            for output in range(group.outputs if layers else 0):
                parts = [
                    f"tl.sum({name}_w{layer}_{output}_{chunk} * {operand}{chunk}, 1)"
                    for layer in range(layers)
                    for chunk in group.chunks
                ]
                own = f"tl.sum({' + '.join(parts)}, 1)"
                total = f"fn.lane_sum({own}, {group.lanes})"
                if width == 1:
                    total = f"tl.sum({own}, 0, keep_dims=True)"
                if output:
                    total = f"tl.where(c{width} % {group.outputs} == {output}, {total}, {name})"
                self.write(f"{name} = {total}")
            scalars = [f"{name}_b{k} * {self.name(arg)}" for k, arg in enumerate(node.args) if arg.width == 1]
            if scalars:
                self.write(f"{name} {'+=' if layers else '='} {' + '.join(scalars)}")
