"""A step as a sequence of stages: products with weights, arithmetic without a state, and recurrences.

Values pass between stages as streams, with a row for each step. A stream is named by the node that it holds.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from longlag.engine.graph import Indices, Node, Step, ancestors, gather, product, rewrite, row
from longlag.engine.plan.cycles import Cycles
from longlag.engine.plan.stages.backward import with_backward
from longlag.engine.plan.stages.partition import partition
from longlag.engine.plan.stages.shapes import give_shapes
from longlag.engine.plan.stages.stage import Stage, extract


@dataclass(frozen=True)
class Product:
    """`result = operand @ matrix`, between two streams."""

    operand: Node
    result: Node
    matrix: Indices


@dataclass(frozen=True)
class StagedPlan:
    input: Node
    output: Node
    stages: list[Product | Stage]


def make_staged_plan(step: Step, split: Callable[[Stage], Stage]) -> StagedPlan:
    """Plan a traced step. `split` cuts a recurrence into the groups that suit a processor."""
    output, *new_state = _prepare_products(step)
    shaped = give_shapes(replace(step, output=output, new_state=new_state))
    pieces = partition(shaped)
    homes = {node: index for index, piece in enumerate(pieces) for node in piece.nodes}
    stages: list[Product | Stage] = []
    wanted = {shaped.output}
    for piece in reversed(pieces):
        node = next(iter(piece.nodes), None)
        if node and node.op == "product":
            stages.insert(0, Product(node.args[0], node, node.attr[0]))
            wanted.add(node.args[0])
        elif piece.parts or not wanted.isdisjoint(piece.nodes):
            stage = extract(piece, shaped, homes, wanted)
            wanted.update(source.value for source in stage.forward.reads)
            stages.insert(
                0, with_backward(split(stage) if stage.state else stage, step.trainable, step.differentiable)
            )
    return StagedPlan(shaped.input, shaped.output, stages)


def _prepare_products(step: Step) -> list[Node]:
    """The roots with the products of one operand joined, and those inside a recurrence as sums."""
    recurrent = Cycles(step.output, step.new_state).recurrent_products()
    by_operand: dict[Node, list[Node]] = defaultdict(list)
    # Wide results that fill whole vectors come first, so that they stay aligned.
    for node in sorted(ancestors(step.roots), key=lambda node: node.width % 16 != 0):
        if node.op == "product" and node not in recurrent:
            by_operand[node.args[0]].append(node)
    joined: dict[Node, Node] = {}

    def rule(node: Node, args: Sequence[Node]) -> Node | None:
        if node.op != "product":
            return None
        if node in recurrent:
            (matrix,), depth = node.attr, args[0].width
            repeated = gather(args, np.tile(np.arange(depth), node.width))
            return row("sum", node.width, [repeated * row("weight", matrix.size, attr=matrix.T.ravel())])
        members = by_operand[node.args[0]]
        if node.args[0] not in joined:
            joined[node.args[0]] = product([(args[0], np.hstack([member.attr[0] for member in members]))])
        start = sum(member.width for member in members[: members.index(node)])
        return gather([joined[node.args[0]]], start + np.arange(node.width))

    return rewrite(step.roots, rule)
