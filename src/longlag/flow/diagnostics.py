"""Every diagnostic of one batch, reduced to scalars and curves for a logger or a figure."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longlag.errors import unknown
from longlag.flow.gates import Gate, gate_values, retention
from longlag.flow.gradient import Loss
from longlag.flow.inputs import InputGradient, input_gradient
from longlag.flow.isolation import Model
from longlag.flow.lyapunov import jacobian_norm, lyapunov_spectrum, state_size
from longlag.flow.profile import at_step, band, by_lag, scored_prefix
from longlag.flow.weights import truncation

EXPONENTS = 8
JACOBIAN_SAMPLES = 4


class Curve(NamedTuple):
    """Named lines over one `x`."""

    x_label: str
    y_label: str
    lines: dict[str, np.ndarray]
    x: np.ndarray


@dataclass
class Diagnosis:
    """Keys begin with the diagnostic's name. `gates` and `inputs` are those two's results in full."""

    scalars: dict[str, float] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    gates: dict[tuple[str, str], Gate] = field(default_factory=dict)
    inputs: InputGradient | None = None

    def draw(
        self, key: str, x_label: str, y_label: str, lines: dict[str, Tensor], x: range | None = None
    ) -> None:
        """Add a curve whose lines are the medians of `[batch, points]`."""
        medians = {name: band(values).median for name, values in lines.items()}
        if medians:
            points = x or range(len(next(iter(medians.values()))))
            self.curves[key] = Curve(x_label, y_label, medians, np.array(points))


class _Probe(NamedTuple):
    model: Model
    x: Tensor
    last: Tensor
    mask: Tensor | None
    loss: Loss
    readout: Callable[[Tensor], Tensor] | None
    relevant: Tensor | None
    value_channel: int | None


def diagnose(
    names: Iterable[str],
    model: Model,
    x: Tensor,
    mask: Tensor | None,
    loss: Loss,
    readout: Callable[[Tensor], Tensor] | None = None,
    relevant: Tensor | None = None,
    value_channel: int | None = None,
) -> Diagnosis:
    """Run the named ones of `DIAGNOSTICS`. `model`, `x`, `mask` and `loss` are as for `lag_profile`.

    `relevant`, `[batch, time]`, marks the input steps that matter. With it, `readout` and `value_channel`,
    the first prediction is also differentiated by that channel of the first marked step.
    """
    chosen = dict.fromkeys(names)
    for name in chosen:
        if name not in DIAGNOSTICS:
            raise unknown("diagnostic", name, DIAGNOSTICS)
    x, last = scored_prefix(x, mask)
    mask, relevant = (
        None if steps is None else steps[:, : x.shape[1]].to(x.device) for steps in (mask, relevant)
    )
    found = Diagnosis()
    for name in chosen:
        _DIAGNOSTICS[name](_Probe(model, x, last, mask, loss, readout, relevant, value_channel), found)
    return found


def _gates(probe: _Probe, found: Diagnosis) -> None:
    found.gates.update(gate_values(probe.model, probe.x, probe.last + 1))
    for (layer, name), gate in found.gates.items():
        closed, opened = gate.saturation()
        summary = {"mean": gate.values.nanmean(), "closed": closed.mean(), "open": opened.mean()}
        if gate.retains:
            constants = gate.time_constants()
            summary |= {"time_constant": constants.median(), "time_constant_max": constants.max()}
        found.scalars.update({f"gates/{layer}.{name}/{key}": float(value) for key, value in summary.items()})
    means = {f"{layer}.{name}": gate.values.mean(2) for (layer, name), gate in found.gates.items()}
    found.draw("gates/mean", "step", "mean over units", means)
    if any(gate.retains for gate in found.gates.values()):
        for (layer, name), curves in retention(probe.model, probe.x, probe.mask).items():
            labels = (
                f"measured dL/d{found.gates[layer, name].retains}",
                f"through {name} alone",
                f"product of {name}",
            )
            found.draw(
                f"gates/{layer}.{name}/retention", "lag", "log10 norm", dict(zip(labels, curves, strict=True))
            )


def _lyapunov(probe: _Probe, found: Diagnosis) -> None:
    x, lengths = probe.x[:JACOBIAN_SAMPLES], probe.last[:JACOBIAN_SAMPLES] + 1
    size = state_size(probe.model, x)
    count = min(EXPONENTS, size)
    exponents = lyapunov_spectrum(probe.model, x, count, lengths)
    found.draw("lyapunov/spectrum", "rank", "ln per step", {"exponent": exponents}, range(1, count + 1))
    # The cost of a singular value grows with the cube of the size, so a larger state gets fewer steps.
    every = math.ceil(x.shape[1] / min(128, max(8, 2**30 // size**3)))
    norms = jacobian_norm(probe.model, x, lengths, every)
    lines = {"largest singular value": norms}
    found.draw("lyapunov/jacobian_norm", "step", "singular value", lines, range(0, x.shape[1], every))
    found.scalars["lyapunov/largest"] = float(exponents[:, 0].nanmedian())
    found.scalars["lyapunov/jacobian_norm"] = float(norms.nanmedian())


def _inputs(probe: _Probe, found: Diagnosis) -> None:
    model, x, last, _, loss, readout, relevant, channel = probe
    gradient = found.inputs = input_gradient(model, x, at_step(loss, last), last + 1)
    found.draw("inputs/gradient", "lag", "log10 norm", {"dL/dx": by_lag(gradient.log10_norm, last)})
    if relevant is None:
        return
    found.scalars["inputs/relevant_share"] = float(gradient.share(relevant).nanmean())
    found.scalars["inputs/relevant_share_by_chance"] = float((relevant.sum(1) / (last + 1)).mean())
    if readout is not None and channel is not None:
        values = input_gradient(model, x, at_step(lambda y: readout(y)[:, 0], last), last + 1).values
        first = values[torch.arange(len(x), device=x.device), relevant.int().argmax(1), channel]
        found.scalars["inputs/first_value_derivative"] = float(first[relevant.any(1)].mean())


def _weights(probe: _Probe, found: Diagnosis) -> None:
    cut = truncation(probe.model, probe.x, probe.mask, probe.loss)
    found.draw("weights/by_lag", "lag", "log10 share of the norm", {"part": cut.log10_part[None]})
    found.draw("weights/truncation", "steps kept", "log10 relative error", {"error": cut.log10_error[None]})
    found.scalars["weights/steps_for_1_percent"] = (
        cut.steps_needed(0.01) if cut.log10_error[0] == 0 else math.nan
    )


_DIAGNOSTICS = {"gates": _gates, "lyapunov": _lyapunov, "inputs": _inputs, "weights": _weights}
DIAGNOSTICS = tuple(_DIAGNOSTICS)
