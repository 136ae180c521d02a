"""The kernel for wide cells: a program owns a tile of samples and columns, and multiplies on tensor cores.

Programs that share samples hand each other their operands through `work` and meet at a counter before each
stage. `work` has two halves, used in turn, so that a fast program never overwrites what a slow one still
reads. Weights stream from the second-level cache, so no width is too large.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longlag.engine.gpu.writer import Writer, power_of_two
from longlag.engine.graph import ZERO, Indices, Node, terms
from longlag.engine.plan import aligned

COUNTERS = 32  # floats of `work` that each group's counter has to itself


@dataclass(frozen=True)
class Tiles:
    warps: int
    samples: int
    programs: int
    """How many programs share a sample's columns."""
    precision: str
    depth: int = 128
    stages: int = 3
    shared_floats: int = 24_000


class TilesWriter(Writer):
    layout: Tiles
    live = "live"

    def share(self, width: int) -> int:
        """Each program's columns of a row. All of them hold a single column."""
        return 1 if width == 1 else max(16, power_of_two(-(-width // self.layout.programs)))

    def columns(self, width: int) -> tuple[str, str | None]:
        share = self.share(width)
        own = f"tl.arange(0, {share})[None, :]"
        if width == 1:
            return own, None
        exact = share * self.layout.programs == width
        return f"tl.program_id(0) * {share} + {own}", None if exact else f"(c{width} < {width})"

    def owns(self, width: int) -> str | None:
        return "(tl.program_id(0) == 0)" if width == 1 else super().owns(width)

    def shape(self, width: int) -> str:
        return f"({self.layout.samples}, {self.share(width)})"

    def write_samples(self) -> None:
        write, samples = self.write, self.layout.samples
        for node in self.nodes:
            for index, (arg, matrix) in enumerate(terms(node) if node.op == "product" else []):
                if arg.width == 1:
                    write(f"{self.name(node)}_w{index} = {self.vector(matrix[0])}")
        width = "BACKWARD_WORK" if self.backward else "FORWARD_WORK"
        write(
            f"own = work + tl.program_id(1) * ({COUNTERS} + 2 * {samples} * {width})",
            "counter, arrivals, turn = own.to(tl.pointer_type(tl.int32)), 0, 0",
            f"rows = own + {COUNTERS} + tl.arange(0, {samples})[:, None] * {width}",
        )
        self._half = f"half = rows + turn * ({samples} * {width})"
        with write.block(
            f"for tile in range(tl.program_id(1), tl.cdiv(batch, {samples}), tl.num_programs(1))"
        ):
            write(f"b = (tile * {samples} + tl.arange(0, {samples})[:, None]).to(tl.int64)")
            write("length = tl.where(b < batch, time, 0)")
            with write.block("if lengths is not None"):
                write("length = tl.load(lengths + b, b < batch, 0).to(tl.int32)")
            write("steps = tl.max(length)")
            self.write_sequence()

    def looks_ahead_later(self) -> bool:
        return len(self.stages) > 1

    def write_mixed(self, nodes: Sequence[Node], first: bool) -> None:
        write, programs = self.write, self.layout.programs
        if first:
            write(self._half, "turn = 1 - turn")
        homes: dict[Node, int] = {}
        for node in sorted(nodes, key=lambda node: node in self.optional):
            with write.block(self.guard(node)):
                self._publish(node, homes)
        write(f"fn.arrive(counter, {programs})", f"arrivals += {programs}")
        if first:
            self.write_lookahead()  # not sooner, or arriving would wait for these loads
        write(f"fn.wait(counter, arrivals, {programs})")
        for optional in (False, True):
            chosen = [node for node in nodes if (node in self.optional) == optional]
            if chosen:
                with write.block(self.guard(chosen[0])):
                    self._write_products([node for node in chosen if node.op == "product"], homes)
                    for node in chosen:
                        if node.op != "product":
                            index = f"tl.arange(0, {max(2, power_of_two(programs))})[None, :]"
                            parts = f"tl.load(half + {homes[node]} + {index}, cache_modifier='.cg')"
                            write(f"{self.name(node)} = fn.row_{node.op}({parts}, {index} < {programs})")

    def _publish(self, node: Node, homes: dict[Node, int]) -> None:
        """Store this program's part of what the node needs: operands, or a partial sum or maximum."""
        if node.op != "product":
            (arg,) = node.args
            homes[node] = self._allocate(2 * self.layout.programs)
            inside = self.owns(1) if arg.width == 1 else f"c{arg.width} < {arg.width}"
            part = f"fn.row_{node.op}({self.name(arg)}, {inside})"
            self.write(f"tl.store(half + {homes[node]} + tl.program_id(0), {part})")
            return
        for arg in node.args:
            if arg.width > 1 and arg not in homes:
                # Products read whole chunks without a mask. What lies past the row stays zero.
                homes[arg] = self._allocate(
                    aligned(arg.width, min(self.layout.depth, power_of_two(arg.width)))
                )
                mask, value = (
                    self.columns(arg.width)[1],
                    f"fn.rounded({self.name(arg)}, '{self.layout.precision}')",
                )
                self.write(
                    f"tl.store(half + {homes[arg]} + c{arg.width}, {value}{f', {mask}' if mask else ''})"
                )

    def _write_products(self, products: Sequence[Node], homes: dict[Node, int]) -> None:
        """One loop for all operands of a width, with a sum for each term, so that the tensor cores stay busy."""
        write, samples = self.write, self.layout.samples
        by_width: dict[int, list[tuple[str, Node, Node, Indices]]] = defaultdict(list)
        parts = defaultdict(list)
        for node in products:
            for index, (arg, matrix) in enumerate(terms(node)):
                name = f"{self.name(node)}_w{index}"
                if arg.width == 1:
                    parts[node].append(f"{name} * {self.name(arg)}")
                else:
                    by_width[arg.width].append((name, node, arg, matrix))
                    parts[node].append(
                        f"fn.row_sum({name}, tl.arange(0, 16)[None, :] == 0)" if node.width == 1 else name
                    )
        for width, members in sorted(by_width.items()):
            operands = list(dict.fromkeys(arg for _, _, arg, _ in members))
            shares = [max(16, self.share(node.width)) for _, node, _, _ in members]
            chunk = max(16, min(self.layout.depth, power_of_two(width)))
            while (
                chunk > 16
                and self.layout.stages * chunk * (samples * len(operands) + sum(shares))
                > self.layout.shared_floats
            ):
                chunk //= 2
            depth = aligned(width, chunk)
            write(
                *(
                    f"{name} = tl.zeros(({samples}, {n}), tl.float32)"
                    for (name, *_), n in zip(members, shares, strict=True)
                )
            )
            with write.block(f"for k in tl.range(0, {depth}, {chunk}, num_stages={self.layout.stages})"):
                write(f"ks = k + tl.arange(0, {chunk})")
                for arg in operands:
                    write(
                        f"{self.name(arg)}_all = tl.load(half + {homes[arg]} + ks[None, :], cache_modifier='.cg')"
                    )
                for (name, node, arg, matrix), share in zip(members, shares, strict=True):
                    count = share * (1 if node.width == 1 else self.layout.programs)
                    padded = np.pad(
                        matrix.T, ((0, count - node.width), (0, depth - width)), constant_values=ZERO
                    )
                    own = "tl.arange(0, 16)[None, :]" if node.width == 1 else f"c{node.width}"
                    weights = (
                        f"tl.load(matrices + {self.matrices.add(padded)} + {own} * {depth} + ks[:, None])"
                    )
                    write(
                        f"{name} = tl.dot({self.name(arg)}_all, {weights}, {name}, '{self.layout.precision}')"
                    )
        write(*(f"{self.name(node)} = {' + '.join(addends)}" for node, addends in parts.items()))

    def _allocate(self, width: int) -> int:
        self.work_width += aligned(width)
        return self.work_width - aligned(width)
