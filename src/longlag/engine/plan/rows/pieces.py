"""Removes slices and concatenations, by cutting every node wherever any of its users needs a cut.

An LSTM's `[batch, 4 * hidden]` sum becomes four nodes, so all that is left is arithmetic between whole nodes.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from longlag.engine.graph import (
    Node,
    Step,
    ancestors,
    apply,
    gather,
    literal,
    merge_equal,
    mixes_elements,
    offsets,
    product,
    rewrite,
    row,
    scatter,
    terms,
    total,
)
from longlag.engine.plan.rows.nodes import MOST_RUNS, spread
from longlag.engine.plan.rows.slices import as_rows

Cuts = dict[Node, set[int]]


def cut(step: Step) -> tuple[list[Node], list[Node]]:
    """The pieces of the output and of the new state. Old and new state are cut alike."""
    state, roots = as_rows(step, sliced=True)
    cuts = _cuts(state, roots)
    if cuts is None:
        # A shift by one column, as in a delay line, would cut the state into single columns.
        state, roots = as_rows(step, sliced=False)
        roots, cuts = rewrite(roots, _as_gather), defaultdict(set)
    pieces: dict[Node, list[Node]] = {}
    for node in ancestors(roots):
        edges = [0, *sorted(cuts[node]), node.width]
        pieces[node] = _pieces(node, [pieces[arg] for arg in node.args], list(itertools.pairwise(edges)))
    merged, outputs = merge_equal([piece for root in roots for piece in pieces[root]]), len(pieces[roots[0]])
    return merged[:outputs], merged[outputs:]


def _cuts(state: Sequence[Node], roots: Sequence[Node]) -> Cuts | None:
    """The inner cuts of each node, or None if there are too many."""
    cuts: Cuts = defaultdict(set)
    # (whole, start, part): part lines up with the columns of whole from start on.
    links = [(old, 0, new) for old, new in zip(state, roots[1:], strict=True)]
    for node in ancestors(roots):
        if node.op == "slice":
            links.append((node.args[0], node.attr, node))
        elif node.op == "cat":
            links += [(node, start, arg) for start, arg in offsets(node.args)]
        elif not mixes_elements(node) and node.op != "spread":
            links += [(node, 0, arg) for arg in node.args]
    count = -1
    while count < (count := sum(map(len, cuts.values()))):
        for whole, start, part in links:
            edges = {start + edge for edge in (0, *cuts[part], part.width)}
            cuts[whole] |= edges - {0, whole.width}
            cuts[part] |= {edge - start for edge in cuts[whole] if start < edge < start + part.width}
            if len(cuts[whole]) >= MOST_RUNS:
                return None
    return cuts


def _pieces(node: Node, args: list[list[Node]], spans: list[tuple[int, int]]) -> list[Node]:
    match node.op:
        case "input" | "state":
            return [row(node.op, b - a, attr=node.attr + a) for a, b in spans]
        case "literal":
            return [literal(node.attr, (b - a,)) for a, b in spans]
        case "weight":
            return [row("weight", b - a, attr=node.attr[a:b]) for a, b in spans]
        case "slice":
            return [piece for start, piece in offsets(args[0]) if 0 <= start - node.attr < node.width]
        case "cat":
            return [piece for arg in args for piece in arg]
        case "spread":
            return [spread(args[0][0], b - a) for a, b in spans]
        case "sum":
            return [total([row("sum", 1, [piece]) for piece in args[0]])]
        case "max":
            maxima = [row("max", 1, [piece]) for piece in args[0]]
            return [functools.reduce(functools.partial(apply, "maximum"), maxima)]
        case "gather":
            return [_gather([piece for arg in args for piece in arg], node.attr[a:b]) for a, b in spans]
        case "product" | "scatter":
            blocks = [
                (piece, table[start : start + piece.width])
                for (_, table), arg in zip(terms(node), args, strict=True)
                for start, piece in offsets(arg)
            ]
            if node.op == "product":
                return [product((piece, block[:, a:b]) for piece, block in blocks) for a, b in spans]
            return [
                scatter((b - a,), ((piece, np.where((a <= t) & (t < b), t - a, -1)) for piece, t in blocks))
                for a, b in spans
            ]
    return [apply(node.op, *operands) for operands in zip(*args, strict=True)]


def _gather(pieces: Sequence[Node], table: np.ndarray) -> Node:
    """A gather from those pieces that the table reads."""
    owners = np.searchsorted([start for start, _ in offsets(pieces)], table, side="right") - 1
    read = np.isin(np.arange(len(pieces)), owners)
    skipped = np.cumsum([0 if used else piece.width for piece, used in zip(pieces, read, strict=True)])
    return gather(list(itertools.compress(pieces, read)), table - skipped[owners])


def _as_gather(node: Node, args: tuple[Node, ...]) -> Node | None:
    return gather(args, np.arange(node.width)) if node.op == "cat" else None
