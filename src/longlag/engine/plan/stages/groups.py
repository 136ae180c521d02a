"""Splits a recurrence along axes that nothing mixes, such as heads, so that a group stays in cache."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from longlag.engine.graph import (
    REDUCTIONS,
    Indices,
    Node,
    Shape,
    ancestors,
    literal,
    merge_equal,
    terms,
)
from longlag.engine.plan.stages.stage import Access, Body, Stage, read

Axes = dict[Node, int]
_FLEXIBLE = ("read", "literal")


def split(stage: Stage, most: int, allowed: Callable[[int], bool]) -> Stage:
    """Groups with at most `most` floats of state, if that can be. The last axis keeps an `allowed` size."""
    part = max(stage.state, key=lambda part: stage.forward.carried[part].width)
    rank = len(stage.state[part].shape)
    for axis in range(rank):
        size, width = (
            stage.state[part].shape[axis],
            sum(node.width for node in stage.forward.carried.values()),
        )
        pieces = [n for n in range(1, size + 1) if size % n == 0 and (axis < rank - 1 or allowed(n))]
        piece = max((n for n in pieces if width // size * n <= most), default=min(pieces, default=size))
        if piece < size and (axes := _independent(stage.forward, part, axis)):
            stage = _restricted(stage, axes, size, piece)
    return stage


def _independent(body: Body, part: int, axis: int) -> Axes | None:
    """The axis of each node that runs along that axis of the state, if all have one and none mixes it."""
    nodes = [node for node in ancestors(body.roots) if node.op not in _FLEXIBLE]
    # Each link says which axis of one node is which axis of another.
    links: list[tuple[Node, Node, dict[int, int]]] = []
    for node in nodes:
        same = {index: index for index in range(len(node.shape))}
        if node.op == "state":
            links.append((node, body.carried[node.attr], same))
        elif node.op in REDUCTIONS:
            kept = [index for index in range(len(node.args[0].shape)) if index not in node.attr]
            links.append((node, node.args[0], dict(enumerate(kept))))
        elif node.op == "gather":
            links.append((node, node.args[0], _whole_axes(node.attr, node.args[0].shape)))
        elif node.op == "scatter":
            links += [(arg, node, _whole_axes(table, node.shape)) for arg, table in terms(node)]
        else:
            links += [(node, arg, same) for arg in node.args if arg.op not in _FLEXIBLE]
    links += [(b, a, {v: k for k, v in pairs.items()}) for a, b, pairs in links]
    axes, count = {body.carried[part]: axis}, 0
    while count < (count := len(axes)):
        for a, b, pairs in links:
            if a in axes and (axes[a] not in pairs or axes.setdefault(b, pairs[axes[a]]) != pairs[axes[a]]):
                return None
    return axes if all(node in axes for node in (*nodes, *body.roots)) else None


def _whole_axes(table: Indices, shape: Shape) -> dict[int, int]:
    """The axes of a table that alone run along a whole axis of the tensor that it indexes."""
    found = {}
    for target, coordinates in enumerate(np.unravel_index(table, shape)):
        for axis, size in enumerate(table.shape):
            counting = np.arange(size).reshape(-1, *[1] * (table.ndim - axis - 1))
            if size == shape[target] > 1 and (coordinates == counting).all():
                found[axis] = target
    return found


def _restricted(stage: Stage, axes: Axes, size: int, piece: int) -> Stage:
    """The stage for the first `piece` of the axis, with a loop over the other pieces."""

    def shape_of(shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], piece, *shape[axis + 1 :])

    def narrowed(source: Access, axis: int) -> Access:
        steps = (*source.group_strides, piece * source.strides[axis])
        return replace(source, shape=shape_of(source.shape, axis), group_strides=steps)

    def table_of(table: Indices, axis: int, target: Node) -> Indices:
        coordinates = np.unravel_index(table.take(range(piece), axis), target.shape)
        return np.ravel_multi_index(coordinates, shape_of(target.shape, axes[target]))

    def leaf(node: Node, axis: int) -> Node:
        shape = shape_of(node.shape, axis)
        return read(narrowed(node.attr, axis)) if node.op == "read" else literal(node.attr, shape)

    new: dict[Node, Node] = {}
    for node in (node for node in ancestors(stage.forward.roots) if node in axes):
        axis, attr = axes[node], node.attr
        if node.op in _FLEXIBLE:
            new[node] = leaf(node, axis)
            continue
        if node.op == "gather":
            attr = table_of(attr, axis, node.args[0])
        elif node.op == "scatter":
            attr = tuple(table_of(table, axes[arg], node) for arg, table in terms(node))
        elementwise = node.attr is None
        args = tuple(
            leaf(arg, axis) if elementwise and arg.op in _FLEXIBLE else new[arg] for arg in node.args
        )
        new[node] = Node(node.op, shape_of(node.shape, axis), args, attr)
    body = stage.forward
    writes = [(narrowed(target, axes[node]), node) for target, node in body.writes]
    state = {part: narrowed(source, axes[body.carried[part]]) for part, source in stage.state.items()}
    forward = Body(writes, body.carried).with_roots(merge_equal([new[root] for root in body.roots]))
    return Stage(forward, state, (*stage.groups, size // piece))
