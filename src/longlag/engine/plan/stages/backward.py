"""The backward step of a stage, and the step that computes again what it needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from longlag.engine import tables
from longlag.engine.graph import (
    REDUCTIONS,
    Indices,
    Node,
    ancestors,
    literal,
    merge_equal,
    rewrite,
    scatter,
    terms,
)
from longlag.engine.plan.arithmetic import COSTLY, expand, fuse_multiplies, untapped
from longlag.engine.plan.derivative import Rule, differentiate, max_rule
from longlag.engine.plan.stages.shapes import view
from longlag.engine.plan.stages.stage import Access, Body, Stage, read


def _spread(value: Node, reduction: Node) -> Node:
    """A value of a reduction's shape, repeated along the axes that it reduces."""
    shape = reduction.args[0].shape
    kept = tuple(1 if axis in reduction.attr else size for axis, size in enumerate(shape))
    return view(value, np.broadcast_to(tables.places(kept), shape))


def _summed(g: Node, table: Indices) -> tuple[Node, Indices]:
    """The gradient of a broadcast, summed along the axes that it repeats, and the table without them."""
    core = tables.without_repeats(table)
    axes = tuple(axis for axis, size in enumerate(table.shape) if core.shape[axis] < size)
    if not axes:
        return g, table
    rest = np.atleast_1d(core.squeeze(axes))
    return Node("sum", rest.shape, (g,), axes), rest


def _gather(g: Node, y: Node, a: Node) -> tuple[Node]:
    g, table = _summed(g, y.attr)
    whole = table.shape == a.shape and np.array_equal(table, tables.places(a.shape))
    return (g if whole else scatter(a.shape, [(g, table)]),)


_RULES: dict[str, Rule] = {
    "sum": lambda g, y, a: (_spread(g, y),),
    "max": max_rule(_spread),
    "gather": _gather,
    "scatter": lambda g, y, *_: [view(g, table) for _, table in terms(y)],
}


def with_backward(stage: Stage, trainable: NDArray[np.bool_], differentiable: bool) -> Stage:
    """The finished stage."""
    forward = stage.forward.with_roots(fuse_multiplies(stage.forward.roots))
    if not differentiable:
        return replace(stage, forward=_finished(forward))
    seeds = [(node, read(replace(target, gradient=True))) for target, node in forward.writes]
    seeds += [(node, Node("d_state", node.shape, attr=part)) for part, node in forward.carried.items()]
    gradients = differentiate(seeds, _RULES)
    writes = [
        _gradient_write(node.attr, g)
        for node, g in gradients.items()
        if node.op == "read" and (node.attr.value.op != "weight" or trainable[node.attr.value.attr].any())
    ]
    of_state = {node.attr: g for node, g in gradients.items() if node.op == "state"}
    carried = {part: of_state.get(part) or literal(0, node.shape) for part, node in forward.carried.items()}
    backward, again = Body(writes, carried), Body()
    if stage.state:
        # A recurrence has to run again anyway, so it keeps whatever is costly to compute a third time.
        stored = {
            n: Node("next", n.shape, attr=part)
            for part, new in forward.carried.items()
            for n in untapped(new)
            if n.args
        }
        costly = {n for n in ancestors(forward.roots) if n.op in (*REDUCTIONS, *COSTLY)} - stored.keys()
        kept = [n for n in ancestors(backward.roots, (costly | stored.keys()).__contains__) if n in costly]
        stored |= {node: Node("kept", node.shape, attr=number) for number, node in enumerate(kept)}
        backward = backward.with_roots(rewrite(backward.roots, lambda node, _: stored.get(node)))
        again = Body([], forward.carried, kept)
    fused = fuse_multiplies(
        backward.roots, lambda n: n.op == "d_state" or (n.op == "read" and n.attr.gradient)
    )
    bodies = map(_finished, (forward, again, backward.with_roots(fused)))
    return Stage(next(bodies), stage.state, stage.groups, *bodies)


def _gradient_write(source: Access, g: Node) -> tuple[Access, Node]:
    g, table = _summed(g, source.table())
    return replace(source, shape=table.shape, strides=tables.strides(table) or (), gradient=True), g


def _finished(body: Body) -> Body:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        factors = _factors(args[0]) if node.op == "sum" else []
        return Node("dot", node.shape, tuple(factors), node.attr) if factors else None

    return body.with_roots(merge_equal(rewrite(expand(body.roots), rule)))


def _factors(node: Node) -> Sequence[Node]:
    """The pairs of factors of a sum of products. Who else reads it has no say, so both passes round alike."""
    if node.op == "fma" and (rest := _factors(node.args[2])):
        return [*node.args[:2], *rest]
    return node.args if node.op == "mul" else []
