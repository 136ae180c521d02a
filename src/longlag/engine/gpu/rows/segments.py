"""Splits a stage's products into dense blocks, so that an operand is read once and meets no needless zero."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longlag.engine.graph import ZERO, Indices, Node, terms


@dataclass(frozen=True, eq=False)
class Segment:
    """Operands of one width that the same products, of one width, all read."""

    operands: list[Node]
    matrices: dict[Node, list[Indices]]
    """Each product's matrix for each operand."""

    @property
    def depth(self) -> int:
        return self.operands[0].width

    @property
    def width(self) -> int:
        return next(iter(self.matrices)).width

    def stacked(self, product: Node, pitch: int, rows: int, columns: int) -> Indices:
        """A product's matrices, one every `pitch` rows, among zeros. A single column is repeated."""
        stack = np.full((rows, columns), ZERO, np.int32)
        for index, matrix in enumerate(self.matrices[product]):
            stack[index * pitch :][: self.depth, : None if self.width == 1 else self.width] = matrix
        return stack


def segments(nodes: Sequence[Node]) -> list[Segment]:
    """Operands of one column are left out: they only scale a vector."""
    readers: dict[tuple[Node, int, int], dict[Node, Indices]] = defaultdict(dict)
    for node in nodes:
        for index, (arg, matrix) in enumerate(terms(node) if node.op == "product" else []):
            if arg.width > 1:
                readers[arg, node.args[:index].count(arg), node.width][node] = matrix
    found: dict[tuple[int, tuple[Node, ...]], Segment] = {}
    for (arg, _, _), matrices in readers.items():
        segment = found.setdefault((arg.width, tuple(matrices)), Segment([], {node: [] for node in matrices}))
        segment.operands.append(arg)
        for node, matrix in matrices.items():
            segment.matrices[node].append(matrix)
    return list(found.values())
