"""Every diagnostic of one batch, reduced to scalars and curves for a logger or a figure."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from longlag.errors import unknown
from longlag.flow.diagnostics.eigenvalues import eigenvalues
from longlag.flow.diagnostics.gates import Gate, gate_values
from longlag.flow.diagnostics.inputs import InputGradient, at_input, tap_input
from longlag.flow.diagnostics.jacobian import memory_size
from longlag.flow.diagnostics.lyapunov import spectrum
from longlag.flow.diagnostics.rank import ranks
from longlag.flow.diagnostics.retention import retention
from longlag.flow.diagnostics.singular_value import largest_singular_values
from longlag.flow.diagnostics.weights import truncation
from longlag.flow.gradient import Loss
from longlag.flow.isolation import isolated
from longlag.flow.lags import by_lag, run_scored, scored_arguments
from longlag.flow.layer.step import NotMeasurable
from longlag.flow.network.calls import Calls
from longlag.flow.network.forward import run_model
from longlag.flow.profile import band

EXPONENTS = 8
JACOBIAN_SAMPLES = 4
MOST_STEPS = 128

log = logging.getLogger(__name__)


class Curve(NamedTuple):
    """Named lines over one `x`."""

    x_label: str
    y_label: str
    lines: dict[str, np.ndarray]
    x: np.ndarray


@dataclass
class Diagnosis:
    """Keys begin with the diagnostic's name. `gates`, `inputs` and `eigenvalues` are results in full."""

    scalars: dict[str, float] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    gates: dict[tuple[str, str], Gate] = field(default_factory=dict)
    inputs: InputGradient | None = None
    eigenvalues: dict[str, Tensor] = field(default_factory=dict)

    def draw(
        self, key: str, x_label: str, y_label: str, lines: dict[str, Tensor], x: range | None = None
    ) -> None:
        """Add a curve whose lines are the medians of `[batch, points]`."""
        medians = {name: band(values).median for name, values in lines.items()}
        if medians:
            points = x or range(len(next(iter(medians.values()))))
            self.curves[key] = Curve(x_label, y_label, medians, np.array(points))


@dataclass
class _Probe:
    model: nn.Module
    x: Tensor
    last: Tensor
    mask: Tensor | None
    loss: Loss
    readout: Callable[[Tensor], Tensor] | None
    relevant: Tensor | None
    value_channel: int | None

    @cached_property
    def few(self) -> Calls:
        """The run of the few samples that the costly diagnostics share."""
        x, lengths = self.x[:JACOBIAN_SAMPLES], self.last[:JACOBIAN_SAMPLES] + 1
        return run_model(self.model, x, lengths, taps=False).record

    def steps(self, count: int) -> range:
        """At most `count` of the steps, and at most `MOST_STEPS`."""
        return range(0, self.x.shape[1], math.ceil(self.x.shape[1] / min(count, MOST_STEPS)))


def diagnose(
    names: Iterable[str],
    model: nn.Module,
    x: Tensor,
    mask: Tensor | None,
    loss: Loss,
    readout: Callable[[Tensor], Tensor] | None = None,
    relevant: Tensor | None = None,
    value_channel: int | None = None,
) -> Diagnosis:
    """Run the named ones of `DIAGNOSTICS`. `model`, `x`, `mask` and `loss` are as for `lag_profile`.

    `model` is called as a `Stack` is. A diagnostic that cannot be measured for it is left out, with a note.

    `relevant`, `[batch, time]`, marks the input steps that matter. With it, `readout` and `value_channel`,
    the first prediction is also differentiated by that channel of the first marked step.
    """
    chosen = dict.fromkeys(names)
    for name in chosen:
        if name not in DIAGNOSTICS:
            raise unknown("diagnostic", name, DIAGNOSTICS)
    x, _, last = scored_arguments(model, x, mask)
    last = torch.full((len(x),), x.shape[1] - 1, device=x.device) if last is None else last
    mask, relevant = (
        None if steps is None else steps[:, : x.shape[1]].to(x.device) for steps in (mask, relevant)
    )
    probe, found = _Probe(model, x, last, mask, loss, readout, relevant, value_channel), Diagnosis()
    for name in chosen:
        try:
            with isolated(x):
                _DIAGNOSTICS[name](probe, found)
        except NotMeasurable as reason:
            log.warning("The diagnostic %s is left out. %s", name, reason)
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
    calls = probe.few.calls
    size = sum(memory_size(call.run) for call in calls)
    count = min(EXPONENTS, size)
    exponents = spectrum(probe.few, count)
    found.draw("lyapunov/spectrum", "rank", "ln per step", {"exponent": exponents}, range(1, count + 1))
    # A larger state gets fewer steps, and so do layers that are joined by more than handing on outputs.
    direct = all(call.x is None or len(call.x.nodes) == 1 for call in calls)
    steps = probe.steps(max(8, 2**30 // size**3) if direct else 8)
    norms = largest_singular_values(probe.few, steps.step)
    found.draw("lyapunov/jacobian_norm", "step", "singular value", {"largest singular value": norms}, steps)
    found.scalars["lyapunov/largest"] = float(exponents[:, 0].nanmedian())
    found.scalars["lyapunov/jacobian_norm"] = float(norms.nanmedian())


def _eigenvalues(probe: _Probe, found: Diagnosis) -> None:
    size = max((memory_size(call.run) for call in probe.few.calls), default=1)
    steps = probe.steps(max(4, 2**20 // size**2))
    found.eigenvalues.update(eigenvalues(probe.few, steps.step))
    radii = {layer: values[..., 0].abs() for layer, values in found.eigenvalues.items()}
    found.draw("eigenvalues/radius", "step", "largest magnitude", radii, steps)
    for layer, values in found.eigenvalues.items():
        known = values[~values.isnan()]
        found.scalars[f"eigenvalues/{layer}/radius"] = float(radii[layer].nanmedian())
        found.scalars[f"eigenvalues/{layer}/smallest_real"] = (
            float(known.real.min()) if len(known) else math.nan
        )


def _rank(probe: _Probe, found: Diagnosis) -> None:
    steps = probe.steps(MOST_STEPS)
    every, lines = ranks(probe.few, steps.step), {}
    for call in probe.few.calls:
        # The first of the parts with the most axes. Others are a convolution's window or a vector by head.
        name, _ = max(zip(call.run.cell.state_names, call.run.first, strict=True), key=lambda p: p[1].dim())
        if (rank := every.get((call.name, name))) is not None:
            line = lines[f"{call.name}.{name}"] = rank.reshape(*rank.shape[:2], -1).mean(2)
            at_end = line[torch.arange(len(line)), (call.run.lengths - 1) // steps.step]
            found.scalars[f"rank/{call.name}.{name}"] = float(at_end.nanmedian())
    found.draw("rank/effective", "step", "effective rank", lines, steps)


def _inputs(probe: _Probe, found: Diagnosis) -> None:
    x, last, readout, relevant, channel = (
        probe.x,
        probe.last,
        probe.readout,
        probe.relevant,
        probe.value_channel,
    )
    scored = run_scored(probe.model, x, probe.mask, before=tap_input)
    gradient = found.inputs = at_input(scored.run, scored.backward(probe.loss))
    found.draw("inputs/gradient", "lag", "log10 norm", {"dL/dx": by_lag(gradient.log10_norm, last)})
    if relevant is None:
        return
    found.scalars["inputs/relevant_share"] = float(gradient.share(relevant).nanmean())
    found.scalars["inputs/relevant_share_by_chance"] = float((relevant.sum(1) / (last + 1)).mean())
    if readout is not None and channel is not None:
        values = at_input(scored.run, scored.backward(lambda y: readout(y)[:, 0])).values
        first = values[torch.arange(len(x), device=x.device), relevant.int().argmax(1), channel]
        found.scalars["inputs/first_value_derivative"] = float(first[relevant.any(1)].mean())


def _weights(probe: _Probe, found: Diagnosis) -> None:
    cut = truncation(probe.model, probe.x, probe.mask, probe.loss)
    found.draw("weights/by_lag", "lag", "log10 share of the norm", {"part": cut.log10_part[None]})
    found.draw("weights/truncation", "steps kept", "log10 relative error", {"error": cut.log10_error[None]})
    found.scalars["weights/steps_for_1_percent"] = (
        cut.steps_needed(0.01) if cut.log10_error[0] == 0 else math.nan
    )


_DIAGNOSTICS = {
    "gates": _gates,
    "lyapunov": _lyapunov,
    "eigenvalues": _eigenvalues,
    "rank": _rank,
    "inputs": _inputs,
    "weights": _weights,
}
DIAGNOSTICS = tuple(_DIAGNOSTICS)
