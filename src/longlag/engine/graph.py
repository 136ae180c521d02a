"""The one node type of every compiler stage: a row of `width` floats for each sample.

| op | attr | value |
|---|---|---|
| `input`, `state`, `next`, `saved` | offset | columns of the input, the old or new state, or the tape |
| `d_output`, `d_state` | offset | the gradient that arrives at the output or the new state |
| `literal` | a float | that float in every column |
| `one` | | the single column that multiplies a bias |
| `weight` | indices, `[width]` | those entries of the flat vector of constants |
| `product` | indices, `[arg.width, width]` per arg | the sum of each argument times its matrix |
| `sum`, `max` | | one column from a row |
| `spread` | | a row from one column |
| `slice`, `cat` | `slice`: offset | only in a trace; a plan has neither |

Every other op is element-wise. Comparisons give 0 or 1.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longlag.errors import LonglagError

Indices = NDArray[np.signedinteger]
REDUCTIONS = ("sum", "max")
# The flat vector of constants ends with these two.
ZERO, UNIT = -1, -2


class Unsupported(LonglagError):
    """Why a call cannot be fused. The eager loop can still run it."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    width: int
    args: tuple["Node", ...] = ()
    attr: Any = None
    serial: int = field(default_factory=itertools.count().__next__)

    def __add__(self, other: "Node | float") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: "Node | float") -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return apply("div", self, other)

    def __neg__(self) -> "Node":
        return apply("neg", self)


ONE = Node("one", 1)


def literal(value: float, width: int) -> Node:
    return Node("literal", width, attr=float(value))


def apply(op: str, *args: Node | float) -> Node:
    """An element-wise operation on nodes of one width and on numbers."""
    (width,) = {arg.width for arg in args if isinstance(arg, Node)}
    return Node(op, width, tuple(arg if isinstance(arg, Node) else literal(arg, width) for arg in args))


def product(terms: Iterable[tuple[Node, Indices]]) -> Node:
    args, matrices = zip(*terms, strict=True)
    return Node("product", matrices[0].shape[1], args, matrices)


def terms(node: Node) -> list[tuple[Node, Indices]]:
    """A product's arguments, each with its matrix."""
    return list(zip(node.args, node.attr, strict=True))


def spread(node: Node, width: int) -> Node:
    return node if width == 1 else Node("spread", width, (node,))


def total(nodes: Sequence[Node]) -> Node:
    return sum(nodes[1:], nodes[0])


def mixes_columns(node: Node) -> bool:
    """Whether a column of the node needs whole rows of its arguments."""
    return node.op == "product" or node.op in REDUCTIONS


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and all they depend on, arguments first, without looking behind nodes where `stop` holds."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if not stop(node):
                pending.extend(node.args)
    return sorted(seen, key=lambda node: node.serial)


def consumers(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Who among `nodes` reads each of them, once for each time that it does."""
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for arg in node.args:
            users.get(arg, []).append(node)
    return users


def rewrite(roots: Sequence[Node], rule: Callable[[Node, tuple[Node, ...]], Node | None]) -> list[Node]:
    """The roots, rebuilt. `rule` gets each node with its rebuilt arguments and may give a replacement."""
    new: dict[Node, Node] = {}
    for node in ancestors(roots):
        args = tuple(new[arg] for arg in node.args)
        new[node] = rule(node, args) or (Node(node.op, node.width, args, node.attr) if args else node)
    return [new[root] for root in roots]


def offsets(nodes: Iterable[Node], start: int = 0) -> list[tuple[int, Node]]:
    """Each node with its first column when they lie side by side."""
    placed = []
    for node in nodes:
        placed.append((start, node))
        start += node.width
    return placed
