"""The values that a cell names with `name_gate`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longlag.cell import Cell, State
from longlag.errors import LonglagError, unknown
from longlag.flow.autograd import cloned
from longlag.flow.isolation import isolated
from longlag.flow.layer.trajectory import Trajectory
from longlag.flow.network.forward import run_model
from longlag.models.layers import Lengths

CLOSED, OPEN = 0.1, 0.9
_Named = dict[str, tuple[Tensor, str | None]]


@dataclass(frozen=True)
class Gate:
    """`values` is `[batch, time, units]`, with `nan` on padding. `retains` is the part that it keeps.

    `shape` is that of one sample's value, before it was flattened into units. `first`, `[batch]`, is
    the step that a layer in reverse takes first.
    """

    values: Tensor
    retains: str | None
    shape: tuple[int, ...] = ()
    first: Tensor | None = None

    def saturation(self) -> tuple[Tensor, Tensor]:
        """For each unit, the fraction of steps at which it is below `CLOSED`, and above `OPEN`."""
        steps = (~self.values.isnan()).sum((0, 1)).double()
        return (self.values < CLOSED).sum((0, 1)) / steps, (self.values > OPEN).sum((0, 1)) / steps

    def time_constants(self) -> Tensor:
        """For each unit, the steps over which the gate's product falls by a factor of e, or `inf`.

        The first step is left out: it has nothing to retain, and a cell may close the gate fully there.
        """
        logs = self.values.abs().log_()
        logs[torch.arange(len(logs)), 0 if self.first is None else self.first] = math.nan
        rate = -logs.nanmean((0, 1))
        return (1 / rate).masked_fill(rate <= 0, math.inf)


def gate_values(model: nn.Module, x: Any, lengths: Lengths = None) -> dict[tuple[str, str], Gate]:
    """Each named gate at every step, by layer name and gate name. The arguments are `gradient_flow`'s."""
    with isolated(x):
        record = run_model(model, x, lengths).record
        gates = {call: named_gates(call.run) for call in record.calls}
        values = record.by_layer(lambda call: {name: gate.values for name, gate in gates[call].items()})
        return {
            (call.name, name): replace(
                gate,
                values=values[call.name, name],
                first=call.run.lengths - 1 if call.place.reverse else None,
            )
            for call, own in gates.items()
            for name, gate in own.items()
        }


def named_gates(run: Trajectory) -> dict[str, Gate]:
    """Run the steps again, with the same random numbers, for the values that they name."""
    # A gate that is made of weights alone has no batch axis: its shape is the same for one sample as for two.
    x, first = run.x[:1, 0], [part[:1] for part in run.first]
    alone, _ = _step(run, x.clone(), cloned(first))
    pair, _ = _step(run, torch.cat([x, x]), tuple(torch.cat([part, part]) for part in first))
    (batch, time), state, gates = run.live.shape, run.first, {}
    rows = {name: 1 if value.shape == pair[name][0].shape else batch for name, (value, _) in alone.items()}
    for name, (value, retains) in alone.items():
        shape = tuple(value.shape[value.shape[:1] == (1,) :])
        if value.shape == pair[name][0].shape and retains in run.cell.state_names:
            part = run.first[run.cell.state_names.index(retains)]
            shape = (1,) * (part.dim() - 1 - len(shape)) + shape
        gates[name] = Gate(value.new_empty(batch, time, value.numel()), retains, shape)
    for t, x in enumerate(run.inputs_again() if gates else ()):
        given = cloned((x, *state)) if run.step.trial.writes else (x, *state)
        named, state = _step(run, given[0], given[1:])
        if named.keys() != gates.keys():
            raise LonglagError(f"{type(run.cell).__name__} must name the same gates at every step.")
        for name, (value, _) in named.items():
            gates[name].values[:, t] = value.reshape(rows[name], -1)
    for gate in gates.values():
        gate.values.masked_fill_(~run.live[..., None], math.nan)
    return gates


@torch.no_grad()
def _step(run: Trajectory, x: Tensor, state: State) -> tuple[_Named, State]:
    """What one step passes to `name_gate`, and its new state."""
    named: _Named = {}
    cells = [module for module in run.cell.modules() if isinstance(module, Cell)]
    for cell in cells:
        vars(cell)["name_gate"] = partial(_keep, named, cell, x.device)
    with run.step.trial.precision:
        _, new = run.cell(x, state)
    for cell in cells:
        del cell.name_gate
    return named, new


def _keep(
    named: _Named, cell: Cell, device: torch.device, name: str, value: Tensor, retains: str | None = None
) -> Tensor:
    if name in named:
        raise LonglagError(
            f"{type(cell).__name__} names two gates {name!r} in one step. Give each its own name."
        )
    if retains is not None and retains not in cell.state_names:
        raise unknown(f"state for gate {name!r} to retain:", retains, cell.state_names)
    named[name] = torch.as_tensor(value, dtype=torch.float64, device=device).clone(), retains
    return value
