"""The one node type of every compiler stage: a tensor of floats for each sample.

A trace has these operations, all on flat tensors:

| op | attr | value |
|---|---|---|
| `input` | | the step's input, followed by its random numbers |
| `state` | a number | that part of the old state |
| `literal` | a float | that float in every element |
| `weight` | indices | those entries of the flat vector of constants |
| `product` | indices, `[arg.width, width]` per arg | the sum of each argument times its matrix |
| `gather` | a table | those elements of the arguments, laid end to end; -1 gives zero |
| `sum`, `max` | | one element from each run of `arg.width / width` |

Every other op is element-wise. Comparisons give 0 or 1. Plans add `scatter`, which has a table for each
argument and adds the argument's elements to zeros at those places, and operations of their own.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longlag.errors import LonglagError

Indices = NDArray[np.signedinteger]
Shape = tuple[int, ...]
REDUCTIONS = ("sum", "max")
MOVES = ("gather", "scatter")
# The flat vector of constants ends with these two.
ZERO, UNIT = -1, -2


class Unsupported(LonglagError):
    """Why a call cannot be fused. The eager loop can still run it."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    shape: Shape
    args: tuple["Node", ...] = ()
    attr: Any = None
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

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


@dataclass(frozen=True, eq=False)
class Step:
    """A traced step. It says nothing of the cell that it came from, so equal steps can share a kernel."""

    input: Node
    state: list[Node]
    output: Node
    new_state: list[Node]
    state_shapes: list[Shape]
    trainable: NDArray[np.bool_]
    """Which of the constants need a gradient."""
    differentiable: bool
    """Whether it was traced with gradients on."""
    float_bytes: int

    @property
    def roots(self) -> list[Node]:
        return [self.output, *self.new_state]


def row(op: str, width: int, args: Sequence[Node] = (), attr: Any = None) -> Node:
    return Node(op, (width,), tuple(args), attr)


def literal(value: float, shape: Shape) -> Node:
    return Node("literal", shape, attr=float(value))


def apply(op: str, *args: Node | float) -> Node:
    """An element-wise operation on nodes of one shape and on numbers."""
    (shape,) = {arg.shape for arg in args if isinstance(arg, Node)}
    return Node(op, shape, tuple(arg if isinstance(arg, Node) else literal(arg, shape) for arg in args))


def product(terms: Iterable[tuple[Node, Indices]]) -> Node:
    args, matrices = zip(*terms, strict=True)
    return row("product", matrices[0].shape[1], args, matrices)


def terms(node: Node) -> list[tuple[Node, Indices]]:
    """The arguments of a product or a scatter, each with its matrix or table."""
    return list(zip(node.args, node.attr, strict=True))


def gather(args: Sequence[Node], table: Indices) -> Node:
    return Node("gather", table.shape, tuple(args), table)


def scatter(shape: Shape, parts: Iterable[tuple[Node, Indices]]) -> Node:
    args, tables = zip(*parts, strict=True)
    return Node("scatter", shape, args, tables)


def sources(node: Node) -> list[tuple[Node, Indices]]:
    """The arguments that a gather reads, each with a table of its own, which is -1 where it gives nothing."""
    if len(node.args) == 1:
        return [(node.args[0], node.attr)]
    found = [(arg, node.attr - start) for start, arg in offsets(node.args)]
    found = [(arg, np.where((table >= 0) & (table < arg.width), table, -1)) for arg, table in found]
    return [(arg, table) for arg, table in found if table.max() >= 0]


def total(nodes: Sequence[Node]) -> Node:
    return sum(nodes[1:], nodes[0])


def mixes_elements(node: Node) -> bool:
    """Whether an element of the node needs other elements of its arguments than its own."""
    return node.op == "product" or node.op in REDUCTIONS or node.op in MOVES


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


def descendants(nodes: Sequence[Node], start: Callable[[Node], bool]) -> set[Node]:
    """Those of the nodes, given arguments first, where `start` holds, or that depend on such a one."""
    found: set[Node] = set()
    for node in nodes:
        if start(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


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
        new[node] = rule(node, args) or (Node(node.op, node.shape, args, node.attr) if args else node)
    return [new[root] for root in roots]


def content(value: Any) -> Any:
    """A node's `attr` in a form that can be hashed and compared."""
    if isinstance(value, np.ndarray):
        return value.shape, value.astype(np.int32, copy=False).tobytes()
    return tuple(map(content, value)) if isinstance(value, tuple) else value


def merge_equal(roots: Sequence[Node]) -> list[Node]:
    """Compute each value once. `step` and `output` often compute the same."""
    known: dict[Any, Node] = {}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        key = node.op, node.shape, args, content(node.attr)
        return known.setdefault(key, Node(node.op, node.shape, args, node.attr) if args else node)

    return rewrite(roots, rule)


def offsets(nodes: Iterable[Node], start: int = 0) -> list[tuple[int, Node]]:
    """Each node with the place of its first element when they lie side by side."""
    placed = []
    for node in nodes:
        placed.append((start, node))
        start += node.width
    return placed


def aligned(count: int, to: int = 16) -> int:
    """Rounded up, by default to whole cache lines of floats."""
    return -(-count // to) * to
