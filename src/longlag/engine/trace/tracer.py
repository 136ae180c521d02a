"""One step of a cell as a graph, with the checks that it stands for every step."""

import contextlib
import hashlib
import math
import random
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag.cell import Cell
from longlag.engine.graph import Node, Step, Unsupported, ancestors, apply, gather, merge_equal, rewrite, row
from longlag.engine.trace.aten import clamp_passes_gradient_at_bounds
from longlag.engine.trace.constants import ConstantRecorder, Constants, flatten
from longlag.engine.trace.labels import Labels
from longlag.engine.trace.lowering import Lowering, NoEscapes
from longlag.engine.trace.noise import Draw
from longlag.engine.trace.reads import Reads, names_in, watching
from longlag.engine.trace.snapshot import Snapshot

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__))


@dataclass(frozen=True)
class Trace:
    step: Step
    constants: Constants
    draws: list[Draw]


def trace(
    cell: Cell,
    shapes: Sequence[torch.Size],
    device: torch.device,
    reads: Reads,
    dtype: torch.dtype = torch.float32,
) -> Trace:
    """Trace a cell whose states have the given shapes for each sample. The cell is left as it was."""
    clamp_passes_gradient_at_bounds()
    like = torch.empty(0, dtype=dtype, device=device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        # A run shows which globals the step reads. A tensor among them is known only to the next run.
        while True:
            known = _frozen(reads)
            try:
                first, tensors = _trace(cell, reads, shapes, like, batch=2)
            except Unsupported:
                if len(Snapshot(cell, reads).tensors) == len(Snapshot(cell, known).tensors):
                    raise
            else:
                if list(map(id, tensors)) == list(map(id, Snapshot(cell, reads).tensors)):
                    break
        second, _ = _trace(cell, reads, shapes, like, batch=3)
    if _values(first, tensors) != _values(second, tensors):
        raise Unsupported("its step depends on the batch size, or differs from call to call")
    return first


def digest(step: Step, constants: Callable[[Any], Any] = lambda indices: indices) -> bytes:
    """Equal for steps that compute the same from the same places in their vectors of constants."""
    number = {node: index for index, node in enumerate(ancestors(step.roots))}
    found = hashlib.sha256(
        repr([step.input.shape, step.state_shapes, step.differentiable, step.float_bytes]).encode()
    )
    for node in number:
        tables = [
            table for table in (node.attr if node.op == "product" else [node.attr]) if table is not None
        ]
        found.update(repr([node.op, node.shape, [number[arg] for arg in node.args]]).encode())
        for table in tables:
            found.update(
                np.asarray(constants(table) if node.op in ("weight", "product") else table).tobytes()
            )
    found.update(repr([number[root] for root in step.roots]).encode())
    return found.digest()


def _values(traced: Trace, tensors: Sequence[Tensor]) -> tuple[bytes, list[Draw]]:
    flat = flatten(traced.constants.sources(tensors) or []).detach().cpu().numpy()
    return digest(traced.step, flat.__getitem__), traced.draws


@contextlib.contextmanager
def _unchanged(cell: Cell, reads: Reads, before: Snapshot) -> Iterator[None]:
    """Undo and refuse whatever the block changes, or reads outside torch."""
    watched: list[tuple[Any, Reads, Snapshot]] = [(cell, _frozen(reads), before)]

    def entering(frame: types.FrameType) -> None:
        # An installed package may fill a cache at its first call. The second trace sees it if it goes on.
        if "site-packages" not in Path(frame.f_code.co_filename).parts:
            own = _frozen(reads)
            own.namespaces = {0: (frame.f_globals, dict.fromkeys(names_in(frame.f_code)))}
            watched.append((None, own, Snapshot(None, own, undoable=True)))

    streams = random.getstate(), np.random.get_state()
    try:
        with watching(reads, entering) as impure:
            yield
    finally:
        changed = [old for root, seen, old in watched if not _same(old, root, seen)]
        for snapshot in reversed(changed):
            snapshot.restore()
        drew = random.getstate() != streams[0] or _numpy_stream() != _numpy_stream(streams[1])
        if drew:
            random.setstate(streams[0])
            np.random.set_state(streams[1])
    if drew:
        raise Unsupported("its step draws random numbers outside torch")
    if changed:
        raise Unsupported(
            "its step changes an attribute or a global, such as a generator of random numbers; "
            "keep what changes in the state"
        )
    if impure:
        raise Unsupported(f"its step calls {impure[0]}, which a kernel would not do at each step")


def _frozen(reads: Reads) -> Reads:
    namespaces = {key: (namespace, dict(names)) for key, (namespace, names) in reads.namespaces.items()}
    return Reads(set(reads.names), namespaces, dict(reads.modules), set(), set(reads.ignored))


def _same(old: Snapshot, root: Any, reads: Reads) -> bool:
    try:
        return old.same_as(Snapshot(root, reads, undoable=True))
    except Unsupported:
        return False


def _trace(
    cell: Cell, reads: Reads, shapes: Sequence[torch.Size], like: Tensor, batch: int
) -> tuple[Trace, list[Tensor]]:
    """The trace at one batch size, and the tensors that it reads."""
    before = Snapshot(cell, reads, undoable=True)
    if before.hooked:
        raise Unsupported("it has module hooks, which a kernel would not call at each step")
    recorder = ConstantRecorder(before.tensors, like)
    labels = Labels(batch, recorder)
    x = row("input", cell.input_size)
    state = [row("state", math.prod(shape), attr=number) for number, shape in enumerate(shapes)]
    arguments = []
    for leaf, shape in zip([x, *state], [x.shape, *shapes], strict=True):
        tensor = like.new_full((batch, *shape), 0.5, requires_grad=True)
        labels.store(tensor, labels.label([leaf], labels.batch_first(tensor.shape)))
        arguments.append(tensor)
    lowering = Lowering(labels, recorder, arguments)
    try:
        with _unchanged(cell, reads, before), NoEscapes(labels), lowering:
            y, new_state = cell.forward(arguments[0], tuple(arguments[1:]))
    except Exception as error:
        raise _located(error) from error
    _refuse_custom_gradients([y, *new_state])
    if any(result.dtype != like.dtype for result in (y, *new_state)):
        raise Unsupported(f"its output or state is not {like.dtype}")
    roots = [labels.node(result, labels.batch_first(result.shape)) for result in (y, *new_state)]
    if lowering.draws:
        x, roots = _with_noise(x, roots, sum(draw.width for draw in lowering.draws))
    output, *new_nodes = merge_equal(roots)
    constants, trainable = recorder.finish()
    step = Step(
        x,
        state,
        output,
        new_nodes,
        [tuple(s) for s in shapes],
        trainable,
        torch.is_grad_enabled(),
        like.element_size(),
    )
    return Trace(step, constants, lowering.draws), before.tensors


def _with_noise(x: Node, roots: Sequence[Node], width: int) -> tuple[Node, list[Node]]:
    """Make the random numbers more columns of the input."""
    wider = row("input", x.width + width)

    def rule(node: Node, _: Any) -> Node | None:
        if node.op == "noise":
            return apply("stop", gather([wider], x.width + node.attr + np.arange(node.width)))
        return gather([wider], np.arange(x.width)) if node is x else None

    return wider, rewrite(roots, rule)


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
        own_gradient = isinstance(function, torch.autograd.function.BackwardCFunction)
        if own_gradient and not function.name().startswith("GeneratedBackwardFor_longlag_"):
            raise Unsupported(
                f"it uses an autograd.Function with its own gradient, {type(function).__name__}"
            )
        if function not in seen:
            seen.add(function)
            pending.extend(parent for parent, _ in function.next_functions)


def _numpy_stream(state: Any = None) -> tuple[bytes, int]:
    _, keys, position, *_ = state or np.random.get_state()
    return np.asarray(keys).tobytes(), int(position)
