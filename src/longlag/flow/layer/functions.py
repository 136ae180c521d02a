"""One step of a cell and its derivative, as functions that a loop over time can call."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.flow.autograd import cloned, contiguous, differentiable, leaves, or_zeros, vjp
from longlag.flow.layer.trial import Trial

Gradients = tuple[Tensor, ...]


class Functions(NamedTuple):
    """Call them inside `context()`, on contiguous tensors. Gradients cover the parts that are not integers.

    `forward(x, state)` gives the output, the new state and what the derivatives need. These take that and a
    gradient at the output, or at the new state. `through_output` gives one for each part of the new state
    and then one for the input if it is wanted, with None for zero. `through_step` gives a pair: the
    contiguous gradients at the old state, and that at the input or None.
    """

    forward: Callable[[Tensor, State], tuple[Tensor, State, Any]]
    through_output: Callable[[Any, Gradients], Sequence[Any]]
    through_step: Callable[[Any, Gradients], Sequence[Any]]
    context: Callable[[], AbstractContextManager[Any]]

    def backward(
        self, saved: Any, carried: Gradients, direct: Tensor | None
    ) -> tuple[Gradients, Gradients, Any]:
        """The total gradient at the new state, what it carries to the old one, and that at the input.

        `carried` comes from the next step. `direct` is the gradient at the output, or None for zero.
        """
        if direct is None:
            onward, at_input = self.through_step(saved, carried)
            return carried, onward, at_input
        more = self.through_output(saved, (direct.contiguous(),))
        total = contiguous([g if add is None else g + add for g, add in zip(carried, more, strict=False)])
        onward, at_input = self.through_step(saved, total)
        return total, onward, at_input if at_input is None or more[-1] is None else at_input + more[-1]


def autograd_functions(cell: Cell, seen: Trial, input_gradient: bool) -> Functions:
    """The functions that define the result. They serve any cell."""

    def forward(x: Tensor, state: State) -> tuple[Tensor, State, Any]:
        x, old = x.detach().requires_grad_(input_gradient), leaves(state)
        given = cloned((x, *old)) if seen.writes else (x, *old)
        with seen.precision:
            new = contiguous(cell.step(given[0], given[1:]))
            handed = leaves(new)
            y = cell.output(given[0], handed)
        return y.detach(), handed, ([x] * input_gradient, *map(differentiable, (old, new, handed)), y)

    def through_output(saved: Any, gradients: Gradients) -> Sequence[Any]:
        inputs, _, _, handed, y = saved
        return vjp([y], gradients, [*handed, *inputs])

    def through_step(saved: Any, gradients: Gradients) -> Sequence[Any]:
        inputs, old, new, _, _ = saved
        back = or_zeros(vjp(new, gradients, [*old, *inputs]), [*old, *inputs])
        return contiguous(back[: len(old)]), back[-1] if inputs else None

    return Functions(forward, through_output, through_step, torch.enable_grad)
