"""One step of a cell as a graph, with the checks that it stands for every step."""

import math
import random
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag.cell import Cell
from longlag.engine.constants import ConstantRecorder, Constants
from longlag.engine.graph import Node, Unsupported, ancestors
from longlag.engine.lowering import Lowering, NoEscapes
from longlag.engine.rows import Rows
from longlag.engine.snapshot import Snapshot, restore

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)


@dataclass(frozen=True)
class Trace:
    """`output` and `new_state` from `input` and `state`. A state of any shape is flattened to a row."""

    input: Node
    state: list[Node]
    output: Node
    new_state: list[Node]
    constants: Constants


def trace(cell: Cell, shapes: Sequence[torch.Size], device: torch.device) -> Trace:
    """Trace a cell whose states have the given shapes for each sample. The cell is left as it was."""
    before = Snapshot(cell)
    if before.hooked:
        raise Unsupported("it has module hooks, which a kernel would not call at each step")
    contents, streams = before.contents(), (random.getstate(), np.random.get_state())
    try:
        first = _trace(cell, before.tensors, shapes, device, batch=2)
        second = _trace(cell, before.tensors, shapes, device, batch=3)
    finally:
        after = Snapshot(cell)
        changed = after.key != before.key or list(map(id, after.tensors)) != list(map(id, before.tensors))
        if changed:
            restore(contents)
        drew = random.getstate() != streams[0] or _numpy_stream() != _numpy_stream(streams[1])
        if drew:
            random.setstate(streams[0])
            np.random.set_state(streams[1])
    if changed:
        raise Unsupported("its step changes an attribute or a global; keep what changes in the state")
    if drew:
        raise Unsupported("its step draws random numbers")
    if _signature(first, before.tensors) != _signature(second, before.tensors):
        raise Unsupported("its step depends on the batch size, or differs from call to call")
    return first


def _trace(
    cell: Cell, tensors: list[Tensor], shapes: Sequence[torch.Size], device: torch.device, batch: int
) -> Trace:
    constants = ConstantRecorder(tensors)
    rows = Rows(batch, constants)
    arguments, leaves = list[Tensor](), list[Node]()
    for op, shape in [("input", [cell.input_size]), *(("state", shape) for shape in shapes)]:
        tensor = torch.full((batch, *shape), 0.5, dtype=torch.float32, device=device, requires_grad=True)
        leaves.append(Node(op, math.prod(shape), attr=sum(n.width for n in leaves if n.op == op)))
        rows.store(tensor, rows.label(leaves[-1], rows.batch_first(tensor.shape)))
        arguments.append(tensor)
    try:
        with NoEscapes(), Lowering(rows, constants, arguments):
            y, state = cell.forward(arguments[0], tuple(arguments[1:]))
    except Exception as error:
        raise _located(error) from error
    _refuse_custom_gradients([y, *state])
    if any(result.dtype != torch.float32 for result in (y, *state)):
        raise Unsupported("its output or state is not float32")
    output, *new_state = (rows.node(result, rows.batch_first(result.shape)) for result in (y, *state))
    return Trace(leaves[0], leaves[1:], output, new_state, constants.finish(device))


def _located(error: BaseException) -> Unsupported:
    """The error with the innermost line of the cell's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not any(Path(f.filename).is_relative_to(folder) for folder in _LIBRARIES)]
    where = f"\n  at {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}" if own else ""
    reason = error if isinstance(error, Unsupported) else f"tracing it raised {type(error).__name__}: {error}"
    return Unsupported(f"{reason}{where}")


def _refuse_custom_gradients(results: Sequence[Tensor]) -> None:
    seen: set[Any] = {None}
    pending: list[Any] = [result.grad_fn for result in results]
    while pending:
        function = pending.pop()
        if isinstance(function, torch.autograd.function.BackwardCFunction):
            raise Unsupported(
                f"it uses an autograd.Function with its own gradient, {type(function).__name__}"
            )
        if function not in seen:
            seen.add(function)
            pending.extend(parent for parent, _ in function.next_functions)


def _signature(traced: Trace, tensors: Sequence[Tensor]) -> list[Any]:
    """The graph with the values of its constants, in a form that can be compared."""
    flat = traced.constants.flatten(traced.constants.sources(tensors)).detach().cpu().numpy()
    roots = [traced.output, *traced.new_state]
    number = {node: index for index, node in enumerate(ancestors(roots))}

    def attr(node: Node) -> Any:
        if node.op in ("weight", "product"):
            return [flat[indices].tobytes() for indices in (node.attr if node.args else [node.attr])]
        return node.attr

    nodes = [(node.op, node.width, [number[arg] for arg in node.args], attr(node)) for node in number]
    return [nodes, [number[root] for root in roots]]


def _numpy_stream(state: Any = None) -> tuple[bytes, int]:
    _, keys, position, *_ = state or np.random.get_state()
    return np.asarray(keys).tobytes(), int(position)
