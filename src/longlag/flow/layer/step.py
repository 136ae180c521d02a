"""A cell made ready for probing: tried once, and given the fastest functions that are right for it."""

from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from longlag.cell import Cell, State, check_state_names
from longlag.errors import LonglagError
from longlag.flow.autograd import contiguous, is_differentiable
from longlag.flow.isolation import other_streams, torch_streams
from longlag.flow.layer.functions import Functions, autograd_functions
from longlag.flow.layer.trial import Snapshot, trial
from longlag.flow.precision import Promoting


class Step:
    """A float64 cell, made ready for inputs like `x`, `[batch, input]`, and states like `state`.

    `parts` are the indices of the parts of the state that have a gradient.
    """

    def __init__(self, cell: Cell, x: Tensor, state: State, input_gradient: bool) -> None:
        check_state_names(cell)
        self.cell, self.input_gradient, self._x = cell, input_gradient, x.clone().contiguous()
        # A state of zeros would hide any noise that multiplies it.
        self._state = contiguous([part + 0.5 if is_differentiable(part) else part.clone() for part in state])
        others = other_streams(cell)
        self.trial = trial(cell, self._x, self._state, others)
        self.parts = [k for k, part in enumerate(state) if is_differentiable(part)]
        self._streams = [*torch_streams(x.device), *others]
        self.traced = False
        """Whether a trace has shown that every step does what the trial did."""

    @property
    def fusable(self) -> bool:
        """Whether the engine's kernel may run it, if the engine can compile one."""
        plain = all(part.dtype == torch.float64 and part.is_cpu for part in self._state)
        seen = self.trial
        return plain and not (seen.draws or seen.side_effects or isinstance(seen.precision, Promoting))

    @property
    def memory(self) -> list[int]:
        """`parts` without those that no input ever reaches, such as a dropout mask or a clock."""
        # Where a cell may branch on values, one step does not show all that the input can reach.
        seen = self.trial
        return [
            k for k in self.parts if (k in seen.driven if self.traced else k not in seen.unchanged)
        ] or self.parts

    @cached_property
    def functions(self) -> Functions:
        """The fastest that are right for the cell."""
        functions = reference = autograd_functions(self.cell, self.trial, self.input_gradient)
        before, results = self.snapshot(), None
        if not self.trial.side_effects:
            # The recorder uses names that torch may change, and autograd gives the same values without it.
            with suppress(ImportError, AttributeError):
                from longlag.flow.layer.recording import replayed

                functions, results = replayed(reference, self._x, self._state)
        if results is None:
            before.restore()
            y, new, _ = reference.forward(self._x, self._state)
            results = y, *new
        before.restore()
        if not all(map(_close, results, self.trial.results)):
            raise LonglagError(
                f"Cannot probe {type(self.cell).__name__}: the same step gave two results. Draw random "
                "numbers from a global generator or one that the cell holds, and keep all else that changes "
                "in the state."
            )
        if functions is not reference:
            self.traced, self._streams = True, torch_streams(self._x.device) if self.trial.draws else []
        return functions

    def snapshot(self) -> Snapshot:
        """What has to be put back, to take the coming steps a second time."""
        return Snapshot(self._streams, self.cell if self.trial.side_effects else None)

    def require_deterministic(self, measurement: str) -> None:
        """For measurements that take steps again out of order, which would draw other random numbers."""
        if self.trial.draws or self.trial.side_effects:
            raise NotMeasurable(
                f"Cannot measure {measurement}: a step of {type(self.cell).__name__} draws random numbers "
                "or changes the cell, even in evaluation mode."
            )


class NotMeasurable(LonglagError):
    """A diagnostic has no meaning for this model, or cannot be computed rightly for it."""


def _close(a: Tensor, b: Tensor) -> bool:
    return a.equal(b) or torch.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True)
