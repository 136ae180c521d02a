"""Cuts a step into stages, each of which runs for many steps before the next begins.

Products with weights and recurrences come in an order that their dependencies allow. The arithmetic between
them has no state, and runs as late as it can.
"""

from collections.abc import Sequence
from typing import NamedTuple

from longlag.engine import tables
from longlag.engine.graph import REDUCTIONS, Node, ancestors, consumers, mixes_elements
from longlag.engine.plan.cycles import Cycles, Parts
from longlag.engine.plan.stages.shapes import Shaped, is_view


class Piece(NamedTuple):
    """The nodes of one stage. A recurrence has `parts` of the state, and a product is a stage by itself."""

    nodes: set[Node]
    parts: Parts = frozenset()


def partition(shaped: Shaped) -> list[Piece]:
    """The stages in order. Views, constants and outer products are in none: each stage repeats them."""
    cycles = Cycles(shaped.output, shaped.new_state)
    fixed = _products_and_recurrences(cycles, _merged(cycles, shaped))
    # Odd places are those of `fixed`. The arithmetic before each has the even place before it.
    places = {node: 2 * index + 1 for index, piece in enumerate(fixed) for node in piece.nodes}
    wanted = dict.fromkeys(cycles.nodes, 2 * len(fixed))
    for index, piece in enumerate(fixed):
        for part in piece.parts:
            wanted[shaped.new_state[part]] = min(wanted[shaped.new_state[part]], 2 * index + 1)
    repeated, loose = _repeated(cycles.nodes, shaped.output), [set[Node]() for _ in range(len(fixed) + 1)]
    for node in reversed(cycles.nodes):
        if node not in places and node not in repeated and node.op != "input":
            places[node] = wanted[node] // 2 * 2
            loose[places[node] // 2].add(node)
        for arg in node.args:
            wanted[arg] = min(wanted[arg], wanted[node], places.get(node, wanted[node]))
    pieces = [
        piece for nodes, after in zip(loose, [*fixed, None], strict=True) for piece in (Piece(nodes), after)
    ]
    return [
        Piece(piece.nodes - repeated, piece.parts)
        for piece in pieces
        if piece and (piece.nodes or piece.parts)
    ]


def _repeated(nodes: Sequence[Node], output: Node) -> set[Node]:
    """What costs less to compute again than to store: views, constants, and what is larger than it reads."""
    users = consumers(nodes)
    found = {node for node in nodes if node.op in ("weight", "literal") or is_view(node)}
    expanding = {n for n in found if not n.args or n.args[0].op == "weight" or tables.has_repeats(n.attr)}
    for node in nodes:
        elementwise = node.args and not mixes_elements(node)
        stored = node is output or any(user.op in ("gather", "product") for user in users[node])
        if elementwise and not stored and len(node.shape) > 1 and expanding.issuperset(node.args):
            expanding.add(node)
    return found | expanding


def _merged(cycles: Cycles, shaped: Shaped) -> list[Parts]:
    """The recurrences, with those joined that would hand each other a whole matrix at every step."""
    recurrences: list[Parts] = []
    for parts in cycles.recurrences:
        shapes = {shaped.layouts[part].shape for part in parts if shaped.layouts[part].ndim > 1}
        for index, other in enumerate(recurrences):
            both = parts | other
            later = {k for part in both for k in cycles.needs[part] - both if cycles.needs[k] & both}
            alike = any(shaped.layouts[part].shape in shapes for part in other)
            if alike and not later and all(node.op != "product" for node in cycles.between(both)):
                recurrences[index] = both
                break
        else:
            recurrences.append(parts)
    return recurrences


def _products_and_recurrences(cycles: Cycles, recurrences: list[Parts]) -> list[Piece]:
    pieces, done = list[Piece](), frozenset[int]()
    products = [node for node in cycles.nodes if node.op == "product"]
    taken = {node for parts in recurrences for node in cycles.between(parts)} | set(products)
    everything = frozenset(range(len(cycles.needs)))

    def waits_for(parts: Parts) -> int:
        """How many parts its read-out lacks, as a matrix's query may come from a convolution's window."""
        read = [cycles.reads[node] for node in _with_read_out(cycles, parts, everything, taken)]
        return len(frozenset[int]().union(*read) - done - parts)

    while True:
        pieces += [Piece({node}) for node in products if cycles.reads[node] <= done]
        products = [node for node in products if not cycles.reads[node] <= done]
        if not recurrences:
            return pieces
        ready = [parts for parts in recurrences if all(cycles.needs[part] <= done | parts for part in parts)]
        parts = min(ready, key=waits_for)
        done |= parts
        pieces.append(Piece(_with_read_out(cycles, parts, done, taken), parts))
        taken.update(pieces[-1].nodes)
        recurrences = [other for other in recurrences if other != parts]


def _with_read_out(cycles: Cycles, parts: Parts, known: Parts, taken: set[Node]) -> set[Node]:
    """A recurrence's nodes, and those that read its matrices, up to where they are reduced to vectors."""
    inside = cycles.between(parts) | {n for n in cycles.nodes if n.op == "state" and n.attr in parts}
    large = {node for node in inside if node.op == "state" and len(node.shape) > 1}
    for node in cycles.nodes:
        if large.isdisjoint(node.args) or (node.op == "gather" and tables.has_repeats(node.attr)):
            continue
        if node not in inside:
            behind = ancestors([node], lambda other: other in inside or not cycles.reads[other] & parts)
            added = {other for other in behind if cycles.reads[other] & parts} - inside
            if not cycles.reads[node] <= known or not taken.isdisjoint(added):
                continue
            inside.update(added)
        if node.op not in REDUCTIONS:
            large.add(node)
    return inside
