"""How much of a state's gradient the gate that retains it explains."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.flow.autograd import differentiable
from longlag.flow.diagnostics.gates import Gate, named_gates
from longlag.flow.gradient import Loss
from longlag.flow.isolation import isolated
from longlag.flow.lags import by_lag, run_scored, unit_loss
from longlag.flow.layer.backward import Span
from longlag.flow.network.calls import Call
from longlag.flow.scaled import Scaled


class Retention(NamedTuple):
    """log10 of three curves, each `[batch, lags]`, for a part of the state that a gate retains.

    `measured` is the norm of its gradient. `through_gate` is what that would be if, from the first lag at
    which it is not zero, the gradient were only multiplied by the gate. `product` is the gate's product
    alone, as a root mean square over units.
    """

    measured: Tensor
    through_gate: Tensor
    product: Tensor


def retention(
    model: nn.Module, x: Any, mask: Tensor | None = None, loss: Loss = unit_loss
) -> dict[tuple[str, str], Retention]:
    """The curves of each retaining gate, by layer and gate name. The arguments are `lag_profile`'s."""
    with isolated(x):
        scored = run_scored(model, x, mask)
        calls = scored.run.record.whole_calls("retention")
        entries = {call: [_Entry(part) for part in differentiable(call.run.first)] for call in calls}

        def visit(call: Call, span: Span) -> None:
            for entry, gradient in zip(entries[call], span.states, strict=True):
                entry.see(span.start, gradient)

        flow, found = scored.backward(loss, visit=visit), {}
        for call in calls:
            names, origin = call.run.cell.state_names, flow.origin[call.name]
            parts = dict(zip((names[k] for k in call.run.step.parts), entries[call], strict=True))
            for name, gate in named_gates(call.run).items():
                if gate.retains in parts:
                    measured = flow.log10_norm[call.name, gate.retains]
                    curves = measured, *_predicted(name, gate, parts[gate.retains], origin)
                    found[call.name, name] = Retention(*(by_lag(curve, origin) for curve in curves))
        return found


class _Entry:
    """For each sample, the latest `step` at which a part's gradient is not zero, and the gradient there."""

    def __init__(self, part: Tensor) -> None:
        self.values, self.exponent = (field[:, 0] for field in Scaled.zeros(part[:, None]))
        self.step = torch.zeros(len(part), dtype=torch.int64, device=part.device)

    def see(self, start: int, gradient: Scaled) -> None:
        reached = gradient.exponent > -math.inf
        (samples,) = (reached.any(1) & (self.exponent == -math.inf)).nonzero(as_tuple=True)
        at = samples, (reached * torch.arange(reached.shape[1], device=reached.device)).amax(1)[samples]
        self.values[samples], self.exponent[samples] = gradient.values[at], gradient.exponent[at]
        self.step[samples] = start + at[1]


def _predicted(name: str, gate: Gate, entry: _Entry, last: Tensor) -> tuple[Tensor, Tensor]:
    """`Retention`'s `through_gate` and `product`, by step."""
    _, time, units = gate.values.shape
    steps = torch.arange(time, device=last.device)

    def log10_norm(start: Tensor, end: Tensor) -> Tensor:
        """At step t, that of `start` times the gates from step t + 1 to step `end[b]`."""
        norms = []
        for values, first, stop in zip(
            gate.values, start, end, strict=True
        ):  # a gate may be as large as a state
            later = values.abs().log().roll(-1, 0).masked_fill_((steps >= stop)[:, None], 0)
            norms.append((2 * (later.flip(0).cumsum(0).flip(0) + first.log())).logsumexp(1))
        return torch.stack(norms) / (2 * math.log(10))

    start = _norm_by_unit(name, gate, entry.values)
    through_gate = log10_norm(start, entry.step) + entry.exponent[:, None]
    product = log10_norm(torch.full_like(start, units**-0.5), last)
    return through_gate.masked_fill(steps > entry.step[:, None], -math.inf), product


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
