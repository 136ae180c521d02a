"""Where a step's values lie in memory. A place is the name of a sample's row and a column in it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from longlag.engine.cpu.codegen.target import target
from longlag.engine.cpu.products import stride
from longlag.engine.emit.weights import Packer
from longlag.engine.graph import Node, aligned
from longlag.engine.plan.rows.plan import Plan

Place = tuple[str, int]


def runs(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """(start, length) spans, sorted, with neighbours joined."""
    joined: list[tuple[int, int]] = []
    for start, length in sorted(spans):
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + length
        else:
            joined.append((start, length))
    return joined


class Memory:
    """The places of one direction's step. Values pass between its loops through the `work` row."""

    def __init__(self, plan: Plan, packer: Packer, backward: bool) -> None:
        self.plan, self.packer, self.backward = plan, packer, backward
        self.step = step = plan.backward if backward else plan.forward
        self.work_width = 0
        self.homes: dict[Node, Place] = {}
        self.results: dict[Node, list[Place]] = defaultdict(list)
        for row, start, placed in [
            ("kept" if backward else "tape", 0, step.kept),
            ("leaving", 0, step.carried) if backward else ("following", plan.state_at, step.carried),
            ("result", 0, step.emitted),
        ]:
            for column, node in placed:
                self.results[node].append((row, start + column))
        self._leaves = {
            "input": ("tape", plan.input_at),
            "one": ("tape", plan.state_at - 1),
            "state": ("tape", plan.state_at),
            "next": ("following", plan.state_at),
            "saved": ("tape", 0),
            "d_output": ("source", 0),
            "d_state": ("arriving", 0),
        }
        carry = stride(sum(plan.state_widths))
        # The rows that lie at a fixed distance from sample to sample, as a product needs them.
        self.strides = {
            "tape": str(stride(plan.tape_width)),
            "kept": str(stride(plan.kept_width)),
            "work": "WORK",
            "arriving": str(carry),
            "leaving": str(carry),
        }

    def address(self, row: str) -> str:
        """Source for where sample `r`'s row starts."""
        if row in self.strides:
            return f"{row} + r * {self.strides[row]}"
        return {
            "following": f"(following if r < going else last) + r * {self.strides['tape']}",
            "source": "word(table, 4 * r) + source_at",
            "result": "word(table, 4 * r + 1) + result_at",
            "weights": "weights",
        }[row]

    def home(self, node: Node) -> Place:
        """Where a leaf, or a value that has been stored, can be read."""
        if node.op == "weight" and node not in self.homes:
            self.homes[node] = "weights", self.packer.add(node.attr)
        if node in self.homes:
            return self.homes[node]
        row, start = self._leaves[node.op]
        return row, start + (node.attr or 0)

    def is_strided(self, node: Node) -> bool:
        return node.op != "literal" and self.home(node)[0] in self.strides

    def allocate(self, width: int) -> Place:
        self.work_width += aligned(width)
        return "work", self.work_width - aligned(width)

    def place_products(self, nodes: Sequence[Node]) -> Place:
        """Side by side in the work row, or straight in the carried gradient if whole vectors fit there."""
        width = sum(node.width for node in nodes)
        direct = [place for place in self.results.get(nodes[0], []) if place[0] == "leaving"]
        if (
            direct
            and len(nodes) == 1
            and (width % target().lanes == 0 or width == sum(self.plan.state_widths))
        ):
            self.results[nodes[0]].remove(direct[0])
            start = direct[0]
        else:
            start = self.allocate(width)
        column = start[1]
        for node in nodes:
            self.homes[node] = start[0], column
            column += node.width
        return start
