"""One stage as a graph of its own, which reads and writes the values that pass between stages.

| op | attr | value |
|---|---|---|
| `read` | an `Access` | elements of a value of another stage, of its gradient, or of a weight |
| `state`, `next`, `d_state` | a part's number | its old value, its new value, and that one's gradient |
| `kept` | a number | a forward value that the backward step finds stored |
| `dot` | axes | the sum over those axes of the products of its arguments, taken in pairs |
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from longlag.engine import tables
from longlag.engine.graph import Indices, Node, Shape, ancestors, merge_equal
from longlag.engine.plan.stages.partition import Piece
from longlag.engine.plan.stages.shapes import Shaped, is_view


@dataclass(frozen=True)
class Access:
    """Strided elements of a value. Each axis of the stage's groups moves them by one of `group_strides`."""

    value: Node
    shape: Shape
    strides: Shape
    first: int = 0
    group_strides: Shape = ()
    gradient: bool = False

    def table(self, groups: Shape = ()) -> Indices:
        """The places of the first group's elements or, with the numbers of groups, of all."""
        steps = self.group_strides[: len(groups)]
        return tables.strided((*groups, *self.shape), (*steps, *self.strides), self.first)


def access(value: Node, table: Indices) -> Access:
    return Access(value, table.shape, tables.strides(table) or (), int(table.flat[0]))


def read(source: Access) -> Node:
    return Node("read", source.shape, attr=source)


@dataclass(frozen=True)
class Body:
    """What one step of a stage computes."""

    writes: list[tuple[Access, Node]] = field(default_factory=list)
    carried: dict[int, Node] = field(default_factory=dict)
    """The new value of each part of the state; backward, the gradient of its old value."""
    kept: list[Node] = field(default_factory=list)

    @property
    def roots(self) -> list[Node]:
        return [*(node for _, node in self.writes), *self.carried.values(), *self.kept]

    @property
    def reads(self) -> list[Access]:
        return [node.attr for node in ancestors(self.roots) if node.op == "read"]

    def with_roots(self, roots: Sequence[Node]) -> "Body":
        new = iter(roots)
        writes = [(target, next(new)) for target, _ in self.writes]
        return Body(writes, {part: next(new) for part in self.carried}, list(new))


@dataclass(frozen=True)
class Stage:
    """Arithmetic, with or without a state. Its groups, such as heads, do not depend on each other."""

    forward: Body
    state: dict[int, Access]
    """Where a group's elements lie in each of the cell's parts of the state."""
    groups: Shape = ()
    again: Body = field(default_factory=Body)
    """The step that computes the states between two stored ones, and what else the backward step needs."""
    backward: Body = field(default_factory=Body)


def extract(piece: Piece, shaped: Shaped, homes: Mapping[Node, int], wanted: Collection[Node]) -> Stage:
    """The stage that writes those of its nodes that are `wanted`. `homes` has the nodes of all stages."""
    written = [node for node in sorted(piece.nodes, key=lambda node: node.serial) if node in wanted]
    parts = sorted(piece.parts)
    roots = [*written, *(shaped.new_state[part] for part in parts)]

    def outside(node: Node) -> bool:
        return node.op in ("input", "weight") or (node in homes and node not in piece.nodes)

    new: dict[Node, Node] = {}
    for node in ancestors(roots, outside):
        if outside(node):
            new[node] = read(access(node, tables.places(node.shape)))
        elif is_view(node) and outside(node.args[0]):
            new[node] = read(access(node.args[0], node.attr))
        else:
            new[node] = Node(node.op, node.shape, tuple(new[arg] for arg in node.args), node.attr)
    body = Body(
        [(access(node, tables.places(node.shape)), node) for node in written], dict.fromkeys(parts, roots[0])
    )
    state = {part: access(shaped.new_state[part], shaped.layouts[part]) for part in parts}
    return Stage(body.with_roots(merge_equal([new[root] for root in roots])), state)
