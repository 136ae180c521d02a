"""Compares a cell's derivatives with finite differences, and finds the line at which they part."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.checks.lines import LineLog, first_where
from longlag.checks.trials import TIME, Fault, close, inputs, logged
from longlag.flow.isolation import copied
from longlag.models.layers import Recurrent
from longlag.nested import leaves

_STEP = 1e-7
# Long enough for a wrong gradient in any part of the state to reach the output.
_LONG = 24


def gradients(cell: Cell) -> str | None:
    """Results are finite, and their derivatives by the input and the weights equal finite differences.

    Returns a note if the cell has a surrogate gradient, which finite differences cannot judge.
    """
    note = _compare(cell)
    # Finite differences say nothing of a cell that updates itself in training, as spectral norm does.
    if not logged(copied(cell).train(), inputs(cell)).writes:
        note = _compare(cell.train()) or note
    return note


class _Moved:
    """A run as a function of how far the input and each weight move, each along one random direction."""

    def __init__(self, cell: Cell, time: int) -> None:
        self._layer = Recurrent(cell, "eager")
        # A weight that starts at a round number may sit on a kink, and one at zero hides those behind it.
        # The others move only a little, since they may have a domain, as a decay just below 1 has.
        self._weights = {
            name: w.detach() + torch.randn_like(w) * torch.where(w == 0, 0.01, 1e-5 * w.detach().abs())
            for name, w in self._layer.named_parameters()
            if w.requires_grad
        }
        self._points = [inputs(cell, time=time), *self._weights.values()]
        self._directions = [torch.randn_like(point) / max(point.numel(), 1) ** 0.5 for point in self._points]
        self.zero = torch.zeros(len(self._points), dtype=torch.float64, requires_grad=True)

    def __call__(self, amounts: Tensor) -> tuple[Tensor, State]:
        x, *weights = (p + a * d for p, a, d in zip(self._points, amounts, self._directions, strict=True))
        # The seed and the copy make each run draw the same noise, from torch's generator or the cell's own.
        torch.default_generator.manual_seed(0)
        moved = dict(zip(self._weights, weights, strict=True))
        return torch.func.functional_call(copied(self._layer), moved, (x,))

    def log(self, shift: float = 0.0) -> LineLog:
        return LineLog(partial(self, self.zero + shift), self._layer)

    def passes(self, parts: slice) -> bool:
        """Whether `gradcheck` accepts these parts of the pair of output and last state."""
        return torch.autograd.gradcheck(
            lambda amounts: _digest(self(amounts)[parts]), self.zero, eps=_STEP, raise_exception=False
        )

    def slope(self, values: Any) -> Tensor:
        """Autograd's derivative of the values' digest, when everything moves at once."""
        return torch.autograd.grad(_digest(values) + 0 * self.zero.sum(), self.zero, retain_graph=True)[
            0
        ].sum()

    def overwritten(self, values: Any) -> bool:
        try:
            self.slope(values)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            return True
        return False


def _compare(cell: Cell) -> str | None:
    moved = _Moved(cell, TIME)
    y, state = results = moved(moved.zero)
    # A state in log space may hold minus infinity.
    if not y.isfinite().all() or any(part.isnan().any() for part in state):
        line = first_where([moved.log()], lambda value: not value.isfinite().all())
        raise Fault("The result is not finite.", line)
    if moved.overwritten(results):
        later = itertools.dropwhile(lambda value: not moved.overwritten(value.tensor), moved.log().values)
        raise Fault(
            "A value that the backward pass needs is changed in place. Make a new tensor.",
            next((value.line for value in later if value.in_place), None),
        )
    # A detached stabiliser, as an mLSTM's running maximum, changes the state's gradient but not the output's.
    if moved.passes(slice(None)) or _Moved(cell, _LONG).passes(slice(1)):
        return None

    flat = False

    def wrong(here: Tensor, ahead: Tensor, behind: Tensor) -> bool:
        nonlocal flat
        expected = (_digest(ahead) - _digest(behind)) / (2 * _STEP)
        differs = not torch.allclose(moved.slope(here), expected, 1e-3, 1e-5)
        flat = differs and close(ahead, behind, 1e-13)
        return differs

    line = first_where([moved.log(shift) for shift in (0, _STEP, -_STEP)], wrong)
    # A value that does not move at all, such as a spike, has a gradient only if its author gave it one.
    if flat and moved.slope(results).isfinite():
        return f"finite; what follows the surrogate gradient is not compared\n    at {line}"
    raise Fault("The gradient differs from finite differences: it is cut, wrong or not finite.", line)


def _digest(values: Any) -> Tensor:
    """A fixed linear function of the floats in `values`, with no pattern that an error could hide in."""
    parts = [
        torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in leaves(values)
    ]
    flat = torch.cat(
        [torch.zeros(0), *(part.flatten() for part in parts if part.is_floating_point())]
    ).double()
    weights = torch.arange(len(flat), dtype=torch.float64).square().cos() / max(len(flat), 1) ** 0.5
    return flat.masked_fill(flat.isinf(), 0) @ weights
