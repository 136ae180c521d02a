"""Rearranges matrix products: fewer and larger ones in the loop, and the input's outside it."""

from collections.abc import Sequence

import numpy as np

from longlag.engine.graph import (
    ZERO,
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


def hoist(roots: Sequence[Node], input_width: int) -> tuple[list[Node], Indices | None, bool]:
    """Take the products of the input out of the step.

    The step's input becomes the old one times the returned matrix, followed by the old one if the flag is
    set. The matrix is None if the step has no such product.
    """
    blocks: list[Indices] = []
    nodes = ancestors(roots)
    width = sum(n.width for n in nodes if n.op == "product" for arg in n.args if arg.op == "input")

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "input":
            return row("input", node.width, attr=width + node.attr)
        if node.op != "product":
            return None
        parts = []
        for old, matrix in terms(node):
            if old.op == "input":
                parts.append(row("input", node.width, attr=sum(block.shape[1] for block in blocks)))
                margins = (old.attr, input_width - old.attr - old.width), (0, 0)
                blocks.append(np.pad(matrix, margins, constant_values=ZERO))
        rest = [
            (new, matrix) for new, (old, matrix) in zip(args, terms(node), strict=True) if old.op != "input"
        ]
        return total([product(rest), *parts] if rest else parts)

    roots = rewrite(roots, rule)
    raw = any(node.op == "input" and node.attr >= width for node in ancestors(roots))
    return roots, np.concatenate(blocks, axis=1) if blocks else None, raw
