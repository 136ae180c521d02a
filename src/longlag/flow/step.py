"""One step of a cell and its derivative: through autograd, and as a faster replay of the same operations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from longlag.cell import Cell, State
from longlag.flow.isolation import Promoting
from longlag.flow.tape import Tape

Gradients = tuple[Tensor, ...]
Derivative = Callable[[Any, Gradients], Sequence[Any]]


@dataclass(frozen=True)
class Step:
    """Functions to call inside `context()`. Gradients cover the parts of the state that are not integers.

    `forward(x, state)` gives the output, the new state and what the way back needs. The two derivatives take
    that and a gradient at the output, or at the new state. That of the output gives one for each part of the
    new state and then one for the input if it is wanted, with None for zero. That of the step gives a pair:
    the contiguous gradients at the old state, and that at the input or None.
    """

    forward: Callable[[Tensor, State], tuple[Tensor, State, Any]]
    through_output: Derivative
    through_step: Derivative
    context: Callable[[], AbstractContextManager[Any]]

    def backward(
        self, saved: Any, carried: Gradients, direct: Tensor | None
    ) -> tuple[Gradients, Gradients, Any]:
        """The total gradient at the new state, what it carries to the old one, and that at the input.

        `carried`, from the next step, is contiguous. `direct` is that at the output, or None for zero.
        """
        if direct is None:
            onward, at_input = self.through_step(saved, carried)
            return carried, onward, at_input
        more = self.through_output(saved, (direct.contiguous(),))
        total = contiguous([g if add is None else g + add for g, add in zip(carried, more, strict=False)])
        onward, at_input = self.through_step(saved, total)
        return total, onward, at_input if at_input is None or more[-1] is None else at_input + more[-1]


def contiguous(parts: Sequence[Tensor]) -> State:
    """The one layout in which a step takes its arguments, since a replay cannot adapt to another."""
    return tuple([part.contiguous() for part in parts])


def continuous(state: State) -> Gradients:
    """The parts that can have a gradient."""
    return tuple(part for part in state if part.is_floating_point() or part.is_complex())


def leaves(state: State) -> State:
    """The same values, cut off from what made them and from each other."""
    cut = tuple(part.detach() for part in state)
    for part in continuous(cut):
        part.requires_grad_()
    return cut


def cloned(parts: Sequence[Tensor]) -> State:
    """Arguments that a step may write to, as in `h += x`, without harm to the record of a run."""
    return tuple([part.clone() for part in parts])


def pulled_back(
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
    inputs: Sequence[Tensor],
    create_graph: bool = False,
) -> list[Tensor | None]:
    """The product of `gradients` with the Jacobian; None for an input that the outputs do not depend on."""
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    # What `torch.autograd.grad` calls, once it has spent a third of a second importing sympy to check shapes.
    found = _engine_run_backward(
        roots, seeds, True, create_graph, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )
    return list(found)


def dense(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> Gradients:
    """Zeros in the place of None."""
    return tuple(torch.zeros_like(t) if g is None else g for g, t in zip(gradients, like, strict=True))


@torch.no_grad()
def trial(cell: Cell, x: Tensor, state: State) -> tuple[AbstractContextManager[Any], bool]:
    """Check one step's shapes. Give a context for the cell, and whether it writes to its arguments.

    The context promotes float32 constants, if need be.
    """
    arguments = cloned((x, *state))
    precision: AbstractContextManager[Any] = nullcontext()
    try:
        cell(arguments[0], arguments[1:])
    except RuntimeError:
        precision = Promoting()
        with precision:
            cell(arguments[0], arguments[1:])
    return precision, any(argument._version for argument in arguments)


def autograd_step(
    cell: Cell, precision: AbstractContextManager[Any], writes: bool, input_gradient: bool
) -> Step:
    """The step that defines the result. It serves any cell."""

    def forward(x: Tensor, state: State) -> tuple[Tensor, State, Any]:
        x, old = x.detach().requires_grad_(input_gradient), leaves(state)
        given = cloned((x, *old)) if writes else (x, *old)
        with precision:
            new = contiguous(cell.step(given[0], given[1:]))
            handed = leaves(new)
            y = cell.output(given[0], handed)
        return y.detach(), handed, ([x] * input_gradient, *map(continuous, (old, new, handed)), y)

    def through_output(saved: Any, gradients: Gradients) -> Sequence[Any]:
        inputs, _, _, handed, y = saved
        return pulled_back([y], gradients, [*handed, *inputs])

    def through_step(saved: Any, gradients: Gradients) -> Sequence[Any]:
        inputs, old, new, _, _ = saved
        back = dense(pulled_back(new, gradients, [*old, *inputs]), [*old, *inputs])
        return contiguous(back[: len(old)]), back[-1] if inputs else None

    return Step(forward, through_output, through_step, torch.enable_grad)


def replayed_step(step: Step, cell: Cell, x: Tensor, state: State) -> Step:
    """A replay of what `step` does on this example, or `step` itself if it might do otherwise on another."""
    x, state = x.contiguous().clone(), cloned(state)
    attributes = _attributes(cell)
    tape = Tape([x, *state])
    with tape, tape.guard():
        y, new, saved = step.forward(x, state)
    forward = list(tape.operations)
    recordings = []
    for derivative, results in ((step.through_output, (y,)), (step.through_step, continuous(new))):
        gradients, start = tuple(result.new_zeros(result.shape) for result in results), len(tape.operations)
        tape.add_inputs(gradients)
        with tape:
            found = derivative(saved, gradients)
        recordings.append((tape.operations[start:], gradients, found))
    # A tensor made from outside data on the way back comes from a derivative that was written without torch.
    imported = any(
        o.function is torch.ops.aten.lift_fresh_copy.default for o in tape.operations[len(forward) :]
    )
    if imported or not tape.replayable or attributes != _attributes(cell):
        return step
    kept = tuple(
        {id(tensor): tensor for recording in recordings for tensor in tape.needed(*recording)}.values()
    )
    through_output, through_step = (
        tape.function(ops, (kept, given), found) for ops, given, found in recordings
    )
    return Step(
        tape.function(forward, (x, state), (y, new, kept)), through_output, through_step, torch.inference_mode
    )


def _attributes(cell: Cell) -> list[tuple[str, int]]:
    """What a cell that counts its steps, or keeps anything else between them, changes."""
    tables = [table for module in cell.modules() for table in (vars(module), module._buffers)]
    return [(name, id(value)) for table in tables for name, value in table.items()]
