"""Writes a plan as source: one step forward, one backward, and the sum of the weight gradients."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from longlag.engine.cpu.codegen.target import TILE_ROWS, target
from longlag.engine.cpu.moves import Tables, pairs
from longlag.engine.cpu.products import packed, packed_places, stretch, stride, vectors
from longlag.engine.cpu.rows import job
from longlag.engine.cpu.rows.memory import Memory, Place, runs
from longlag.engine.cpu.rows.rowwise import RowWriter
from longlag.engine.emit.text import Source, plus
from longlag.engine.emit.weights import Packer
from longlag.engine.graph import MOVES, Indices, Node, aligned, terms
from longlag.engine.plan.rows.plan import Plan
from longlag.engine.plan.rows.schedule import for_input_only, schedule


class Program:
    """The source of a plan, and the layout of memory that it expects."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.source, self.packer = plan, Source(), Packer()
        self.tape_width, self.kept_width = stride(plan.tape_width), stride(plan.kept_width)
        self.carry_width = stride(sum(plan.state_widths))
        self.sums_size, self.tables = 16, Tables(self.source)
        self._fetched = False
        self.source("from longlag.engine.cpu.codegen.vector import *")
        self.work_width = stride(max(self._write_step(backward) for backward in (False, True)))
        self.sum_places = self._write_outer()
        self.source("", "", f"WORK = {self.work_width}", "ROUTINES = [forward, backward, outer]")

    def _write_step(self, backward: bool) -> int:
        """Returns how wide a work row it needs."""
        memory = Memory(self.plan, self.packer, backward)
        optional = for_input_only(memory.step) if backward else set()
        rows, stages = RowWriter(self.source, memory, optional), schedule(memory.step)
        self._fetched = False
        self.source("", "")
        with self.source.block(f"def {'backward' if backward else 'forward'}({job.STEP})"):
            if not backward:
                rows.copy_input()
            for index, stage in enumerate(stages):
                self._write_products(memory, [node for node in stage.mixed if node.op == "product"], optional)
                self._write_moves(memory, [node for node in stage.mixed if node.op in MOVES], optional)
                rows.stage(stage, stages[index + 1 :], first=index == 0)
        return memory.work_width

    def _write_products(self, memory: Memory, products: Sequence[Node], optional: Collection[Node]) -> None:
        """Products of the same operands become one, with their matrices side by side."""
        groups: dict[tuple[bool, tuple[tuple[Place, int], ...]], dict[Node, Indices]] = defaultdict(dict)
        for node in products:
            ordered = sorted(terms(node), key=lambda term: memory.home(term[0]))
            operands = tuple((memory.home(arg), arg.width) for arg, _ in ordered)
            groups[node in optional, operands][node] = np.vstack([matrix for _, matrix in ordered])
        for (skippable, operands), members in groups.items():
            matrix = np.hstack(list(members.values()))
            row, column = memory.place_products(list(members))
            c, done = f"{plus(row, column)}, {memory.strides[row]}, {vectors(matrix.shape[1])}", 0
            with self.source.block("if with_input" if skippable else None):
                for (name, start), depth in _joined(operands):
                    a = f"{plus(name, start)}, {memory.strides[name]}, {depth}, {stretch(depth)}"
                    b = f"weights + {self.packer.add(packed(matrix[done : done + depth]))}"
                    ahead = (
                        "0, 0" if skippable else self._ahead(stretch(depth), matrix.shape[1], memory.backward)
                    )
                    self.source(f"call(multiply, board, rows, {a}, {b}, {c}, {int(done > 0)}, {ahead})")
                    done += depth

    def _write_moves(self, memory: Memory, nodes: Sequence[Node], optional: Collection[Node]) -> None:
        for node in nodes:
            row, column = memory.homes[node] = memory.allocate(node.width)
            with (
                self.source.block("if with_input" if node in optional else None),
                self.source.block("for r in range(rows)"),
            ):
                homes = [(memory.home(arg), to, taken) for arg, to, taken in pairs(node)]
                places = [(plus(memory.address(name), at), to, taken) for (name, at), to, taken in homes]
                self.tables.write_move(plus(memory.address(row), column), node.width, places)

    def _ahead(self, depth: int, columns: int, backward: bool) -> str:
        """A step's first long product fetches the tape records of the step to come."""
        pace = -(-self.tape_width * TILE_ROWS // (depth * len(target().panels(columns))))
        if self._fetched or pace > 16:
            return "0, 0"
        self._fetched = True
        return f"{'tape -' if backward else 'following +'} rows * {self.tape_width}, {pace}"

    def _write_outer(self) -> list[tuple[Indices, Indices]]:
        """Returns each block of weights with the places of its gradient among the sums."""
        operands: dict[tuple[int, int], set[tuple[int, int]]] = defaultdict(set)
        for row, column, indices in self.plan.outers:
            operands[column, indices.shape[1]].add((row, indices.shape[0]))
        cotangents: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for span, rows in operands.items():
            for run in runs(rows):
                cotangents[run].append(span)
        places = np.zeros((self.plan.tape_width, self.plan.kept_width), np.int32)
        self.source("", "")
        with self.source.block(f"def outer({job.OUTER})"):
            for (row, height), spans in cotangents.items():
                for column, width in runs(spans):
                    start = self.sums_size
                    block, self.sums_size = packed_places(height, width, start)
                    places[row : row + height, column : column + width] = block
                    a = f"{plus('tape', row)}, {self.tape_width}, {height}"
                    b = f"{plus('kept', column)}, {self.kept_width}"
                    self.source(f"call(accumulate, board, rows, {a}, {b}, sums + {start}, {vectors(width)})")
        self.sums_size = aligned(self.sums_size)
        return [(i, places[r : r + i.shape[0], c : c + i.shape[1]]) for r, c, i in self.plan.outers]


def _joined(operands: Sequence[tuple[Place, int]]) -> list[tuple[Place, int]]:
    """Sorted operands, with those that lie side by side as one."""
    return [
        ((row, start), length)
        for row in dict.fromkeys(place[0] for place, _ in operands)
        for start, length in runs((place[1], width) for place, width in operands if place[0] == row)
    ]
