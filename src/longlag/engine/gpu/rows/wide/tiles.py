"""The kernel for wide cells: a program has a tile of samples and columns, and those columns' weights.

A warp multiplies a slice of the rows, in blocks of 16 by 16, and the slices' sums meet in shared memory, as
`[eight samples, block of columns, slice, q, g xor 2q, 4]`. With that xor, threads do not crowd a bank.
"""

import itertools

import numpy as np

from longlag.engine.emit.text import Source
from longlag.engine.emit.weights import Packer
from longlag.engine.gpu.rows.wide.exchange import Exchange
from longlag.engine.gpu.rows.wide.tiling import BLOCK, SUMS_BYTES, Split, Tiles
from longlag.engine.gpu.rows.writer import Writer
from longlag.engine.graph import Node, aligned
from longlag.engine.plan.rows.plan import Plan


class TilesWriter(Writer):
    ragged, spare = True, 75

    def __init__(self, layout: Tiles, plan: Plan, backward: bool, write: Source, weights: Packer) -> None:
        self.layout = layout
        super().__init__(plan, backward, layout.warps, write, weights)
        self._splits = [layout.splits(stage.mixed) for stage in self.stages]
        self._all_splits = [split for splits in self._splits for split in splits]
        reductions = [node for stage in range(len(self.stages)) for node in self.reductions(stage)]
        self.exchange = Exchange(layout, [*self._all_splits, *reductions], write)
        self.work_floats = 2 * self.exchange.floats
        self._quads: dict[tuple[Split, int, int, int], str] = {}
        self._sums_at = {
            split: sum(earlier.sums_bytes for earlier in splits[:index])
            for splits in self._splits
            for index, split in enumerate(splits)
        }
        self._eight_bytes = max((at + split.sums_bytes for split, at in self._sums_at.items()), default=16)

    def slots(self, width: int) -> int:
        return self.layout.slots(width)

    def stride(self, width: int) -> int:
        return self.layout.lanes

    def columns(self, width: int, slot: int) -> tuple[str, str, str]:
        if width == 1:
            return "thread * 0", "thread >= 0", "(lane == 0) & (program == 0)"
        column = f"program * {self.layout.share(width)} + lane + {slot * self.layout.lanes}"
        return column, self._within(width, slot, width), f"in{width}_{slot}"

    def thread_weights(self) -> int:
        return sum(split.weights() for split in self._all_splits)

    def write_threads(self) -> None:
        self.write(
            "program, warp = tl.program_id(0), thread // 32",
            f"sample, lane = thread // {self.layout.lanes}, thread % {self.layout.lanes}",
            f"own_weights = weights + 4 * (program * {self.threads} + thread)",
            f"shared = ptx.shared_memory({self._eight_bytes * self.layout.samples // 8})",
            f"own_sums = shared + warp * {SUMS_BYTES} + language.quad_place(thread % 32 // 4, thread % 4)",
        )

    def write_tile(self, tile: str) -> None:
        self.write(f"b = ({tile} * {self.layout.samples} + sample).to(tl.int64)")
        self.write("length = tl.where(b < batch, time, 0)")
        with self.write.block("if language.given(lengths)"):
            self.write("length = tl.load(lengths + b, b < batch, 0).to(tl.int32)")

    def load_matrices(self, stage: int) -> None:
        for split in self._splits[stage]:
            self._load_split(split)

    def write_send(self, stage: int) -> None:
        for split in self._splits[stage]:
            depth, operands = split.segment.depth, split.segment.operands
            for slot in range(self.slots(depth)):
                # The last block is filled up with zeros.
                values = [f"tl.where(in{depth}_{slot}, {self.name(arg, slot)}, 0.0)" for arg in operands]
                mask = self._within(depth, slot, aligned(depth, BLOCK))
                self.exchange.write_operands(split, f"c{depth}_{slot}", values, mask)
        for node in self.reductions(stage):
            self.write_reduction(node, self.owned_parts(node), self.layout.lanes)
            self.exchange.write_part(node, self.name(node))

    def write_receive(self, stage: int) -> dict[Node, list[list[str]]]:
        for node in self.reductions(stage):
            self.write_reduction(node, self.exchange.parts(node), self.layout.lanes)
        for eight, split in itertools.product(range(self.layout.samples // 8), self._splits[stage]):
            for row in range(split.warp_rows):
                self.write(f"x = {self.exchange.operand(split, eight, row)}")
                self._multiply(split, eight, row)
        self.write("tl.debug_barrier()")
        return self._addends(stage)

    def _within(self, width: int, slot: int, end: int) -> str:
        return f"(c{width}_{slot} < {end}) & (lane < {self.layout.share(width) - slot * self.layout.lanes})"

    def _load_split(self, split: Split) -> None:
        """In the order of `language`'s block products."""
        segment, programs = split.segment, self.layout.programs
        depth, share = split.warp_rows * split.slices * BLOCK, self.layout.share(segment.width)
        pitch = aligned(segment.depth, BLOCK)
        stacks = [segment.stacked(node, pitch, depth, programs * share) for node in segment.matrices]
        own = np.concatenate([stack.reshape(depth, programs, share) for stack in stacks], axis=2)
        program, thread, word = np.ogrid[:programs, : self.threads, :4]
        warp = thread // 32
        for row, column, half in np.ndindex(split.warp_rows, split.warp_columns, 2):
            rows = (row * split.slices + warp % split.slices) * BLOCK + thread % 4 * 4 + 2 * half + word // 2
            # A warp beyond the last column repeats it, and its sums are dropped.
            block = np.minimum((column * self.layout.warps + warp) // split.slices, split.columns - 1)
            quad = own[rows, program, block * BLOCK + thread % 32 // 4 + word % 2 * 8]
            self._quads[split, row, column, half] = self.load_quad(quad)

    def _multiply(self, split: Split, eight: int, row: int) -> None:
        write, layout = self.write, self.layout
        if layout.precision != "tf32":
            write(f"x = {', '.join(f'language.of_sample(x, thread, {turn})' for turn in range(8))}")
        for column in range(split.warp_columns):
            low, high = (self._quads[split, row, column, half] for half in range(2))
            before = f"sums{column}" if row else "(zero, zero, zero, zero)"
            write(f"sums{column} = language.{layout.precision}_block({low}, {high}, x, {before})")
            if row == split.warp_rows - 1:
                offset = eight * self._eight_bytes + self._sums_at[split] + column * layout.warps * SUMS_BYTES
                mask = f"warp < {split.columns * split.slices - column * layout.warps}"
                write(f"ptx.put4(own_sums, {offset}, sums{column}, {mask})")

    def _addends(self, stage: int) -> dict[Node, list[list[str]]]:
        addends: dict[Node, list[list[str]]] = {}
        for number, split in enumerate(self._splits[stage]):
            width, pitch = split.segment.width, split.slices * SUMS_BYTES
            share = self.layout.share(width)
            for slot in range(self.slots(width)):
                place, block = (
                    f"sums{number}_{slot}",
                    f"sample // 8 * {self._eight_bytes} + m // 16 * {pitch}",
                )
                within = "language.quad_place(m % 8, sample % 8 // 2) + m % 16 // 8 * 8 + sample % 2 * 4"
                self.write(f"m = tl.minimum(lane + {slot * self.layout.lanes}, {share - 1})")
                self.write(f"{place} = shared + {block} + {within}")
                for index, node in enumerate(split.segment.matrices):
                    start = self._sums_at[split] + index * share // BLOCK * pitch
                    slots = addends.setdefault(node, [[] for _ in range(self.slots(width))])
                    slots[slot] += [f"ptx.get({place}, {start + at})" for at in range(0, pitch, SUMS_BYTES)]
        return addends
