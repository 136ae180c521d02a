"""Writes a trace's gathers as slices of rows where few are enough, and its reductions row by row."""

import itertools
from collections.abc import Sequence

import numpy as np

from longlag.engine.graph import (
    REDUCTIONS,
    Indices,
    Node,
    Step,
    Unsupported,
    gather,
    offsets,
    rewrite,
    row,
    scatter,
)
from longlag.engine.plan.rows.nodes import MOST_RUNS, cat, spread


def as_rows(step: Step, sliced: bool) -> tuple[list[Node], list[Node]]:
    """The old state, and the output followed by the new state. Without `sliced`, every gather stays one."""
    state = [row("state", node.width, attr=start) for start, node in offsets(step.state)]
    x = row("input", step.input.width, attr=0)
    taken: dict[Node, tuple[Sequence[Node], Indices]] = {}

    def take(args: Sequence[Node], table: Indices) -> Node:
        return (sliced and _slices(args, table)) or gather(args, table)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op in ("input", "state"):
            return x if node.op == "input" else state[node.attr]
        if node.op == "gather":
            taken[node] = args, node.attr
            return take(args, node.attr)
        if node.op not in REDUCTIONS or node.width == 1:
            return None
        whole = node.args[0]
        if node.width <= MOST_RUNS:
            parts, table = taken.get(whole, (args, np.arange(whole.width)))
            return cat([row(node.op, 1, [take(parts, line)]) for line in table.reshape(node.width, -1)])
        if node.op == "max":
            raise Unsupported(f"it takes more than {MOST_RUNS} maxima for each sample")
        return scatter(node.shape, [(args[0], np.arange(whole.width) // (whole.width // node.width))])

    return state, rewrite(step.roots, rule)


def _slices(args: Sequence[Node], table: Indices) -> Node | None:
    starts = [start for start, _ in offsets(args)]
    owners = np.searchsorted(starts, table, side="right") - 1
    steps = np.where(np.diff(owners) == 0, np.diff(table), -1)
    # A run goes through neighbouring columns, or repeats one.
    repeats = np.concatenate([[False], steps == 0]) | np.concatenate([steps == 0, [False]])
    goes_on = (steps == 0) | ((steps == 1) & ~repeats[:-1] & ~repeats[1:])
    edges = [0, *(np.flatnonzero(~goes_on) + 1), len(table)]
    if len(edges) > MOST_RUNS + 1:
        return None
    parts = []
    for first, end in itertools.pairwise(map(int, edges)):
        node, width = args[owners[first]], 1 if repeats[first] else end - first
        start = int(table[first]) - starts[owners[first]]
        part = node if width == node.width else row("slice", width, [node], start)
        parts.append(spread(part, end - first) if repeats[first] else part)
    return cat(parts)
