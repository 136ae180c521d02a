"""Writes a recurrence in plain Triton: a program takes one group of one sample, such as a head, through time.

The forward kernel keeps the state at the start of each span of steps. The backward kernel computes a span's
states again into its own `frames`, and then goes back through them. Each program writes its share of a
gradient to a place of its own, so that no sum depends on the order in which programs run.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from longlag.engine.emit.text import Source, plus
from longlag.engine.gpu.source import HEADER
from longlag.engine.gpu.stages.blocks import Blocks, block_of, filled, load, store
from longlag.engine.graph import Unsupported, ancestors
from longlag.engine.plan.stages.stage import Access, Body, Stage

SPAN = 16
KINDS = {"lengths": "*i64", "tables": "*i32", "time": "i32", "keep": "i32"}
"""The types of the arguments that are no pointers to floats."""
# A block lives in registers. These are the floats of the largest one for each warp, and in all.
# With more warps than eight, each thread would have fewer registers.
_WARP_FLOATS, _MOST_FLOATS, _MOST_WARPS = 256, 128 * 128, 8


class Program:
    """Both kernels take `lengths, tables, time, checkpoints`, and then `keep`, or backward `frames`.

    Then come the state or its gradient as it arrives, the same as it leaves, the `inputs`, and the results.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage, self._write, self._blocks = stage, Source(), Blocks()
        nodes = ancestors([*stage.forward.roots, *stage.again.roots, *stage.backward.roots])
        largest = max(math.prod(block_of(node.shape)) for node in nodes)
        if largest > _MOST_FLOATS:
            raise Unsupported(
                f"its recurrence has a block of {largest} numbers, which does not fit a GPU kernel"
            )
        self.warps = min(_MOST_WARPS, max(1, largest // _WARP_FLOATS))
        self.groups = math.prod(stage.groups)
        self._names = {node: f"v{number}" for number, node in enumerate(nodes)}
        self._shapes = {part: node.shape for part, node in stage.forward.carried.items()}
        sizes = [0, *itertools.accumulate(map(math.prod, self._shapes.values()))]
        self._checkpoint_at, self.state_size = dict(zip(self._shapes, sizes, strict=False)), sizes[-1]
        # A frame is the state, followed by the values that the backward step finds stored. It holds whole
        # blocks, since masks for their filling would take registers.
        frame = [*self._shapes.values(), *(node.shape for node in stage.again.kept)]
        *starts, self.frame_size = 0, *itertools.accumulate(math.prod(block_of(shape)) for shape in frame)
        self._state_at = dict(zip(self._shapes, starts, strict=False))
        self._kept_at = starts[len(self._shapes) :]
        self.inputs: dict[str, list[Access]] = {}
        """For each kernel, one access to each value or gradient that it reads."""
        self._write(*HEADER)
        self._write_forward()
        if stage.backward.roots:
            self._write_backward()
        self.source, self.tables = str(self._write), self._blocks.tables

    def _write_forward(self) -> None:
        write, body = self._write, self._stage.forward
        with self._kernel("forward", "keep", [body]), write.block(f"for start in range(0, length, {SPAN})"):
            with write.block("if keep != 0"):
                write(
                    *(store(self._checkpoint(k), f"carried{k}", shape) for k, shape in self._shapes.items())
                )
            with write.block(f"for t in range(start, tl.minimum(start + {SPAN}, length))"):
                self._write_step(body, {"state": "carried"})
                for number, (target, node) in enumerate(body.writes):
                    address = _address(f"result{number}", target, "row")
                    write(store(address, self._names[node], target.shape, target.strides))
                self._write_carried(body, "carried")

    def _write_backward(self) -> None:
        write, again, body = self._write, self._stage.again, self._stage.backward
        of_weights = {k: node for k, (target, node) in enumerate(body.writes) if target.value.op == "weight"}
        with self._kernel("backward", "frames", [again, body]):
            write(f"frames += program * {(SPAN + 1) * self.frame_size}", f"spans = tl.cdiv(length, {SPAN})")
            write(*(f"sum{number} = {filled(node.shape, 0.0)}" for number, node in of_weights.items()))
            with write.block("for back in range(spans)"):
                write(f"start = (spans - 1 - back) * {SPAN}", f"steps = tl.minimum({SPAN}, length - start)")
                self._write_again()
                # A thread may read what another of its program wrote, and the next span overwrites it.
                write("tl.debug_barrier()")
                with write.block("for k in range(steps)"):
                    write("t = start + steps - 1 - k", f"frame = frames + (t - start) * {self.frame_size}")
                    self._write_step(body, {"d_state": "carried"})
                    for number, (_, node) in enumerate(body.writes):
                        own, name = f"(row * {self.groups} + group) * {node.width}", self._names[node]
                        if number in of_weights:
                            write(f"sum{number} += {name}")
                        else:
                            write(store(f"result{number} + {own}", name, node.shape))
                    self._write_carried(body, "carried")
                write("tl.debug_barrier()")
            for number, node in of_weights.items():
                write(store(f"result{number} + program * {node.width}", f"sum{number}", node.shape))

    def _write_again(self) -> None:
        """Fill the frames of a span."""
        write, body = self._write, self._stage.again
        for part, shape in self._shapes.items():
            write(f"state{part} = {load(self._checkpoint(part), shape)}")
        self._write_frame("frames")
        with write.block("for k in range(steps)"):
            write("t = start + k", f"frame = frames + k * {self.frame_size}")
            self._write_step(body, {"state": "state"})
            for start, node in zip(self._kept_at, body.kept, strict=True):
                write(store(f"frame + {start}", self._names[node], block_of(node.shape)))
            self._write_carried(body, "state")
            self._write_frame(f"frame + {self.frame_size}")

    @contextlib.contextmanager
    def _kernel(self, name: str, argument: str, bodies: Sequence[Body]) -> Iterator[None]:
        """The state, or its gradient, is in the variables `carried`."""
        write, stage = self._write, self._stage
        reads = [node for node in ancestors(root for b in bodies for root in b.roots) if node.op == "read"]
        inputs = {(node.attr.value, node.attr.gradient): node.attr for node in reads}
        self.inputs[name] = list(inputs.values())
        self._pointers = {key: f"input{number}" for number, key in enumerate(inputs)}
        arguments = ["lengths", "tables", "time", "checkpoints", argument]
        arguments += [f"{end}{part}" for end in ("arriving", "leaving") for part in self._shapes]
        arguments += [*self._pointers.values(), *(f"result{k}" for k in range(len(bodies[-1].writes)))]
        write("", "", "@triton.jit")
        with write.block(f"def {name}({', '.join(arguments)})"):
            write("program = tl.program_id(0).to(tl.int64)")
            write(f"sample, group = program // {self.groups}, tl.program_id(0) % {self.groups}")
            for axis, size in enumerate(stage.groups):
                write(f"g{axis} = group // {math.prod(stage.groups[axis + 1 :])} % {size}")
            write("length = tl.load(lengths + sample).to(tl.int32)")
            write(f"first_span = program * tl.cdiv(time, {SPAN})")
            write(*(f"{self._names[n]} = {self._read(n.attr)}" for n in reads if n.attr.value.op == "weight"))
            for part, own in stage.state.items():
                address = _address(f"arriving{part}", own, "sample")
                write(f"carried{part} = {load(address, own.shape, own.strides)}")
            yield
            for part, own in stage.state.items():
                address = _address(f"leaving{part}", own, "sample")
                write(store(address, f"carried{part}", own.shape, own.strides))

    def _write_step(self, body: Body, variables: Mapping[str, str]) -> None:
        """Step `t`. `variables` has the leaves that are at hand, by their op; the others are in `frame`."""
        self._write("row = sample * time + t")
        for node in ancestors(body.roots):
            if node.args:
                value = self._blocks.value(node, [self._names[arg] for arg in node.args])
            elif node.op == "literal":
                value = filled(node.shape, node.attr)
            elif node.op == "read":
                if node.attr.value.op == "weight":
                    continue
                value = self._read(node.attr)
            elif node.op in variables:
                value = f"{variables[node.op]}{node.attr}"
            else:
                start = (self._kept_at if node.op == "kept" else self._state_at)[node.attr]
                value = load(f"frame + {start + self.frame_size * (node.op == 'next')}", block_of(node.shape))
            self._write(f"{self._names[node]} = {value}")

    def _write_carried(self, body: Body, variable: str) -> None:
        self._write(*(f"{variable}{part} = {self._names[node]}" for part, node in body.carried.items()))

    def _write_frame(self, address: str) -> None:
        for part, shape in self._shapes.items():
            self._write(store(plus(address, self._state_at[part]), f"state{part}", block_of(shape)))

    def _checkpoint(self, part: int) -> str:
        return plus(
            f"checkpoints + (first_span + start // {SPAN}) * {self.state_size}", self._checkpoint_at[part]
        )

    def _read(self, source: Access) -> str:
        pointer, row = (
            self._pointers[source.value, source.gradient],
            "" if source.value.op == "weight" else "row",
        )
        return load(_address(pointer, source, row), source.shape, source.strides)


def _address(pointer: str, source: Access, row: str) -> str:
    """Where this program's elements start, in that row of a matrix or, with no row, in a weight."""
    groups = [f"g{axis} * {step}" for axis, step in enumerate(source.group_strides) if step]
    return plus(pointer, row and f"{row} * {source.value.width}", *groups, source.first)
