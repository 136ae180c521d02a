"""What a kernel computes at each step, forward and backward. Nothing here knows a processor.

The forward pass writes one record to a tape for each sample and step: `[input | 1 | old state | saved]`.
The backward pass reads it, computes the rest again, and keeps the cotangents of all products, so that the
gradient of the weights is `tape.T @ kept` over many steps at once.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longlag.engine.graph import (
    Indices,
    Node,
    Step,
    aligned,
    ancestors,
    consumers,
    literal,
    mixes_elements,
    offsets,
    rewrite,
    row,
    terms,
)
from longlag.engine.plan.arithmetic import expand, fuse_multiplies, untapped
from longlag.engine.plan.derivative import differentiate
from longlag.engine.plan.rows import pieces, products
from longlag.engine.plan.rows.nodes import ONE, RULES

Placed = list[tuple[int, Node]]
_COMPARISONS = ("eq", "le", "lt", "floor")


class Outer(NamedTuple):
    """The constants at `indices` get the gradient `operand.T @ cotangent`, summed over steps and samples."""

    operand: Node
    cotangent: Node
    indices: Indices


@dataclass(frozen=True)
class Pass:
    """One direction's step. Each result is a list of nodes with their first columns."""

    emitted: Placed
    """The output; backward, the gradient of the input."""
    carried: Placed
    """The new state; backward, the gradient of the old one."""
    kept: Placed
    """What goes on the tape; backward, the cotangents."""

    def roots(self) -> list[Node]:
        return [node for _, node in (*self.emitted, *self.carried, *self.kept)]

    def expanded(self) -> "Pass":
        nodes = iter(expand(self.roots()))
        return Pass(
            *([(at, next(nodes)) for at, _ in placed] for placed in (self.emitted, self.carried, self.kept))
        )


@dataclass(frozen=True)
class Plan:
    forward: Pass
    backward: Pass
    outers: list[tuple[int, int, Indices]]
    """For each block of weights: its operand's column on the tape, its cotangent's, and its indices."""
    trainable: NDArray[np.bool_]
    projections: list[tuple[int, Indices]]
    """Matrices that multiply the input beforehand, for all steps at once, each with its first column."""
    keeps_input: bool
    """Whether the input itself follows its projections."""
    input_width: int
    state_widths: list[int]
    output_width: int
    state_at: int
    """The old state's first column on the tape. The input and the 1 end there."""
    tape_width: int
    kept_width: int

    @property
    def input_at(self) -> int:
        return self.state_at - 1 - self.input_width


def make_plan(step: Step, project: bool = False, for_gpu: bool = False) -> Plan:
    """Plan a traced step.

    With `project`, the products of the input are left to the caller, and the tape leaves the input out.
    On a CPU the backward step finds the new state in the next record. A GPU's compiler rounds as it likes, so
    there the values that are compared go on the tape.
    """
    outputs, new_state = pieces.cut(step)
    roots, projections, keeps_input = [*outputs, *new_state], list[tuple[int, Indices]](), True
    if project:
        roots, projections, keeps_input = products.hoist(roots)
    input_width = sum(matrix.shape[1] for _, matrix in projections) + keeps_input * step.input.width
    roots = fuse_multiplies(products.merge(roots))
    emitted, carried = offsets(roots[: len(outputs)]), offsets(roots[len(outputs) :])
    d_input, d_state, outers = _backward(emitted, carried, step.trainable)
    if not (step.differentiable or for_gpu):
        d_input, d_state, outers = [], [], []

    state_widths = [part.width for part in step.state]
    state_at = aligned(1 if project else input_width + 1)
    nexts = [] if for_gpu else [(at, same) for at, node in carried for same in untapped(node) if same.args]
    free = {node: row("next", node.width, attr=at) for at, node in nexts}
    backward_roots = [*(node for _, node in (*d_input, *d_state)), *(outer.cotangent for outer in outers)]
    operands = [outer.operand for outer in outers if outer.operand.op not in ("input", "one", "state")]
    if for_gpu:
        compared = [arg for node in ancestors(backward_roots) if node.op in _COMPARISONS for arg in node.args]
        operands += [node for node in ancestors(roots) if node in compared and node.args]
    saved = offsets(_to_save(roots, backward_roots, operands, list(free)), state_at + sum(state_widths))
    loads = free | {node: row("saved", node.width, attr=at) for at, node in saved}
    backward_roots = products.merge(rewrite(backward_roots, lambda node, _: loads.get(node)))
    results = iter(fuse_multiplies(backward_roots, lambda node: node.op in ("d_output", "d_state")))
    d_input, d_state = ([(at, next(results)) for at, _ in placed] for placed in (d_input, d_state))
    cotangents = list(results)
    kept = offsets(dict.fromkeys(cotangents))

    def tape_column(node: Node) -> int:
        starts = {"input": state_at - 1 - input_width, "one": state_at - 1, "state": state_at}
        return starts[node.op] + (node.attr or 0) if node.op in starts else int(loads[node].attr)

    kept_at = {node: at for at, node in kept}
    return Plan(
        forward=Pass(emitted, carried, saved).expanded(),
        backward=Pass(d_input, d_state, kept).expanded(),
        outers=[
            (tape_column(o.operand), kept_at[g], o.indices) for o, g in zip(outers, cotangents, strict=True)
        ],
        trainable=step.trainable,
        projections=projections,
        keeps_input=keeps_input,
        input_width=input_width,
        state_widths=state_widths,
        output_width=step.output.width,
        state_at=state_at,
        tape_width=aligned(state_at + sum(state_widths) + sum(node.width for _, node in saved)),
        kept_width=aligned(sum(node.width for _, node in kept)),
    )


def _backward(
    emitted: Placed, carried: Placed, trainable: NDArray[np.bool_]
) -> tuple[Placed, Placed, list[Outer]]:
    seeds = [(node, row("d_output", node.width, attr=at)) for at, node in emitted]
    seeds += [(node, row("d_state", node.width, attr=at)) for at, node in carried]
    gradients, outers = differentiate(seeds, RULES), list[Outer]()
    for node, g in reversed(gradients.items()):
        if node.op in ("product", "weight"):
            uses = terms(node) if node.args else [(ONE, node.attr[None])]
            outers += [Outer(operand, g, indices) for operand, indices in uses if trainable[indices].any()]
    inputs = sorted(((n.attr, g) for n, g in gradients.items() if n.op == "input"), key=lambda pair: pair[0])
    states = {node.attr: gradient for node, gradient in gradients.items() if node.op == "state"}
    return inputs, [(at, states.get(at) or literal(0, node.shape)) for at, node in carried], outers


def _to_save(
    forward: Sequence[Node], backward: Sequence[Node], operands: Sequence[Node], free: Sequence[Node]
) -> list[Node]:
    """The forward nodes to put on the tape: no product is computed twice, and few activations are."""
    steps = ancestors(forward)
    known = set(steps)
    needed = [node for node in ancestors(backward, known.__contains__) if node in known]
    pinned = dict.fromkeys(operands)
    at_hand = {*pinned, *free}
    saved = {node for node in steps if mixes_elements(node)} - at_hand
    while True:
        again = ancestors(needed, (saved | at_hand).__contains__)
        saved &= set(again)
        users = consumers(again)
        # Saving a product's only reader in its place costs no more room and spares computing the reader.
        for node in again:
            readers = set(users[node]) - saved - at_hand
            if node in saved and node not in needed and [r.width for r in readers] == [node.width]:
                saved = saved - {node} | readers
                break
        else:
            return list(itertools.chain(pinned, (node for node in again if node in saved)))
