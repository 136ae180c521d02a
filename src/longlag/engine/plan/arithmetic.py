"""Rewrites of element-wise arithmetic that every plan makes."""

import math
from collections.abc import Callable, Sequence

from longlag.engine.graph import Node, ancestors, apply, consumers, descendants, rewrite

# These take ten or more instructions, or one slow one.
COSTLY = (
    "cos",
    "div",
    "erf",
    "exp",
    "expm1",
    "fmod",
    "log",
    "log1p",
    "pow",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
)


def fuse_multiplies(roots: Sequence[Node], after: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Round `a * b + c` once, if nothing else reads the product, downstream of nodes where `after` holds.

    The backward pass computes forward values again, and a comparison of them must come out as it did. So this
    is decided here, once for the forward graph and then for the gradients alone, and never by a back end.
    """
    nodes = ancestors(roots)
    users, chosen = consumers(nodes), descendants(nodes, after)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op not in ("add", "sub") or node not in chosen:
            return None
        private = [arg.op == "mul" and len(users[arg]) == 1 and arg not in roots for arg in node.args]
        first, second = args
        if private[1]:
            a, b = second.args
            return apply("fma", a if node.op == "add" else -a, b, first)
        if private[0]:
            return apply("fma", *first.args, second if node.op == "add" else -second)
        return None

    return rewrite(roots, rule)


def _lerp(a: Node, b: Node, weight: Node) -> Node:
    near = apply("lt", apply("abs", weight), 0.5)
    return apply("fma", apply("where", near, weight, weight - 1), b - a, apply("where", near, a, b))


def _logaddexp(a: Node, b: Node) -> Node:
    rest = apply("log1p", apply("exp", -apply("abs", a - b)))
    return apply("maximum", a, b) + apply("where", apply("eq", a, b), math.log(2), rest)


# The derivatives of these formulas would differ from those of the operations, as at ties and at infinities.
_FORMULAS: dict[str, Callable[..., Node]] = {
    "lerp": _lerp,
    "logaddexp": _logaddexp,
    "tap": lambda value, *_: value,
}


def untapped(node: Node) -> list[Node]:
    """The node, and those behind its taps, which have the same value."""
    return [node, *untapped(node.args[0])] if node.op == "tap" else [node]


def expand(roots: Sequence[Node]) -> list[Node]:
    """Write out the operations that have a derivative of their own but no instruction."""
    return rewrite(roots, lambda node, args: _FORMULAS[node.op](*args) if node.op in _FORMULAS else None)
