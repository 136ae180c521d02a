"""The backward step of a graph, in the same nodes."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longlag.engine.graph import ONE, Indices, Node, ancestors, apply, product, spread, terms, total


class Outer(NamedTuple):
    """The constants at `indices` get the gradient `operand.T @ cotangent`, summed over steps and samples."""

    operand: Node
    cotangent: Node
    indices: Indices


def _unless(condition: Node, value: Node) -> Node:
    return apply("where", condition, 0, value)


def _maximum(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    share = apply("where", apply("eq", a, b), g * 0.5, g)
    return _unless(apply("lt", a, b), share), _unless(apply("lt", b, a), share)


def _max(g: Node, y: Node, a: Node) -> tuple[Node]:
    top = apply("eq", a, spread(y, a.width))
    return (top * spread(g / Node("sum", 1, (top,)), a.width),)


def _pow(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return (
        _unless(apply("eq", b, 0), g * b * apply("pow", a, b - 1)),
        _unless(apply("eq", a, 0), g * y * apply("log", a)),
    )


# From the gradient g of the result y, the gradients of the arguments. Ops that are absent pass none on.
_RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y / b)),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * (apply("lt", 0, a) - apply("lt", a, 0)),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * apply("exp", a),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "sqrt": lambda g, y, a: (g / (y * 2),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "sigmoid": lambda g, y, a: (g * ((1 - y) * y),),
    "sin": lambda g, y, a: (g * apply("cos", a),),
    "cos": lambda g, y, a: (-(g * apply("sin", a)),),
    "erf": lambda g, y, a: (g * apply("exp", -(a * a)) * (2 / math.sqrt(math.pi)),),
    "where": lambda g, y, c, a, b: (None, apply("where", c, g, 0), _unless(c, g)),
    "maximum": _maximum,
    "pow": _pow,
    "spread": lambda g, y, a: (Node("sum", 1, (g,)),),
    "sum": lambda g, y, a: (spread(g, a.width),),
    "max": _max,
    "product": lambda g, y, *args: [product([(g, matrix.T)]) for matrix in y.attr],
}


def differentiate(
    seeds: Sequence[tuple[Node, Node]], trainable: NDArray[np.bool_]
) -> tuple[dict[Node, Node], list[Outer]]:
    """The gradient of each node that has one, and of the constants, from (result, its gradient) pairs."""
    arriving: dict[Node, list[Node]] = defaultdict(list)
    for result, gradient in seeds:
        arriving[result].append(gradient)
    gradients, outers = {}, list[Outer]()
    for node in reversed(ancestors(arriving)):
        if node not in arriving:
            continue
        g = gradients[node] = total(arriving[node])
        if node.op in ("product", "weight"):
            uses = terms(node) if node.args else [(ONE, node.attr[None])]
            outers[:0] = [Outer(operand, g, indices) for operand, indices in uses if trainable[indices].any()]
        if node.op in _RULES:
            for arg, part in zip(node.args, _RULES[node.op](g, node, *node.args), strict=True):
                if part is not None:
                    arriving[arg].append(part)
    return gradients, outers
