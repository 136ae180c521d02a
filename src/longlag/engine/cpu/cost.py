"""Estimates what a step costs on a CPU, to choose between the two plans and the eager loop.

The choice must not depend on a timing, or a resumed run could take another engine and round differently.
All figures are in nanoseconds on one core, forward plus backward; only their ratios matter.
"""

from dataclasses import dataclass

import numpy as np

from longlag.engine.graph import REDUCTIONS, Node, Step, ancestors
from longlag.engine.plan.cycles import Cycles
from longlag.engine.plan.rows.nodes import MOST_RUNS

# For each weight and sample: in a product over many rows, and in one that has a single row.
_PRODUCT, _SINGLE_ROW = 0.07, 0.3
# For each weight: to read it once for a step, to pack it for a call, and to add a step's gradient to it.
_READ, _PACK, _ADD = 0.25, 4.0, 0.8
# For each element: arithmetic in a kernel and in torch, a move by a table, and a call of the C library.
_FUSED, _UNFUSED, _MOVE, _LIBRARY = 0.15, 0.8, 1.2, 15.0
# For each operation of the eager loop.
_DISPATCH = 6000.0


@dataclass(frozen=True)
class Cost:
    weights: int
    recurrent_weights: int
    operations: int
    elements: int
    moved: int
    """The elements that a row plan would move by tables."""
    by_library: int
    has_matrices: bool
    rows_possible: bool

    @classmethod
    def of(cls, step: Step) -> "Cost":
        nodes = ancestors(step.roots)
        products = {node: node.attr[0].size for node in nodes if node.op == "product"}
        computed = [node for node in nodes if node.args and node.op not in ("gather", "product", "stop")]
        by_lines = [node for node in nodes if node.op in REDUCTIONS and node.width > MOST_RUNS]
        scattered = [node for node in nodes if node.op == "gather" and _runs(node) > MOST_RUNS]
        return cls(
            weights=sum(products.values()),
            recurrent_weights=sum(
                map(products.__getitem__, Cycles(step.output, step.new_state).recurrent_products())
            ),
            operations=len(computed) + len(products),
            elements=sum(node.args[0].width for node in computed),
            moved=sum(node.width for node in scattered) + sum(node.args[0].width for node in by_lines),
            by_library=sum(node.width for node in computed if node.op == "fmod"),
            has_matrices=any(sum(size > 1 for size in shape) > 1 for shape in step.state_shapes),
            rows_possible=all(node.op == "sum" for node in by_lines),
        )

    @property
    def in_rows(self) -> float:
        return _PRODUCT * self.weights + _FUSED * self.elements + _MOVE * self.moved

    @property
    def in_stages(self) -> float:
        return _PRODUCT * self.weights + _FUSED * self.elements + _SINGLE_ROW * self.recurrent_weights

    @property
    def suits_stages(self) -> bool:
        if not self.rows_possible or (self.has_matrices and not self.recurrent_weights):
            return True
        return self.in_stages < self.in_rows

    def repays(self, batch: int, time: int, with_gradients: bool) -> bool:
        """Whether a kernel is faster than the eager loop for a call of this size."""
        read = _READ * self.recurrent_weights * (batch if self.suits_stages else 1)
        sample = (self.in_stages if self.suits_stages else self.in_rows) + _LIBRARY * self.by_library
        fused = _PACK * self.weights + time * (batch * sample + read)
        sample = _PRODUCT * self.weights + _UNFUSED * self.elements + _LIBRARY * self.by_library
        step = _DISPATCH * self.operations + (_READ + _ADD * with_gradients) * self.weights
        return fused < time * (batch * sample + step)


def _runs(node: Node) -> int:
    """How many runs of neighbouring or of equal indices a gather has, roughly."""
    steps = np.diff(node.attr)
    return 1 + int(np.count_nonzero(steps != (0 if np.count_nonzero(steps) < len(steps) / 2 else 1)))
