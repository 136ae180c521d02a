"""Gives the flat nodes of a trace their shapes.

Einsum, matmul, and broadcasting with a sum all trace to flat nodes that differ only in their tables. So
shapes are read from the tables, and not from how the cell was spelt. Rearrangements are pushed through
element-wise arithmetic until they reach a value that has to be stored anyway, where they become strides.

Here a `gather` has one argument and a table of its own shape, and a reduction's attr is its axes.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longlag.engine import tables
from longlag.engine.graph import (
    REDUCTIONS,
    Indices,
    Node,
    Shape,
    Step,
    gather,
    literal,
    merge_equal,
    scatter,
    sources,
)

# A last axis under this fills too little of a vector.
_NARROW = 8
_COMPUTED_WHOLE = ("input", "product", *REDUCTIONS)


class Shaped(NamedTuple):
    input: Node
    output: Node
    new_state: list[Node]
    layouts: list[Indices]
    """For each part of the state, in the shape that it has here, the places of its elements in the cell's."""


def give_shapes(step: Step) -> Shaped:
    shaper = _Shaper(step)
    # The state comes first, so that whatever else reads it finds its layout.
    new_state = [
        shaper.build(new, layout) for new, layout in zip(step.new_state, shaper.layouts, strict=True)
    ]
    output, *new_state = merge_equal([shaper.as_row(step.output), *new_state])
    return Shaped(step.input, output, new_state, shaper.layouts)


def view(node: Node, table: Indices) -> Node:
    """`node.flatten()[table]`."""
    if node.op == "literal":
        return literal(node.attr, table.shape)
    if is_view(node):
        node, table = node.args[0], node.attr.ravel()[table]
    if table.shape == node.shape and np.array_equal(table, tables.places(node.shape)):
        return node
    core = tables.without_repeats(table)
    if core.size < table.size and tables.strides(core) is None:
        # Only the distinct elements are copied, and the copy is then broadcast.
        copied = gather([node], tables.squeezed(core))
        return gather([copied], np.broadcast_to(tables.places(core.shape), table.shape))
    return gather([node], table)


def is_view(node: Node) -> bool:
    """Whether the node is its argument with other strides, which costs nothing."""
    return node.op == "gather" and tables.strides(node.attr) is not None


class _Shaper:
    def __init__(self, step: Step) -> None:
        # What has been built of each flat node, with the place there of each of its elements, or -1.
        self._built: dict[Node | tuple[Node, ...], list[tuple[Node, Indices]]] = defaultdict(list)
        self.layouts = [self._layout(*pair) for pair in zip(step.new_state, step.state_shapes, strict=True)]
        for node, layout in zip(step.state, self.layouts, strict=True):
            self._remember(node, layout, Node("state", layout.shape, attr=node.attr))

    def as_row(self, node: Node) -> Node:
        """The node as a stored row with its elements in their order, as a product or the caller needs it."""
        built, order = self._arranged(node, np.arange(node.width))
        stored = built.op not in ("gather", "weight", "literal")
        in_order = np.array_equal(order, tables.places(order.shape))
        return built if stored and in_order else scatter(node.shape, [(built, order)])

    def build(self, node: Node, table: Indices) -> Node:
        """A node in the table's shape, with those elements of a flat node."""
        node, table = _through_gathers(node, table)
        if node.op == "literal":
            return literal(node.attr, table.shape)
        core = tables.without_repeats(node.attr[table] if node.op == "weight" else table)
        if node.op == "weight":
            weight = Node("weight", tables.squeezed(core).shape, attr=tables.squeezed(core))
            return view(weight, np.broadcast_to(tables.places(core.shape), table.shape))
        if found := self._find(node, table):
            return view(*found)
        if core.size < table.size or tables.has_repeats(table):
            self._arranged(node, np.unique(core) if tables.has_repeats(core) else tables.squeezed(core))
            return self.build(node, table)
        if node.op == "gather":
            return self._remember(node, table, self._join(node, table))
        built = Node(node.op, table.shape, tuple(self.build(arg, table) for arg in node.args))
        return self._remember(node, table, built)

    def _join(self, node: Node, table: Indices) -> Node:
        """A concatenation, as a scatter of its parts."""
        parts = []
        for arg, own in sources(node):
            taken = own[table]
            if (where := tables.box(taken >= 0)).size:
                built, order = self._arranged(arg, taken.ravel()[where])
                parts.append((built, where.ravel()[order]))
        return scatter(table.shape, parts)

    def _arranged(self, node: Node, table: Indices) -> tuple[Node, Indices]:
        """The elements in the shape that suits what they are computed from, and their places in the table."""
        read = list(self._reads(node, table, set()))
        order = _refined(table.shape, read)
        # Axes follow the order in memory of the largest value that is read whole.
        whole = [(size, places) for size, places in read if size]
        steps = (
            tables.strides(max(whole, key=lambda pair: pair[0])[1].reshape(order.shape)) if whole else None
        )
        if steps:
            order = order.transpose(np.argsort([-abs(step) for step in steps], kind="stable"))
        order = _widest_last(order, order.shape[-1] < _NARROW)
        return self.build(node, table.ravel()[order]), order

    def _layout(self, new: Node, shape: Shape) -> Indices:
        table = tables.squeezed(tables.places(shape))
        order = _refined(table.shape, list(self._reads(new, table, set(), stored=False)))
        last = order.shape[-1]
        return _widest_last(order, last < _NARROW or (last <= 2 * _NARROW and max(order.shape) >= 4 * last))

    def _reads(
        self, node: Node, table: Indices, seen: set[tuple[Node, int]], stored: bool = True
    ) -> Iterator[tuple[int, Indices]]:
        """The tables by which element-wise arithmetic reads stored values, each after that value's size.

        The size is 0 for a broadcast. A stored value's table has gaps between its axes, so that they show.
        """
        if (node, hash(table.tobytes()) if node.op == "gather" else id(table)) in seen:
            return
        seen.add((node, hash(table.tobytes()) if node.op == "gather" else id(table)))
        moved = node.op == "gather"
        node, table = _through_gathers(node, table)
        if node.op in ("literal", "weight"):
            return
        if moved and tables.has_repeats(table):
            yield 0, table
        elif stored and (found := self._find(node, table)):
            built, places = found
            yield (
                built.width,
                tables.places(tuple(n + 1 for n in built.shape))[tuple(map(slice, built.shape))].ravel()[
                    places
                ],
            )
        elif node.op not in ("gather", "state", *_COMPUTED_WHOLE):
            for arg in node.args:
                yield from self._reads(arg, table, seen, stored)

    def _find(self, node: Node, table: Indices) -> tuple[Node, Indices] | None:
        """A node that has been built with all these elements, and their places in it."""
        if node.op in _COMPUTED_WHOLE and not self._built[node]:
            self._build_whole(node)
        key, table = (node.args, node.attr[table]) if node.op == "gather" else (node, table)
        for built, places in self._built[key]:
            if (found := places[table]).min() >= 0:
                return built, found
        return None

    def _build_whole(self, node: Node) -> None:
        table, built = np.arange(node.width), node
        if node.op == "product":
            built = Node("product", node.shape, (self.as_row(node.args[0]),), node.attr)
        elif node.op in REDUCTIONS:
            length = node.args[0].width // node.width
            arg, order = self._arranged(node.args[0], tables.squeezed(tables.places((node.width, length))))
            axes = tuple(axis for axis, step in enumerate(tables.strides(order) or ()) if step < length)
            table = tables.squeezed(order.min(axes) // length)
            built = Node(node.op, table.shape, (arg,), axes)
        self._remember(node, table, built)

    def _remember(self, node: Node, table: Indices, built: Node) -> Node:
        key, table = (node.args, node.attr[table]) if node.op == "gather" else (node, table)
        places = np.full(sum(arg.width for arg in key) if isinstance(key, tuple) else node.width, -1)
        places[table.ravel()] = np.arange(table.size)
        self._built[key].append((built, places))
        return built


def _through_gathers(node: Node, table: Indices) -> tuple[Node, Indices]:
    """Where the elements come from, as far back as they all come from one node."""
    while node.op == "gather":
        read = [(arg, taken) for arg, own in sources(node) if (taken := own[table]).max() >= 0]
        if len(read) > 1:
            return gather(node.args, node.attr[table].ravel()), tables.places(table.shape)
        ((node, table),) = read
    return node, table


def _refined(shape: Shape, read: list[tuple[int, Indices]]) -> Indices:
    """The places of a shape, with its axes cut further wherever that gives one of the tables strides."""
    sizes = [
        *map(int, np.cumprod(shape[::-1])),
        *(size for _, table in read for size in tables.blocks(table)),
    ]
    return tables.places(tables.refined(sizes[len(shape) - 1], sizes) or (1,))


def _widest_last(order: Indices, needed: bool) -> Indices:
    widest = order.ndim - 1 - int(np.argmax(order.shape[::-1]))
    return np.moveaxis(order, widest, -1) if needed else order
