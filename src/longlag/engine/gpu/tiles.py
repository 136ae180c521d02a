"""The kernel for wide cells: a program for each tile of samples, which multiplies on tensor cores.

Programs share nothing, so none waits for another. Weights stream from the second-level cache, a chunk of rows
at a time, and operands pass through `work` so that they can be read in chunks too.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from longlag.engine.gpu.writer import Writer, power_of_two
from longlag.engine.graph import ZERO, Node, terms
from longlag.engine.plan import aligned

_SMALLEST = 16  # of each side of a product on tensor cores
_DEEPEST = 128


@dataclass(frozen=True)
class Tiles:
    warps: int
    precision: str
    stages: int
    """How many chunks are on their way at once."""
    shared_floats: int
    """The shared memory that those chunks may fill."""
    samples: ClassVar[int] = _SMALLEST


def _padded(width: int) -> int:
    return max(_SMALLEST, power_of_two(width))


class TilesWriter(Writer[Tiles]):
    live = "live"

    def columns(self, width: int) -> tuple[str, str | None]:
        size = 1 if width == 1 else _padded(width)
        return f"tl.arange(0, {size})[None, :]", f"(c{width} < {width})" if width < size else None

    def shape(self, width: int) -> str:
        return f"({Tiles.samples}, {1 if width == 1 else _padded(width)})"

    def write_samples(self) -> None:
        write = self.write
        self._homes: dict[Node, int] = {}
        for node in self.nodes:
            for index, (arg, matrix) in enumerate(terms(node) if node.op == "product" else []):
                if arg.width == 1:
                    write(f"{self.name(node)}_w{index} = {self.vector(matrix[0])}")
                elif arg not in self._homes:
                    self._homes[arg] = self.work_width
                    self.work_width += _padded(arg.width)
        write(
            f"b = (tl.program_id(0) * {Tiles.samples} + tl.arange(0, {Tiles.samples})[:, None]).to(tl.int64)"
        )
        write("length = tl.where(b < batch, time, 0)")
        with write.block("if lengths is not None"):
            write("length = tl.load(lengths + b, b < batch, 0).to(tl.int32)")
        write("steps = tl.max(length)")
        self.write_sequence()

    def write_mixed(self, nodes: Sequence[Node]) -> None:
        write = self.write
        for arg in dict.fromkeys(
            a for node in nodes if node.op == "product" for a in node.args if a.width > 1
        ):
            # Products read whole chunks, so what lies past the row must be zero.
            value = f"fn.rounded({self._masked(arg)}, '{self.layout.precision}')"
            with write.block(self.guard(arg)):
                write(f"tl.store(half + {self._homes[arg]} + c{arg.width}, {value})")
        write("tl.debug_barrier()")
        for optional in (False, True):
            if chosen := [node for node in nodes if (node in self.optional) == optional]:
                with write.block(self.guard(chosen[0])):
                    self._write_products([node for node in chosen if node.op == "product"])
                    write(*(self.reduction(node) for node in chosen if node.op != "product"))

    def _masked(self, node: Node) -> str:
        mask = self.columns(node.width)[1]
        return f"tl.where({mask}, {self.name(node)}, 0.0)" if mask else self.name(node)

    def _write_products(self, products: Sequence[Node]) -> None:
        """One loop for the operands of each width."""
        by_width: dict[int, list[tuple[Node, int]]] = defaultdict(list)
        for node in products:
            self.write(f"{self.name(node)} = tl.zeros(({Tiles.samples}, {_padded(node.width)}), tl.float32)")
            for index, arg in enumerate(node.args):
                by_width[arg.width].append((node, index))
        scalars = by_width.pop(1, [])
        for width, members in sorted(by_width.items()):
            self._write_loop(width, members)
        for node in (node for node in products if node.width == 1):
            first = f"tl.arange(0, {_SMALLEST})[None, :] == 0"
            self.write(f"{self.name(node)} = fn.row_sum({self.name(node)}, {first})")
        for node, index in scalars:
            self.write(f"{self.name(node)} += {self.name(node)}_w{index} * {self.name(node.args[index])}")

    def _write_loop(self, width: int, members: Sequence[tuple[Node, int]]) -> None:
        write, layout = self.write, self.layout
        operands = dict.fromkeys(node.args[index] for node, index in members)
        floats = Tiles.samples * len(operands) + sum(_padded(node.width) for node, _ in members)
        chunk = min(_DEEPEST, _padded(width))
        while chunk > _SMALLEST and layout.stages * chunk * floats > layout.shared_floats:
            chunk //= 2
        depth, stages = (
            aligned(width, chunk),
            min(layout.stages, 1 + layout.shared_floats // (chunk * floats)),
        )
        with write.block(f"for k in tl.range(0, {depth}, {chunk}, num_stages={stages})"):
            write(f"ks = k + tl.arange(0, {chunk})")
            write(
                *(f"{self.name(a)}_chunk = tl.load(half + {self._homes[a]} + ks[None, :])" for a in operands)
            )
            for node, index in members:
                name, size = self.name(node), _padded(node.width)
                margins = (0, size - node.width), (0, depth - width)
                start = self.matrices.add(np.pad(node.attr[index].T, margins, constant_values=ZERO))
                matrix = (
                    f"tl.load(matrices + {start} + tl.arange(0, {size})[None, :] * {depth} + ks[:, None])"
                )
                operand = f"{self.name(node.args[index])}_chunk"
                write(f"{name} = tl.dot({operand}, {matrix}, {name}, '{layout.precision}')")
