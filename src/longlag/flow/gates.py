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
from longlag.flow.step import cloned
from longlag.flow.trajectory import BLOCK, Trajectory, run_layers
from longlag.models.layers import Lengths

CLOSED, OPEN = 0.1, 0.9
_Named = dict[str, tuple[Tensor, str | None]]


@dataclass(frozen=True)
class Gate:
    """`values` is `[batch, time, units]`, with `nan` on padding. `retains` is the part that it keeps.

    `shape` is that of one sample's value, before it was flattened into units.
    """

    values: Tensor
    retains: str | None
    shape: tuple[int, ...] = ()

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
                    curves = _retention(name, gate, parts[gate.retains], last)
                    found[str(index), name] = Retention(*(by_lag(curve, last) for curve in curves))
        return found


def _retention(name: str, gate: Gate, gradient: Scaled, last: Tensor) -> Retention:
    batch, time, units = gate.values.shape
    steps, samples = torch.arange(time, device=last.device), torch.arange(batch, device=last.device)

    def log10_product(end: Tensor) -> Tensor:
        """At step t, that of the gates from step t + 1 to step `end[b]`."""
        later = gate.values.abs().log10().roll(-1, 1).where((steps < end[:, None])[..., None], 0)
        return later.flip(1).cumsum(1).flip(1)

    entry = ((gradient.exponent > -math.inf) * steps).amax(1)
    start = _norm_by_unit(name, gate, gradient.values[samples, entry]).log10()[:, None]
    through_gate = (
        joint_log10_norm((log10_product(entry) + start).unbind(2)) + gradient.exponent[samples, entry, None]
    )
    product = joint_log10_norm(log10_product(last).unbind(2)) - math.log10(units) / 2
    return Retention(
        gradient.log10_norm(), through_gate.masked_fill(steps > entry[:, None], -math.inf), product
    )


def _norm_by_unit(name: str, gate: Gate, values: Tensor) -> Tensor:
    """The norm of the entries of `values`, `[batch, ...]`, that each unit of the gate multiplies."""
    part, units = values.shape[1:], math.prod(gate.shape)
    # A gate with fewer axes than its part holds a row of it each, or failing that a column each.
    ones = (1,) * (len(part) - len(gate.shape))
    for shape in (*gate.shape, *ones), (*ones, *gate.shape):
        if len(shape) == len(part) and all(n in (1, size) for n, size in zip(shape, part, strict=True)):
            return values.abs().square().sum_to_size(len(values), *shape).reshape(-1, units).sqrt()
    if part.numel() % units:
        raise LonglagError(
            f"Gate {name!r}, of shape {list(gate.shape)} for one sample, cannot retain {gate.retains!r}, "
            f"of shape {list(part)}. Name the value that multiplies it."
        )
    return torch.linalg.vector_norm(values.reshape(len(values), units, -1), dim=2)


def _gates(run: Trajectory) -> dict[str, Gate]:
    """Run the steps again, many at a time, for the values that they name."""
    alone = _named(run, [part[0, :1] for part in (run.x, *run.before)])
    blocks: dict[str, list[Tensor]] = {name: [] for name in alone}
    shapes = {name: tuple(value.shape[value.shape[:1] == (1,) :]) for name, (value, _) in alone.items()}
    for start in run.starts:
        arguments = [part[:, start : start + BLOCK].flatten(0, 1) for part in (run.x, *run.before)]
        named, count = _named(run, arguments), len(arguments[0])
        if named.keys() != alone.keys():
            raise LonglagError(f"{type(run.cell).__name__} must name the same gates at every step.")
        for name, (value, retains) in named.items():
            # A gate that is made of weights alone has no batch axis: its shape is the same for one sample.
            rows = 1 if value.shape == alone[name][0].shape else count
            if rows < count and retains in run.cell.state_names:
                part = run.first[run.cell.state_names.index(retains)]
                shapes[name] = (1,) * (part.dim() - 1 - len(shapes[name])) + shapes[name]
            blocks[name].append(value.reshape(rows, -1).expand(count, -1).unflatten(0, (len(run.x), -1)))
    return {
        name: Gate(torch.cat(blocks[name], 1).where(run.live[..., None], math.nan), retains, shapes[name])
        for name, (_, retains) in alone.items()
    }


@torch.no_grad()
def _named(run: Trajectory, arguments: list[Tensor]) -> _Named:
    """What one step on `arguments`, the input and the state, passes to `name_gate`."""
    named: _Named = {}
    cells = [module for module in run.cell.modules() if isinstance(module, Cell)]
    for cell in cells:
        vars(cell)["name_gate"] = partial(_keep, named, cell, run.x.device)
    with run.precision:
        run.cell(arguments[0].clone(), cloned(arguments[1:]))
    for cell in cells:
        del cell.name_gate
    return named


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
