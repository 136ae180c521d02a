"""The values that a cell names with `name_gate`, and how much of the gradient its retaining gates explain."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longlag.cell import Cell
from longlag.errors import LonglagError, unknown
from longlag.flow.gradient import Loss, layer_gradients, output_gradient
from longlag.flow.isolation import Model, isolated
from longlag.flow.profile import at_step, by_lag, scored_prefix, unit_loss
from longlag.flow.scaled import Scaled, joint_log10_norm
from longlag.flow.trajectory import BLOCK, Trajectory, run_layers
from longlag.layers import Lengths

CLOSED, OPEN = 0.1, 0.9


@dataclass(frozen=True)
class Gate:
    """`values` is `[batch, time, units]`, with `nan` on padding. `retains` is the part that it keeps."""

    values: Tensor
    retains: str | None

    def saturation(self) -> tuple[Tensor, Tensor]:
        """For each unit, the fraction of steps at which it is below `CLOSED`, and above `OPEN`."""
        steps = (~self.values.isnan()).sum((0, 1)).double()
        return (self.values < CLOSED).sum((0, 1)) / steps, (self.values > OPEN).sum((0, 1)) / steps

    def time_constants(self) -> Tensor:
        """For each unit, the steps over which the gate's product falls by a factor of e, or `inf`.

        The first step is left out: it has nothing to retain, and a cell may close the gate fully there.
        """
        rate = -self.values[:, 1:].abs().log().nanmean((0, 1))
        return (1 / rate).masked_fill(rate <= 0, math.inf)


class Retention(NamedTuple):
    """log10 of three curves, each `[batch, lags]`, for a part of the state that a gate retains.

    `measured` is the norm of its gradient. `through_gate` is what that would be if, from the first lag at
    which it is not zero, the gradient were only multiplied by the gate. `product` is the gate's product
    alone, as a root mean square over units.
    """

    measured: Tensor
    through_gate: Tensor
    product: Tensor


def gate_values(model: Model, x: Tensor, lengths: Lengths = None) -> dict[tuple[str, str], Gate]:
    """Each named gate at every step of `x`, `[batch, time, input]`, by layer name and gate name."""
    with isolated(x):
        runs = run_layers(model, x, lengths, keep_states=True)
        return {(str(k), name): gate for k, run in enumerate(runs) for name, gate in _gates(run).items()}


def retention(
    model: Model, x: Tensor, mask: Tensor | None = None, loss: Loss = unit_loss
) -> dict[tuple[str, str], Retention]:
    """The curves of each retaining gate, by layer and gate name. The arguments are `lag_profile`'s."""
    with isolated(x):
        x, last = scored_prefix(x, mask)
        runs = run_layers(model, x, last + 1, keep_states=True)
        gradients = layer_gradients(runs, output_gradient(runs[-1], at_step(loss, last)))
        found = {}
        for index, (run, gradient) in enumerate(zip(runs, gradients, strict=True)):
            parts = dict(
                zip((run.cell.state_names[k] for k in run.differentiable), gradient.states, strict=True)
            )
            for name, gate in _gates(run).items():
                if gate.retains in parts:
                    curves = _retention(gate.values, parts[gate.retains], last)
                    found[str(index), name] = Retention(*(by_lag(curve, last) for curve in curves))
        return found


def _retention(gate: Tensor, gradient: Scaled, last: Tensor) -> Retention:
    batch, time, units = gate.shape
    steps, samples = torch.arange(time, device=gate.device), torch.arange(batch, device=gate.device)

    def log10_product(end: Tensor) -> Tensor:
        """At step t, that of the gates from step t + 1 to step `end[b]`."""
        later = gate.abs().log10().roll(-1, 1).where((steps < end[:, None])[..., None], 0)
        return later.flip(1).cumsum(1).flip(1)

    entry = ((gradient.exponent > -math.inf) * steps).amax(1)
    values = gradient.values[samples, entry].reshape(batch, -1)
    if values.shape[1] % units:
        raise LonglagError(f"A gate of {units} units cannot retain a part of the state of {values.shape[1]}.")
    # A gate with fewer units than its part holds a row of it each, as one value for a whole matrix does.
    start = torch.linalg.vector_norm(values.view(batch, 1, units, -1), dim=3).log10()
    through_gate = (
        joint_log10_norm((log10_product(entry) + start).unbind(2)) + gradient.exponent[samples, entry, None]
    )
    product = joint_log10_norm(log10_product(last).unbind(2)) - math.log10(units) / 2
    return Retention(
        gradient.log10_norm(), through_gate.masked_fill(steps > entry[:, None], -math.inf), product
    )


@torch.no_grad()
def _gates(run: Trajectory) -> dict[str, Gate]:
    """Run the steps again, many at a time, on a cell whose `name_gate` keeps what it is given."""
    named: dict[str, Gate] = {}
    blocks: list[dict[str, Gate]] = []
    for start in run.starts:
        x, *state = (part[:, start : start + BLOCK].flatten(0, 1) for part in (run.x, *run.before))
        named = {}
        cells = [module for module in run.cell.modules() if isinstance(module, Cell)]
        for cell in cells:
            vars(cell)["name_gate"] = partial(_keep, named, cell, len(x))
        with run.precision:
            run.cell(x, tuple(state))
        for cell in cells:
            del cell.name_gate
        blocks.append(named)
    gates = {}
    for name, gate in named.items():
        values = torch.cat([block[name].values.unflatten(0, (len(run.x), -1)) for block in blocks], 1)
        gates[name] = Gate(values.where(run.live[..., None], math.nan), gate.retains)
    return gates


def _keep(
    named: dict[str, Gate], cell: Cell, count: int, name: str, value: Tensor, retains: str | None = None
) -> Tensor:
    if name in named:
        raise LonglagError(
            f"{type(cell).__name__} names two gates {name!r} in one step. Give each its own name."
        )
    if retains is not None and retains not in cell.state_names:
        raise unknown(f"state for gate {name!r} to retain:", retains, cell.state_names)
    # A gate that is made of weights alone has no batch axis.
    batched = value.shape[:1] == (count,) and (value.dim() > 1 or count != cell.hidden_size)
    named[name] = Gate(value.double().reshape(count if batched else 1, -1).expand(count, -1).clone(), retains)
    return value
