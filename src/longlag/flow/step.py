"""One step of a cell and its derivative: through autograd, and as a faster replay of the same operations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.flow.isolation import Promoting
from longlag.flow.tape import Tape

Gradients = tuple[Tensor, ...]
Backward = Callable[[Any, Gradients, Tensor | None], tuple[Gradients, Gradients, Tensor | None]]


@dataclass(frozen=True)
class Step:
    """Functions to call inside `context()`.

    `forward(x, state)` gives the output, the new state and what the way back needs. `backward(saved, carried,
    direct)` takes the gradient from the next step and that at the output, and gives the total gradient at the
    new state, what it carries to the old one, and the gradient at the input, if wanted. `backward_quiet` is
    the same where `direct` is zero. Gradients cover the parts of the state that are not integers.
    """

    forward: Callable[[Tensor, State], tuple[Tensor, State, Any]]
    backward: Backward
    backward_quiet: Backward
    context: Callable[[], AbstractContextManager[Any]]


def continuous(state: State) -> Gradients:
    """The parts that can have a gradient."""
    return tuple(part for part in state if part.is_floating_point() or part.is_complex())


def leaves(state: State) -> State:
    """The same values, cut off from what made them and from each other."""
    cut = tuple(part.detach() for part in state)
    for part in continuous(cut):
        part.requires_grad_()
    return cut


def pulled_back(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor], **options: bool
) -> list[Tensor | None]:
    """The product of `gradients` with the Jacobian; None for an input that the outputs do not depend on."""
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(roots, inputs, seeds, retain_graph=True, allow_unused=True, **options))


def dense(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> Gradients:
    """Zeros in the place of None."""
    return tuple(torch.zeros_like(t) if g is None else g for g, t in zip(gradients, like, strict=True))


def precision_for(cell: Cell, x: Tensor, state: State) -> AbstractContextManager[Any]:
    """Check one step's shapes, and give a context for the cell: it promotes float32 constants, if need be."""
    with torch.no_grad():
        try:
            cell(x.clone(), tuple(part.clone() for part in state))
        except RuntimeError:
            with Promoting():
                cell(x.clone(), tuple(part.clone() for part in state))
            return Promoting()
    return nullcontext()


def autograd_step(cell: Cell, precision: AbstractContextManager[Any], input_gradient: bool) -> Step:
    """The step that defines the result. It serves any cell."""

    def forward(x: Tensor, state: State) -> tuple[Tensor, State, Any]:
        x, old = x.detach().requires_grad_(input_gradient), leaves(state)
        with precision:
            new = tuple(cell.step(x, old))
            handed = leaves(new)
            y = cell.output(x, handed)
        return y.detach(), handed, ([x] * input_gradient, *map(continuous, (old, new, handed)), y)

    def backward(saved: Any, carried: Gradients, direct: Tensor | None) -> tuple[Gradients, Gradients, Any]:
        inputs, old, new, handed, y = saved
        ends = ([], []) if direct is None else ([y], [direct])
        through_output = pulled_back(*ends, handed)
        total = tuple(
            g if more is None else g + more for g, more in zip(carried, through_output, strict=True)
        )
        targets = [*old, *inputs]
        found = dense(pulled_back([*new, *ends[0]], [*total, *ends[1]], targets), targets)
        return total, found[: len(old)], found[-1] if inputs else None

    return Step(forward, backward, backward, torch.enable_grad)


def replayed_step(step: Step, cell: Cell, x: Tensor, state: State) -> Step:
    """A replay of what `step` does on this example, or `step` itself if it might do otherwise on another."""
    x, state = x.clone(), tuple(part.detach().clone() for part in state)
    attributes = _attributes(cell)
    tape = Tape([x, *state])
    with tape, tape.guard():
        y, new, saved = step.forward(x, state)
    forward = list(tape.operations)
    recordings = []
    for direct in (torch.zeros_like(y), None):
        carried = tuple(torch.zeros_like(part) for part in continuous(new))
        tape.add_inputs(carried if direct is None else [*carried, direct])
        start = len(tape.operations)
        with tape:
            gradients = step.backward(saved, carried, direct)
        recordings.append((tape.operations[start:], carried, direct, gradients))
    # A tensor made from outside data on the way back comes from a derivative that was written without torch.
    imported = any(
        o.function is torch.ops.aten.lift_fresh_copy.default for o in tape.operations[len(forward) :]
    )
    if imported or not tape.replayable or attributes != _attributes(cell):
        return step
    needed = {id(t): t for operations, *_, outputs in recordings for t in tape.needed(operations, outputs)}
    for _, carried, direct, _ in recordings:
        for given in (*carried, direct):
            needed.pop(id(given), None)
    kept = tuple(needed.values())
    loud, quiet = (
        tape.function(ops, (kept, carried, direct), out) for ops, carried, direct, out in recordings
    )
    return Step(tape.function(forward, (x, state), (y, new, kept)), loud, quiet, torch.inference_mode)


def _attributes(cell: Cell) -> list[tuple[str, int]]:
    """What a cell that counts its steps, or keeps anything else between them, changes."""
    tables = [table for module in cell.modules() for table in (vars(module), module._buffers)]
    return [(name, id(value)) for table in tables for name, value in table.items()]
