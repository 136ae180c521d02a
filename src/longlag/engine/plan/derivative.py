"""The backward step of a graph, in the same nodes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from longlag.engine.graph import Node, ancestors, apply, gather, scatter, sources, terms, total

Rule = Callable[..., Sequence[Node | None]]


def _unless(condition: Node, value: Node) -> Node:
    return apply("where", condition, 0, value)


def _maximum(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    share = apply("where", apply("eq", a, b), g * 0.5, g)
    return _unless(apply("lt", a, b), share), _unless(apply("lt", b, a), share)


def _pow(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return (
        _unless(apply("eq", b, 0), g * b * apply("pow", a, b - 1)),
        _unless(apply("eq", a, 0) * apply("le", 0, b), g * y * apply("log", a)),
    )


def _tap(g: Node, y: Node, a: Node, meter: Node, scale: Node) -> tuple[Node, Node, None]:
    scaled = g * scale
    return g, scaled * scaled, None


def _gather(g: Node, y: Node, *args: Node) -> list[Node | None]:
    tables = dict(sources(y))
    return [scatter(arg.shape, [(g, tables[arg])]) if arg in tables else None for arg in args]


# From the gradient g of the result y, the gradients of the arguments. Ops that are absent pass none on.
_RULES: dict[str, Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "div": lambda g, y, a, b: (g / b, -(g * y / b)),
    "fmod": lambda g, y, a, b: (g, g * ((y - a) / b)),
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
    "lerp": lambda g, y, a, b, w: (g * (1 - w), g * w, g * (b - a)),
    "logaddexp": lambda g, y, a, b: (g * apply("sigmoid", a - b), g * apply("sigmoid", b - a)),
    "tap": _tap,
    "maximum": _maximum,
    "pow": _pow,
    "gather": _gather,
    "scatter": lambda g, y, *_: [gather([g], table) for _, table in terms(y)],
}


def max_rule(spread: Callable[[Node, Node], Node]) -> Rule:
    """The rule for `max`. `spread(value, y)` repeats a value of y's shape along the axes that y reduces."""

    def rule(g: Node, y: Node, a: Node) -> tuple[Node]:
        top = apply("eq", a, spread(y, y))
        return (top * spread(g / Node("sum", y.shape, (top,), y.attr), y),)

    return rule


def differentiate(seeds: Sequence[tuple[Node, Node]], rules: Mapping[str, Rule]) -> dict[Node, Node]:
    """The gradient of each node that has one, from (result, its gradient) pairs and a plan's own rules."""
    rules = {**_RULES, **rules}
    arriving: dict[Node, list[Node]] = defaultdict(list)
    for result, gradient in seeds:
        arriving[result].append(gradient)
    gradients = {}
    for node in reversed(ancestors(arriving)):
        if node not in arriving:
            continue
        g = gradients[node] = total(arriving[node])
        if node.op in rules:
            for arg, part in zip(node.args, rules[node.op](g, node, *node.args), strict=True):
                if part is not None:
                    arriving[arg].append(part)
    return gradients
