"""Writes the element-wise part of a stage: one pass over the samples, with vector loops along each row."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from longlag.engine.cpu.codegen.target import target
from longlag.engine.cpu.rows.memory import Memory, Place
from longlag.engine.emit.text import Source, expression, plus
from longlag.engine.graph import REDUCTIONS, Node, aligned
from longlag.engine.plan.rows.nodes import ONE
from longlag.engine.plan.rows.schedule import Stage


@dataclass
class _Loop:
    width: int
    optional: bool = False
    before: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    at_hand: set[Node] = field(default_factory=set)

    @property
    def lanes(self) -> int:
        """Two registers at a time where little is wasted by it, to hide the latency of long chains."""
        single, double = target().lanes, 2 * target().lanes
        if self.width >= double and aligned(self.width, double) <= 1.1 * aligned(self.width, single):
            return double
        return min(self.width, single)


class RowWriter:
    def __init__(self, write: Source, memory: Memory, optional: Collection[Node]) -> None:
        self._write, self._memory, self._optional = write, memory, optional
        self._names: dict[Node, str] = {}
        self._rows: set[str] = set()

    def copy_input(self) -> None:
        """Start the tape record with the input and the 1."""
        plan = self._memory.plan
        loop = _Loop(plan.input_width)
        loop.lines.append(f"x = load({self._at(('source', 0), 'j')}, {loop.lanes})")
        loop.lines += [f"store({self._at(('tape', plan.input_at), 'j')}, x)", *self._fetch(("source", 0))]
        loop.after.append(f"store({self._at(self._memory.home(ONE))}, full(1.0, 1))")
        self._write_pass([loop])

    def stage(self, stage: Stage, later: Sequence[Stage], first: bool) -> None:
        """The stage's element-wise nodes and stores, and the reductions that open the next stage."""
        reductions = [node for node in later[0].mixed if node.op in REDUCTIONS] if later else []
        multiplied = dict.fromkeys(
            a for s in later for n in s.mixed if n.op not in REDUCTIONS for a in n.args
        )
        leaves = [node for node in (*self._memory.results, *multiplied) if first and not node.args]
        # Single columns come first, as rows spread them. Then each stored activation of a product gets a
        # loop of its own: the processor overlaps the passes of a short loop far better than a long one's.
        groups: dict[tuple[bool, int, int], list[Node]] = defaultdict(list)
        for node in dict.fromkeys([*leaves, *stage.mixed, *stage.elementwise, *reductions]):
            alone = len(node.args) == 1 and node.args[0].op == "product" and node in self._memory.results
            width = node.args[0].width if node in reductions else node.width
            rank = -node.serial if alone and node in stage.elementwise and node.op != "spread" else 0
            groups[node in self._optional, width, rank].append(node)
        loops, keys = [], sorted(groups)
        afterwards = [node for s in later for node in (*s.mixed, *s.elementwise) if node not in reductions]
        for index, key in enumerate(keys):
            readers = [*(node for other in keys[index + 1 :] for node in groups[other]), *afterwards]
            wanted = {arg for node in readers for arg in node.args}
            loops.append(loop := _Loop(key[1], key[0]))
            for node in groups[key]:
                if node in reductions:
                    self._reduce(loop, node)
                else:
                    self._compute(loop, node, node in wanted, node in multiplied)
        self._write_pass([loop for loop in loops if loop.lines])

    def _compute(self, loop: _Loop, node: Node, wanted: bool, multiplied: bool) -> None:
        memory = self._memory
        computed = bool(node.args) and node not in memory.homes
        if node.op == "spread":
            (arg,) = node.args
            scalar = f"full({arg.attr}" if arg.op == "literal" else f"spread({self._at(memory.home(arg))}"
            loop.before.append(f"{self._name(node)} = {scalar}, {loop.lanes})")
        elif computed:
            args = [self._value(loop, arg) for arg in node.args]
            loop.lines.append(f"{self._name(node)} = {expression(node.op, args)}")
        if computed:
            loop.at_hand.add(node)
        stores, home = list(memory.results.get(node, [])), None
        if (computed and wanted) or (multiplied and not memory.is_strided(node)):
            home = next((place for place in stores if place[0] in memory.strides), None)
            if home is None:
                stores.append(home := memory.allocate(loop.width))
        for place in stores:
            line = f"store({self._at(place, 'j')}, {self._value(loop, node)})"
            if memory.backward and place[0] == "result" and not loop.optional:
                loop.lines += ["if with_input:", f"    {line}"]
            else:
                loop.lines += [line, *self._fetch(place)]
        if home:
            memory.homes[node] = home

    def _reduce(self, loop: _Loop, node: Node) -> None:
        total, part = f"{self._name(node)}_lanes", self._value(loop, node.args[0])
        if node.op == "sum":
            loop.before.append(f"{total} = full(0.0, {loop.lanes})")
            fresh = f"skip({part}, i - j)" if loop.width % loop.lanes else part
            loop.lines.append(f"{total} = {total} + {fresh}")
        else:
            loop.before.append(f"{total} = full(-inf, {loop.lanes})")
            loop.lines.append(f"{total} = maximum({total}, {part})")
        home = self._memory.homes[node] = self._memory.allocate(1)
        loop.after.append(f"store({self._at(home)}, row_{node.op}({total}))")

    def _value(self, loop: _Loop, node: Node) -> str:
        if node.op == "literal":
            return f"full({node.attr}, {loop.lanes})"
        if node not in loop.at_hand:
            loop.at_hand.add(node)
            home = self._memory.home(node)
            loop.lines += [
                f"{self._name(node)} = load({self._at(home, 'j')}, {loop.lanes})",
                *self._fetch(home),
            ]
        return self._name(node)

    def _fetch(self, place: Place) -> list[str]:
        """The caller's rows lie far apart, so the hardware cannot foresee the steps to come."""
        plan, backward = self._memory.plan, self._memory.backward
        if place[0] not in ("source", "result"):
            return []
        width = plan.output_width if (place[0] == "source") == backward else plan.input_width
        return [f"prefetch({self._at(place, 'j')} {'-' if backward else '+'} {max(2 * width, 32)})"]

    def _write_pass(self, loops: Sequence[_Loop]) -> None:
        write, rows, self._rows = self._write, sorted(self._rows), set()
        if not loops:
            return
        all_optional = all(loop.optional for loop in loops)
        with write.block("if with_input" if all_optional else None), write.block("for r in range(rows)"):
            write(*(f"{row}_r = {self._memory.address(row)}" for row in rows))
            for loop in loops:
                width, lanes = loop.width, loop.lanes
                with write.block("if with_input" if loop.optional and not all_optional else None):
                    write(*loop.before)
                    # The last vector of a row overlaps the one before, so no loop needs a remainder.
                    with write.block(f"for {'i' if width % lanes else 'j'} in range(0, {width}, {lanes})"):
                        write(*([f"j = min(i, {width - lanes})"] if width % lanes else []), *loop.lines)
                    write(*loop.after)

    def _at(self, place: Place, column: str = "") -> str:
        self._rows.add(place[0])
        return plus(f"{place[0]}_r", place[1], column)

    def _name(self, node: Node) -> str:
        return self._names.setdefault(node, f"v{len(self._names)}")
