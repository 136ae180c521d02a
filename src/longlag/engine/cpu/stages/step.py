"""Writes one step of a stage."""

from collections.abc import Mapping

from longlag.engine import tables
from longlag.engine.cpu.moves import Tables
from longlag.engine.cpu.stages.memory import Memory
from longlag.engine.cpu.stages.nests import NestWriter
from longlag.engine.cpu.stages.schedule import Copy, Schedule, Store
from longlag.engine.emit.text import Source, plus
from longlag.engine.graph import Node, Shape, Unsupported, aligned, ancestors
from longlag.engine.plan.stages.shapes import is_view
from longlag.engine.plan.stages.stage import Access, Body

Places = Mapping[tuple[str, int], str]
"""The address of each leaf of a recurrence, by its op and attr, and of each result: `carried` or `kept`."""


class StepWriter:
    def __init__(self, write: Source, memory: Memory, moves: Tables) -> None:
        self._write, self._memory, self._moves = write, memory, moves
        self.work_size = 0
        """The floats at `work` that values need between the nests of any step."""

    def write(self, body: Body, places: Places) -> None:
        self._used, self._rows = 0, dict[str, str]()
        results = [
            Store(
                node,
                self._row(target),
                target.table(),
                target.gradient and self._memory.accumulates(target.value),
            )
            for target, node in body.writes
        ]
        own = [(("carried", part), node) for part, node in body.carried.items()]
        own += [(("kept", number), node) for number, node in enumerate(body.kept)]
        results[:0] = [Store(node, places[key], tables.places(node.shape)) for key, node in own]
        leaves = [node for node in ancestors(body.roots) if not node.args and node.op != "literal"]
        self._homes = {
            node: self._row(node.attr) if node.op == "read" else places[node.op, node.attr] for node in leaves
        }
        schedule = Schedule(results, self._homes, self._allocate)
        self._write(*(f"clear({self._homes[node]}, {node.width})" for node in schedule.cleared))
        for step in schedule.steps():
            if isinstance(step, Copy):
                (node, result, to, add), taken = step
                source, steps = self._locate(node)
                taken = tables.strided(node.shape, steps).ravel()[taken]
                self._moves.write_copy(result, source, to.ravel(), taken.ravel(), add)
            else:
                NestWriter(self._write, step, self._locate, self._allocate).write()

    def _row(self, source: Access) -> str:
        row = self._memory.row(source)
        if row not in self._rows:
            self._rows[row] = f"row{len(self._rows)}"
            self._write(f"{self._rows[row]} = {row}")
        return self._rows[row]

    def _allocate(self, size: int) -> str:
        start, self._used = self._used, self._used + aligned(size)
        self.work_size = max(self.work_size, self._used)
        return plus("work", start)

    def _locate(self, node: Node) -> tuple[str, Shape]:
        if node.op == "read":
            return plus(self._homes[node], node.attr.first), node.attr.strides
        if is_view(node):
            address, steps = self._locate(node.args[0])
            table = tables.strided(node.args[0].shape, steps).ravel()[node.attr]
            if (found := tables.strides(table)) is None:
                raise Unsupported("it reshapes a strided part of a matrix")
            return plus(address, int(table.flat[0])), found
        return self._homes[node], tables.strides(tables.places(node.shape)) or ()
