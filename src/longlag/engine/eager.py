"""The Python loop over a cell's steps. It defines what every other engine must compute."""

from collections.abc import Callable

import torch
from torch import Tensor

from longlag.cell import State
from longlag.errors import LonglagError

Step = Callable[[Tensor, State], tuple[Tensor, State]]


def run(
    cell: Step, output_size: int, x: Tensor, state: State, lengths: Tensor | None
) -> tuple[Tensor, State]:
    """Outputs, `[batch, time, output]`, and the last state."""
    batch, time, _ = x.shape
    if batch == 0 or time == 0:
        return x.new_zeros(batch, time, output_size), state
    live = live_steps(lengths, time)
    shortest, longest = (time, time) if lengths is None else map(int, lengths.aminmax())
    cell, outputs = _Shielded(cell), []
    for t, x_t in enumerate(x.unbind(1)[:longest]):
        y, state = (
            cell(x_t, state) if live is None or t < shortest else padded_step(cell, x_t, state, live[:, t])
        )
        outputs.append(y)
    padding = (outputs[0] if outputs else x).new_zeros(batch, output_size)
    return torch.stack(outputs + [padding] * (time - longest), 1), state


class _Shielded:
    """Gives copies to a step that writes to its arguments, as in `h += x`.

    It would otherwise overwrite the outputs so far, and the caller's input and first state.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._writes: bool | None = None
        # Writes are seen by a private counter. Where there is none, every step gets copies.
        if torch.is_inference_mode_enabled() or not hasattr(Tensor, "_version"):
            self._writes = True

    def __call__(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        if self._writes is not False:
            x, state = x.clone(), tuple(part.clone() for part in state)
        if self._writes:
            return self._step(x, state)
        watched = [tensor for tensor in (x, *state) if not tensor.is_inference()]
        before = [tensor._version for tensor in watched]
        result = self._step(x, state)
        wrote = before != [tensor._version for tensor in watched]
        if wrote and self._writes is False:
            raise LonglagError("step changes its arguments in place, at some steps only. Write h = h + x.")
        self._writes = wrote
        return result


def live_steps(lengths: Tensor | None, time: int) -> Tensor | None:
    """Booleans, `[batch, time]`, false on padding."""
    return None if lengths is None else torch.arange(time, device=lengths.device) < lengths[:, None]


def padded_step(cell: Step, x: Tensor, state: State, live: Tensor) -> tuple[Tensor, State]:
    """One step that only the rows where `live`, `[batch]`, is true take. At least one row is live.

    A finished row repeats a live row's step and drops the result. Its own padding, or zeros in its place,
    could make the step NaN, and a zero gradient times NaN would then reach the weights.
    """
    rows = torch.where(live, torch.arange(len(live), device=live.device), live.to(torch.uint8).argmax())
    y, new = cell(x.index_select(0, rows), tuple(part.index_select(0, rows) for part in state))

    def chosen(taken: Tensor, kept: Tensor | float) -> Tensor:
        return torch.where(live.view(-1, *[1] * (taken.dim() - 1)), taken, kept)

    return chosen(y, 0.0), tuple(map(chosen, new, state))
