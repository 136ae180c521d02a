"""Finds a step's recurrences: the parts of the state that feed each other, and the nodes between them."""

from collections.abc import Sequence

from longlag.engine.graph import Node, ancestors

Parts = frozenset[int]


class Cycles:
    def __init__(self, output: Node, new_state: Sequence[Node]) -> None:
        self.nodes = ancestors([output, *new_state])
        self.reads: dict[Node, Parts] = {}
        """The parts of the old state that each node depends on."""
        for node in self.nodes:
            own = [node.attr] if node.op == "state" else []
            self.reads[node] = frozenset(own).union(*(self.reads[arg] for arg in node.args))
        self._fed_by = [set(ancestors([new])) for new in new_state]
        self.needs = [self.reads[new] | {part} for part, new in enumerate(new_state)]
        """The parts that each part depends on over any number of steps, with itself."""
        for _ in new_state:
            self.needs = [needs.union(*(self.needs[part] for part in needs)) for needs in self.needs]
        self.recurrences = list(
            dict.fromkeys(
                frozenset(other for other in needs if part in self.needs[other])
                for part, needs in enumerate(self.needs)
            )
        )

    def between(self, parts: Parts) -> set[Node]:
        """The nodes on a way from these parts of the old state to those of the new one."""
        return {node for part in parts for node in self._fed_by[part] if self.reads[node] & parts}

    def recurrent_products(self) -> set[Node]:
        """The products with weights that cannot run for several steps at once."""
        return {node for parts in self.recurrences for node in self.between(parts) if node.op == "product"}
