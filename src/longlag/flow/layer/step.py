"""A cell made ready for probing: tried once, and given the fastest functions that are right for it."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from longlag.cell import Cell, State, check_state_names
from longlag.errors import LonglagError
from longlag.flow.autograd import contiguous, is_differentiable
from longlag.flow.isolation import Stream, other_streams, torch_streams
from longlag.flow.layer.functions import Functions, autograd_functions
from longlag.flow.layer.trial import Snapshot, Trial, trial


@dataclass(frozen=True)
class Step:
    """A float64 cell, made ready for one batch size.

    `parts` are the indices of the parts of the state that have a gradient. `memory` leaves out those that
    no input ever reaches, such as a dropout mask or a clock.
    """

    cell: Cell
    input_gradient: bool
    functions: Functions
    trial: Trial
    parts: list[int]
    memory: list[int]
    streams: list[Stream]

    def snapshot(self) -> Snapshot:
        """What has to be put back, to take the coming steps a second time."""
        return Snapshot(self.streams, self.cell if self.trial.side_effects else None)

    def require_deterministic(self, measurement: str) -> None:
        """For measurements that take steps again out of order, which would draw other random numbers."""
        if self.trial.draws or self.trial.side_effects:
            raise NotMeasurable(
                f"Cannot measure {measurement}: a step of {type(self.cell).__name__} draws random numbers "
                "or changes the cell, even in evaluation mode."
            )


class NotMeasurable(LonglagError):
    """A diagnostic has no meaning for this model, or cannot be computed rightly for it."""


def prepare(cell: Cell, x: Tensor, state: State, input_gradient: bool) -> Step:
    """The step for inputs like `x`, `[batch, input]`, and states like `state`."""
    check_state_names(cell)
    # A state of zeros would hide any noise that multiplies it.
    x, state = x.contiguous(), contiguous([part + 0.5 if is_differentiable(part) else part for part in state])
    others = other_streams(cell)
    seen = trial(cell, x, state, others)
    functions = reference = autograd_functions(cell, seen, input_gradient)
    streams = [*torch_streams(x.device), *others]
    before, results = Snapshot(streams, cell if seen.side_effects else None), None
    if not seen.side_effects:
        # The recorder uses names that torch may change, and autograd gives the same values without it.
        with suppress(ImportError, AttributeError):
            from longlag.flow.layer.recording import replayed

            functions, results = replayed(reference, x, state)
    if results is None:
        before.restore()
        y, new, _ = reference.forward(x, state)
        results = y, *new
    before.restore()
    if not all(map(_close, results, seen.results)):
        raise LonglagError(
            f"Cannot probe {type(cell).__name__}: the same step gave two results. Draw random numbers from "
            "a global generator or one that the cell holds, and keep all else that changes in the state."
        )
    if functions is not reference:  # every step is now known to do what this one did
        streams = torch_streams(x.device) if seen.draws else []
    parts = [k for k, part in enumerate(state) if is_differentiable(part)]
    # Where a cell may branch on values, one step does not show all that the input can reach.
    memory = [k for k in parts if (k not in seen.unchanged if functions is reference else k in seen.driven)]
    return Step(cell, input_gradient, functions, seen._replace(results=()), parts, memory or parts, streams)


def _close(a: Tensor, b: Tensor) -> bool:
    return a.equal(b) or torch.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True)
