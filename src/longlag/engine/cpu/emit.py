"""Writes a plan as Numba source: one step forward, one backward, and the sum of the weight gradients."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from longlag.engine.cpu import job
from longlag.engine.cpu.target import target
from longlag.engine.graph import ZERO, Indices, Node, terms
from longlag.engine.plan import Pass, Plan, aligned
from longlag.engine.schedule import Stage, for_input_only, schedule
from longlag.engine.text import Source, expression, plus
from longlag.engine.weights import Packer

# A panel of this many rows of weights stays in the first-level cache while all samples pass it.
_DEPTH = 256
Place = tuple[str, int]  # a row's name and a column


def stride(columns: int) -> int:
    """An odd number of cache lines, so that successive rows fall into different cache sets."""
    return aligned(columns) | 16


@dataclass
class Program:
    """The source of a plan, and the layout of memory that it expects."""

    plan: Plan
    source: Source = field(default_factory=Source)
    packer: Packer = field(default_factory=Packer)
    work_width: int = 16
    sums_size: int = 16

    def __post_init__(self) -> None:
        plan = self.plan
        self.tape_width, self.kept_width = stride(plan.tape_width), stride(plan.kept_width)
        self.carry_width = stride(sum(plan.state_widths))
        self.source("from longlag.engine.cpu import vector as fn", "")
        _Step(self, plan.forward, backward=False).write()
        _Step(self, plan.backward, backward=True).write()
        self.sum_places = self._write_outer()
        self.source("", f"WORK = {self.work_width}", "ROUTINES = [forward, backward, outer]")

    def _write_outer(self) -> list[Indices]:
        """Returns where each of the plan's outer products is found among the sums."""
        operands: dict[tuple[int, int], set[tuple[int, int]]] = defaultdict(set)
        for row, column, indices in self.plan.outers:
            operands[column, indices.shape[1]].add((row, indices.shape[0]))
        cotangents: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for span, rows in operands.items():
            for run in _runs(rows):
                cotangents[run].append(span)
        places = np.zeros((self.plan.tape_width, self.plan.kept_width), np.int32)
        with self.source.block(f"def outer({job.OUTER})"):
            for (row, height), spans in cotangents.items():
                for column, width in _runs(spans):
                    panels, start = [], self.sums_size
                    for panel in target().panels(width):
                        panels.append(self.sums_size + np.arange(height * panel).reshape(height, panel))
                        self.sums_size += height * panel
                    places[row : row + height, column : column + width] = np.hstack(panels)[:, :width]
                    a, b = f"tape + {row}, {self.tape_width}, {height}", f"kept + {column}, {self.kept_width}"
                    self.source(f"fn.call(accumulate, (rows, {a}, {b}, sums + {start}, {_vectors(width)}))")
        self.sums_size = aligned(self.sums_size)
        return [places[r : r + i.shape[0], c : c + i.shape[1]] for r, c, i in self.plan.outers]


class _Step:
    """Writes one direction's step. Values pass between its loops through rows in memory."""

    def __init__(self, program: Program, step: Pass, backward: bool) -> None:
        self.program, self.step, self.backward, self.write_line = program, step, backward, program.source
        self.stages = schedule(step)
        self.optional = for_input_only(step) if backward else set()
        plan, tape = program.plan, program.tape_width
        carried = ("leaving", 0) if backward else ("following", plan.state_at)
        self.results: dict[Node, list[Place]] = defaultdict(list)
        for (row, start), placed in [
            (("kept" if backward else "tape", 0), step.kept),
            (carried, step.carried),
            (("result", 0), step.emitted),
        ]:
            for column, node in placed:
                self.results[node].append((row, start + column))
        self.leaves = {
            "input": ("tape", plan.input_at),
            "one": ("tape", plan.state_at - 1),
            "state": ("tape", plan.state_at),
            "next": ("following", plan.state_at),
            "saved": ("tape", 0),
            "d_output": ("source", 0),
            "d_state": ("arriving", 0),
        }
        self.strides = {"tape": str(tape), "work": "WORK", "kept": str(program.kept_width)}
        self.strides |= dict.fromkeys(("arriving", "leaving"), str(program.carry_width))
        self.rows = {name: f"{name} + r * {width}" for name, width in self.strides.items()} | {
            "following": f"(following if r < going else last) + r * {tape}",
            "source": "fn.word(table, 4 * r) + source_at",
            "result": "fn.word(table, 4 * r + 1) + result_at",
            "weights": "weights",
        }
        self.homes: dict[Node, Place] = {}
        self.names: dict[Node, str] = {}
        self.work_width = 0

    def write(self) -> None:
        header = f"def backward({job.BACKWARD})" if self.backward else f"def forward({job.FORWARD})"
        self.write_line("")
        with self.write_line.block(header):
            if not self.backward:
                self._write_input()
            for index, stage in enumerate(self.stages):
                self._write_products([node for node in stage.mixed if node.op == "product"])
                self._write_rows(stage, self.stages[index + 1 :], first=index == 0)
        self.write_line("")
        self.program.work_width = max(self.program.work_width, stride(self.work_width))

    def _write_input(self) -> None:
        plan, body = self.program.plan, _Body()
        lanes = _lanes(plan.input_width)
        copy = (
            f"fn.store({body.at(self.leaves['input'], 'j')}, fn.load({body.at(('source', 0), 'j')}, {lanes}))"
        )
        body.loops.append(
            (
                None,
                plan.input_width,
                [],
                [copy],
                [f"fn.store({body.at(self.leaves['one'])}, fn.full(1.0, 1))"],
            )
        )
        self._write_body(body)

    def _write_products(self, products: Sequence[Node]) -> None:
        groups: dict[tuple[bool, tuple[tuple[Place, int], ...]], list[list[Indices]]] = defaultdict(list)
        members = defaultdict(list)
        for node in products:
            ordered = sorted(terms(node), key=lambda term: self._home(term[0]))
            key = node in self.optional, tuple((self._home(arg), arg.width) for arg, _ in ordered)
            groups[key].append([matrix for _, matrix in ordered])
            members[key].append(node)
        for key, nodes in members.items():
            optional, operands = key
            matrix = np.hstack([np.vstack(blocks) for blocks in groups[key]])
            row, column = self._place_products(nodes)
            out = f"{plus(row, column)}, {self.strides[row]}, {_vectors(matrix.shape[1])}"
            done = 0
            with self.write_line.block("if with_input" if optional else None):
                for (name, start), depth in _stretches(operands):
                    b = self.program.packer.add(_packed(matrix[done : done + depth]))
                    a = f"{plus(name, start)}, {self.strides[name]}, {depth}"
                    self.write_line(f"fn.call(multiply, (rows, {a}, weights + {b}, {out}, {int(done > 0)}))")
                    done += depth

    def _place_products(self, nodes: Sequence[Node]) -> Place:
        """Side by side in the work row, or straight in the carried gradient if whole vectors fit there."""
        direct = [place for place in self.results.get(nodes[0], []) if place[0] == "leaving"]
        width = sum(node.width for node in nodes)
        if direct and len(nodes) == 1:
            ends_row = direct[0][1] == 0 and width == sum(self.program.plan.state_widths)
            if ends_row or width % target().lanes == 0:
                self.results[nodes[0]].remove(direct[0])
                self.homes[nodes[0]] = direct[0]
                return direct[0]
        row, column = start = self._allocate(width)
        for node in nodes:
            self.homes[node] = row, column
            column += node.width
        return start

    def _write_rows(self, stage: Stage, later: Sequence[Stage], first: bool) -> None:
        """One pass over the samples, with a loop for each width: single columns first, as rows spread them."""
        reductions = [node for node in later[0].mixed if node.op != "product"] if later else []
        multiplied = {arg for s in later for node in s.mixed if node.op == "product" for arg in node.args}
        leaves = [
            node for node in (*self.results, *sorted(multiplied, key=lambda n: n.serial)) if not node.args
        ]
        nodes = list(dict.fromkeys([*(leaves if first else []), *stage.mixed, *stage.elementwise]))
        loops: dict[tuple[bool, int], list[Node]] = defaultdict(list)
        for node in nodes:
            loops[node in self.optional, node.width].append(node)
        for node in reductions:
            loops[node in self.optional, node.args[0].width].append(node)
        body = _Body()
        keys = sorted(loops)
        for index, key in enumerate(keys):
            readers = [node for k in keys[index + 1 :] for node in loops[k]]
            readers += [node for s in later for node in (*s.mixed, *s.elementwise) if node not in reductions]
            wanted = {arg for node in readers for arg in node.args}
            self._write_loop(body, key, loops[key], reductions, wanted, multiplied)
        self._write_body(body)

    def _write_loop(
        self,
        body: "_Body",
        key: tuple[bool, int],
        nodes: list[Node],
        reductions: list[Node],
        wanted: set[Node],
        multiplied: set[Node],
    ) -> None:
        optional, width = key
        lanes, before, lines, after = _lanes(width), list[str](), list[str](), list[str]()
        loaded: set[Node] = set()

        def value(node: Node) -> str:
            name = self._name(node)
            if node not in loaded:
                loaded.add(node)
                if node.op == "literal":
                    lines.append(f"{name} = fn.full({node.attr}, {lanes})")
                else:
                    lines.append(f"{name} = fn.load({body.at(self._home(node), 'j')}, {lanes})")
            return name

        for node in nodes:
            if node in reductions:
                total, part = f"{self._name(node)}_lanes", value(node.args[0])
                if node.op == "sum":
                    before.append(f"{total} = fn.full(0.0, {lanes})")
                    lines.append(
                        f"{total} = {total} + " + (f"fn.skip({part}, i - j)" if width % lanes else part)
                    )
                else:
                    before.append(f"{total} = fn.full(-1e39, {lanes})")
                    lines.append(f"{total} = fn.maximum({total}, {part})")
                self.homes[node] = self._allocate(1)
                after.append(f"fn.store({body.at(self.homes[node])}, fn.row_{node.op}({total}))")
                continue
            stores = list(self.results.get(node, []))
            computed = bool(node.args) and node not in self.homes
            if node.op == "spread":
                arg = node.args[0]
                scalar = f"full({arg.attr}" if arg.op == "literal" else f"spread({body.at(self._home(arg))}"
                before.append(f"{self._name(node)} = fn.{scalar}, {lanes})")
            elif computed:
                args = [value(arg) for arg in node.args]
                lines.append(f"{self._name(node)} = {expression(node.op, args)}")
            if computed:
                loaded.add(node)
            # A product reads rows at a fixed stride, which the caller's tensors and the next record lack.
            if computed or (node in multiplied and not self._strided(node)):
                home = next((place for place in stores if place[0] in self.strides), None)
                if home is None and (node in wanted or not computed):
                    stores.append(home := self._allocate(width))
            else:
                home = None
            for place in stores:
                line = f"fn.store({body.at(place, 'j')}, {value(node)})"
                guarded = self.backward and place[0] == "result" and not optional
                lines.extend(["if with_input:", f"    {line}"] if guarded else [line])
            if home:
                self.homes[node] = home
        if lines:
            body.loops.append(("if with_input" if optional else None, width, before, lines, after))

    def _write_body(self, body: "_Body") -> None:
        if not body.loops:
            return
        write = self.write_line
        all_optional = all(guard for guard, *_ in body.loops)
        with write.block("if with_input" if all_optional else None), write.block("for r in range(rows)"):
            write(*(f"{row}_r = {self.rows[row]}" for row in sorted(body.rows)))
            for guard, width, before, lines, after in body.loops:
                lanes = _lanes(width)
                with write.block(None if all_optional else guard):
                    write(*before)
                    # The last vector of a row overlaps the one before, so no loop needs a remainder.
                    with write.block(f"for {'i' if width % lanes else 'j'} in range(0, {width}, {lanes})"):
                        write(*([f"j = min(i, {width - lanes})"] if width % lanes else []), *lines)
                    write(*after)

    def _strided(self, node: Node) -> bool:
        return node.op != "literal" and self._home(node)[0] in self.strides

    def _home(self, node: Node) -> Place:
        if node in self.homes:
            return self.homes[node]
        if node.op == "weight":
            return self.homes.setdefault(node, ("weights", self.program.packer.add(node.attr)))
        row, start = self.leaves[node.op]
        return row, start + (node.attr or 0)

    def _allocate(self, width: int) -> Place:
        self.work_width += aligned(width)
        return "work", self.work_width - aligned(width)

    def _name(self, node: Node) -> str:
        return self.names.setdefault(node, f"v{len(self.names)}")


@dataclass
class _Body:
    """The loops of one pass over the samples: guard, width, and the lines before, inside and after each."""

    loops: list[tuple[str | None, int, list[str], list[str], list[str]]] = field(default_factory=list)
    rows: set[str] = field(default_factory=set)

    def at(self, place: Place, column: str = "") -> str:
        self.rows.add(place[0])
        return plus(f"{place[0]}_r", place[1], column)


def _lanes(width: int) -> int:
    """Two registers at a time where the row allows, to hide the latency of long chains."""
    lanes = target().lanes
    double = 2 * lanes
    return (
        double
        if width >= double and aligned(width, double) <= 1.2 * aligned(width, lanes)
        else min(width, lanes)
    )


def _vectors(columns: int) -> int:
    return -(-columns // target().lanes)


def _runs(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """(start, length) spans, sorted, with neighbours joined."""
    runs: list[tuple[int, int]] = []
    for start, length in sorted(spans):
        if runs and sum(runs[-1]) == start:
            runs[-1] = runs[-1][0], runs[-1][1] + length
        else:
            runs.append((start, length))
    return runs


def _stretches(operands: Sequence[tuple[Place, int]]) -> list[tuple[Place, int]]:
    """Sorted operands as stretches of one row each, joined and then cut to about the best depth."""
    stretches = []
    for row in dict.fromkeys(place[0] for place, _ in operands):
        for start, length in _runs((place[1], width) for place, width in operands if place[0] == row):
            size = -(-length // max(1, round(length / _DEPTH)))
            stretches += [((row, start + at), min(size, length - at)) for at in range(0, length, size)]
    return stretches


def _packed(matrix: Indices) -> Indices:
    widths = target().panels(matrix.shape[1])
    padded = np.pad(matrix, ((0, 0), (0, sum(widths) - matrix.shape[1])), constant_values=ZERO)
    return np.concatenate([panel.ravel() for panel in np.split(padded, np.cumsum(widths)[:-1], axis=1)])
