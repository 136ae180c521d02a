"""Writes a recurrence's nodes as Triton blocks.

A block has the node's axes of more than one element, each filled up to a power of two. The filling may hold
anything, even NaN: reductions and stores leave it out, and no rearrangement reads it.
"""

import math
from collections.abc import Sequence

import numpy as np

from longlag.engine import tables
from longlag.engine.emit.text import plus
from longlag.engine.gpu.source import elementwise, number
from longlag.engine.graph import Indices, Node, Shape, Unsupported, terms

# Each element that is added to one place takes a pass over the whole block.
_MOST_ADDENDS = 16


def axes_of(shape: Shape) -> Shape:
    return tuple(size for size in shape if size > 1) or (1,)


def block_of(shape: Shape) -> Shape:
    return tuple(1 << (size - 1).bit_length() for size in axes_of(shape))


def filled(shape: Shape, value: float) -> str:
    return f"tl.full({block_of(shape)}, {number(value)}, tl.float32)"


def load(address: str, shape: Shape, strides: Shape | None = None) -> str:
    """Source for a block from memory. Elements that it repeats are loaded once."""
    pointers, mask = _pointers(address, shape, strides)
    loaded = f"tl.load({pointers}, {mask}, 0.0)" if mask else f"tl.load({pointers})"
    return f"tl.broadcast_to({loaded}, {block_of(shape)})"


def store(address: str, value: str, shape: Shape, strides: Shape | None = None) -> str:
    pointers, mask = _pointers(address, shape, strides)
    return f"tl.store({pointers}, {value}, {mask or None})"


def _pointers(address: str, shape: Shape, strides: Shape | None) -> tuple[str, str]:
    """Source for the pointers and their mask. Without strides, the elements lie in order."""
    strides = strides or tables.strides(tables.places(shape)) or ()
    steps = [step for size, step in zip(shape, strides, strict=True) if size > 1] or [1]
    moving = [axis for axis, step in enumerate(steps) if step]
    offsets = plus(*(f"{_counter(shape, axis)} * {steps[axis]}" for axis in moving))
    return f"{address} + ({offsets})", _inside(shape, moving)


def _counter(shape: Shape, axis: int) -> str:
    block = block_of(shape)
    return f"tl.arange(0, {block[axis]}){_new_axes([k != axis for k in range(len(block))])}"


def _inside(shape: Shape, axes: Sequence[int]) -> str:
    """Source for where a block has no filling along those axes. It is empty if there is none."""
    sizes, block = axes_of(shape), block_of(shape)
    return " & ".join(f"({_counter(shape, k)} < {sizes[k]})" for k in axes if sizes[k] < block[k])


def _new_axes(new: Sequence[bool]) -> str:
    return f"[{', '.join('None' if is_new else ':' for is_new in new)}]" if any(new) else ""


class Blocks:
    """Source for the nodes that have arguments. Rearrangements read tables of indices, which it collects."""

    def __init__(self) -> None:
        self.tables: list[Indices] = []
        self._starts: dict[bytes, int] = {}

    def value(self, node: Node, args: Sequence[str]) -> str:
        match node.op:
            case "sum" | "max" | "dot":
                return _reduced(node, args)
            case "gather":
                return self._gathered(args[0], node.args[0].shape, tables.squeezed(node.attr))
            case "scatter":
                return " + ".join(
                    self._moved(name, arg.shape, table.reshape(axes_of(node.shape)))
                    for name, (arg, targets) in zip(args, terms(node), strict=True)
                    for table in _inverses(targets.ravel(), node.width)
                )
        return elementwise(node.op, args)

    def _gathered(self, name: str, shape: Shape, table: Indices) -> str:
        core = tables.without_repeats(table)
        new = [size == 1 for size in core.shape]
        new[-1] &= not all(new)  # a single element has an axis of its own
        value = self._moved(name, shape, tables.squeezed(core))
        return f"tl.broadcast_to({value}{_new_axes(new)}, {block_of(table.shape)})"

    def _moved(self, name: str, shape: Shape, table: Indices) -> str:
        """A block in the table's shape, with those elements of another. -1 gives zero."""
        if np.array_equal(table, tables.places(axes_of(shape))):
            return name
        in_block = tables.places(block_of(shape))[tuple(map(slice, axes_of(shape)))].ravel()
        index = np.full(block_of(table.shape), -1, np.int32)
        index[tuple(map(slice, table.shape))] = np.where(table < 0, -1, in_block[table])
        if index.tobytes() not in self._starts:
            self._starts[index.tobytes()] = sum(map(len, self.tables))
            self.tables.append(index.ravel())
        loaded = f"tl.load(tables + {self._starts[index.tobytes()]} + tl.arange(0, {index.size}))"
        flat = f"tl.reshape({name}, ({math.prod(block_of(shape))},))"
        return f"tl.reshape(fn.take({flat}, {loaded}), {index.shape})"


def _inverses(targets: Indices, width: int) -> list[Indices]:
    """Tables that gather what a scatter spreads: each place's first addend, then its second, and so on."""
    if np.bincount(targets).max() > _MOST_ADDENDS:
        raise Unsupported(f"on a GPU, a recurrence may not index one value over {_MOST_ADDENDS} times")
    found, left = [], np.arange(len(targets))
    while len(left):
        places, first = np.unique(targets[left], return_index=True)
        found.append(np.full(width, -1))
        found[-1][places] = left[first]
        left = np.delete(left, first)
    return found


def _reduced(node: Node, args: Sequence[str]) -> str:
    shape, value = node.args[0].shape, args[0]
    if node.op == "dot":
        value = f"{args[0]} * {args[1]}"
        for a, b in zip(args[2::2], args[3::2], strict=True):
            value = f"tl.fma({a}, {b}, {value})"
    in_block = [axis for axis, size in enumerate(shape) if size > 1]
    axes = [k for k, axis in enumerate(in_block) if axis in node.attr]
    if inside := _inside(shape, axes):
        value = f"tl.where({inside}, {value}, {number(-math.inf if node.op == 'max' else 0.0)})"
    for axis in reversed(axes):
        last = ", keep_dims=True" * (axis == 0 and len(axes) == len(in_block))
        # Triton's own maximum passes over NaN.
        value = (
            f"tl.reduce({value}, {axis}, fn.maximum{last})"
            if node.op == "max"
            else f"tl.sum({value}, {axis}{last})"
        )
    return f"({value})"
