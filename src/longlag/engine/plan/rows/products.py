"""Rearranges matrix products: fewer and larger ones in the loop, and the input's outside it."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from longlag.engine.graph import (
    Indices,
    Node,
    ancestors,
    consumers,
    product,
    rewrite,
    row,
    terms,
    total,
)
from longlag.engine.plan.rows.nodes import ONE


def merge(roots: Sequence[Node]) -> list[Node]:
    """Make each sum of products and a bias one product, where nothing else reads the addends."""
    users = consumers(ancestors(roots))
    addends: dict[Node, list[tuple[Node, bool]]] = {}

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "add":
            return None
        flat = addends[node] = []
        for old, new in zip(node.args, args, strict=True):
            private = len(users[old]) == 1 and old not in roots
            flat += addends[old] if private and old.op == "add" else [(new, private and old.op == "product")]
        merged = [term for part, mergeable in flat if mergeable for term in terms(part)]
        rest = [part for part, mergeable in flat if not mergeable]
        if not merged:
            return None
        if bias := next((part for part in rest if part.op == "weight"), None):
            merged.append((ONE, bias.attr[None]))
            rest.remove(bias)
        return total([product(merged), *rest])

    return rewrite(roots, rule)


def hoist(roots: Sequence[Node]) -> tuple[list[Node], list[tuple[int, Indices]], bool]:
    """Take the products of the input out of the step.

    Each returned matrix multiplies the input's columns from the one given with it. The step's input becomes
    their results side by side, followed by the old input if the flag is set.
    """
    matrices: dict[tuple[int, int], list[tuple[Node, Indices]]] = defaultdict(list)
    for node in ancestors(roots):
        for arg, matrix in terms(node) if node.op == "product" else []:
            if arg.op == "input":
                matrices[arg.attr, arg.width].append((node, matrix))
    projected: dict[Node, list[Node]] = defaultdict(list)
    width = 0
    for node, _ in itertools.chain(*matrices.values()):
        projected[node].append(row("input", node.width, attr=width))
        width += node.width

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "input":
            return row("input", node.width, attr=width + node.attr)
        if node.op != "product":
            return None
        rest = [
            (new, matrix) for new, (old, matrix) in zip(args, terms(node), strict=True) if old.op != "input"
        ]
        return total([product(rest), *projected[node]] if rest else projected[node])

    roots = rewrite(roots, rule)
    raw = any(node.op == "input" and node.attr >= width for node in ancestors(roots))
    return roots, [(at, np.hstack([m for _, m in found])) for (at, _), found in matrices.items()], raw
