"""The kernel for narrow cells: a program for each sample, with all weights in registers.

Programs share nothing, so none waits for another, and products are plain float32. Weights beyond the
registers spill to the first-level cache.

Every tensor has one element a thread, with a column repeated over neighbouring threads, and operands pass
between threads through `work`. Triton then has no layouts to convert, which would cost more than the step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longlag.engine.gpu.writer import Writer, power_of_two
from longlag.engine.graph import ZERO, Indices, Node, terms
from longlag.engine.plan import aligned

# Memory takes several steps to answer.
_PREFETCH_STEPS = 8


@dataclass(frozen=True)
class Rows:
    warps: int
    prefetch: bool = True
    shared: bool = False
    most_outputs: int = 8


@dataclass
class _Group:
    """Products of one width and the same operands. `lanes` threads share the sums of `outputs` columns."""

    nodes: list[Node]
    start: int
    lanes: int
    outputs: int
    chunks: list[int]


class RowsWriter(Writer):
    layout: Rows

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
        self.write("b, length, turn = tl.program_id(0).to(tl.int64), time, 0")
        with self.write.block("if lengths is not None"):
            self.write("length = tl.load(lengths + b).to(tl.int32)")
        self.write("steps = length")
        # Products read past their operands, where the weights are zero.
        total = 2 * self.work_width
        if total and self.layout.shared:
            self.write(f"fn.declare({4 * total})")
        for start in range(0, total, 32 * self.layout.warps):
            index = f"({start} + tl.arange(0, {32 * self.layout.warps}))"
            self.write(
                f"fn.put({self._base()} + {index}, tl.zeros(({32 * self.layout.warps},), tl.float32), {index} < {total}, {self.layout.shared})"
            )
        self.write("tl.debug_barrier()")
        self.write_sequence()

    def _base(self) -> str:
        return "0" if self.layout.shared else f"work + b * {2 * self.work_width}"

    def write_lookahead(self) -> None:
        super().write_lookahead()
        far = (
            f"tl.maximum(u - {_PREFETCH_STEPS}, 0)"
            if self.backward
            else f"tl.minimum(u + {_PREFETCH_STEPS}, time - 1)"
        )
        for node in self._streams if self.layout.prefetch else []:
            columns = f"tl.minimum(c{node.width}, {node.width - 1})"
            self.write(f"fn.prefetch({self.stream_place(node, far)} + {columns}, INTERPRETED)")

    def write_mixed(self, nodes: Sequence[Node], first: bool) -> None:
        write, groups = self.write, self._groups[id(nodes)]
        if first:
            write(f"half, turn = {self._base()} + turn * {self.work_width}, 1 - turn")
        for (stage, arg), home in self._homes.items():
            if stage == id(nodes):
                with write.block(self.guard(arg)):
                    write(
                        f"fn.put(half + {home} + c{arg.width}, {self.name(arg)}, {self.owns(arg.width)}, {self.layout.shared})"
                    )
        if any(group.chunks for group in groups):
            write("tl.debug_barrier()")
        for group in groups:
            with write.block(self.guard(group.nodes[0])):
                self._write_products(group)
        for node in nodes:
            if node.op != "product":
                (arg,) = node.args
                with write.block(self.guard(node)):
                    write(
                        f"{self.name(node)} = fn.row_{node.op}({self.name(arg)}, {self.owns(arg.width) or 'c1 == 0'})"
                    )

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
        choices = [n for n in (1, 2, 4, 8) if n == 1 or n <= min(32 // repeats, self.layout.most_outputs)]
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
            packed = matrix.reshape(sum(group.chunks), group.lanes, 4, -1, group.outputs).transpose(
                4, 0, 3, 1, 2
            )
            for output, block in enumerate(packed):
                start = self.weights.add(block)
                for chunk in group.chunks:
                    self.write(
                        f"{name}_w{layer}_{output}_{chunk} = tl.load(weights + {start} + fn.quads({size}, {size}, {chunk}))"
                    )
                    start += 4 * size * chunk

    def _write_products(self, group: _Group) -> None:
        width, start = group.nodes[0].width, group.start
        for chunk in group.chunks:
            self.write(
                f"a{self.name(group.nodes[0])}_{chunk} = fn.get(half + {start} + fn.quads({self.size(width)}, {group.lanes}, {chunk}), {self.layout.shared})"
            )
            start += 4 * group.lanes * chunk
        for node in group.nodes:
            name, total = self.name(node), None
            layers = max((node.args.count(arg) for arg in node.args if arg.width > 1), default=0)
            for output in range(group.outputs if layers else 0):
                parts = [
                    f"tl.sum({name}_w{layer}_{output}_{chunk} * a{self.name(group.nodes[0])}_{chunk}, 1)"
                    for layer in range(layers)
                    for chunk in group.chunks
                ]
                own = f"tl.sum({' + '.join(parts)}, 1)"
                shared = (
                    f"tl.sum({own}, 0, keep_dims=True)"
                    if width == 1
                    else f"fn.lane_sum({own}, {group.lanes})"
                )
                self.write(
                    f"{name} = "
                    + (
                        f"tl.where(c{width} % {group.outputs} == {output}, {shared}, {name})"
                        if output
                        else shared
                    )
                )
                total = name
            scalars = [
                f"{name}_b{index} * {self.name(arg)}" for index, arg in enumerate(node.args) if arg.width == 1
            ]
            if scalars:
                self.write(f"{name} = {' + '.join(filter(None, [total, *scalars]))}")
