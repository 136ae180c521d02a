"""Removes slices and concatenations, by cutting every node wherever any of its users needs a cut.

An LSTM's `[batch, 4 * hidden]` sum becomes four nodes, so all that is left is arithmetic between whole nodes.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict

import numpy as np

from longlag.engine.graph import (
    Node,
    ancestors,
    apply,
    literal,
    mixes_columns,
    offsets,
    product,
    rewrite,
    spread,
    terms,
    total,
)
from longlag.engine.rows import MOST_RUNS, selection
from longlag.engine.trace import Trace

Cuts = dict[Node, set[int]]


def cut(trace: Trace) -> tuple[list[Node], list[Node]]:
    """The pieces of the output and of the new state. Old and new state are cut alike."""
    cuts = _cuts(trace)
    if cuts is None:
        # A shift by one column, as in a delay line, would cut the state into single columns.
        output, *new_state = rewrite([trace.output, *trace.new_state], _as_product)
        return cut(dataclasses.replace(trace, output=output, new_state=new_state))
    pieces: dict[Node, list[Node]] = {}
    for node in ancestors([trace.output, *trace.new_state]):
        edges = [0, *sorted(cuts[node]), node.width]
        pieces[node] = _pieces(node, [pieces[arg] for arg in node.args], list(itertools.pairwise(edges)))
    return pieces[trace.output], [piece for part in trace.new_state for piece in pieces[part]]


def _cuts(trace: Trace) -> Cuts | None:
    """The inner cuts of each node, or None if there are too many."""
    cuts: Cuts = defaultdict(set)
    # (whole, start, part): part lines up with the columns of whole from start on.
    links = [(old, 0, new) for old, new in zip(trace.state, trace.new_state, strict=True)]
    for node in ancestors([trace.output, *trace.new_state]):
        if node.op == "slice":
            links.append((node.args[0], node.attr, node))
        elif node.op == "cat":
            links += [(node, start, arg) for start, arg in offsets(node.args)]
        elif not mixes_columns(node) and node.op != "spread":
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
            return [Node(node.op, b - a, attr=node.attr + a) for a, b in spans]
        case "literal":
            return [literal(node.attr, b - a) for a, b in spans]
        case "weight":
            return [Node("weight", b - a, attr=node.attr[a:b]) for a, b in spans]
        case "slice":
            return [piece for start, piece in offsets(args[0]) if 0 <= start - node.attr < node.width]
        case "cat":
            return [piece for arg in args for piece in arg]
        case "spread":
            return [spread(args[0][0], b - a) for a, b in spans]
        case "sum":
            return [total([Node("sum", 1, (piece,)) for piece in args[0]])]
        case "max":
            maxima = [Node("max", 1, (piece,)) for piece in args[0]]
            return [functools.reduce(functools.partial(apply, "maximum"), maxima)]
        case "product":
            blocks = [
                (piece, matrix[start : start + piece.width])
                for (_, matrix), arg in zip(terms(node), args, strict=True)
                for start, piece in offsets(arg)
            ]
            return [product((piece, block[:, a:b]) for piece, block in blocks) for a, b in spans]
    return [apply(node.op, *operands) for operands in zip(*args, strict=True)]


def _as_product(node: Node, args: tuple[Node, ...]) -> Node | None:
    columns = np.arange(node.width)
    if node.op == "slice":
        return product([(args[0], selection(args[0].width, columns + node.attr))])
    if node.op == "cat":
        return product((arg, selection(arg.width, columns - start)) for start, arg in offsets(args))
    return None
