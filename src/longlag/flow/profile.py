"""The lag profile: the gradient against the distance from each sample's last scored step."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longlag.cell import describe
from longlag.errors import LonglagError
from longlag.flow.gradient import GradientFlow, Loss, flow_of, loss_gradient
from longlag.flow.isolation import Model, isolated, layers_of
from longlag.flow.scaled import Scaled
from longlag.flow.trajectory import Trajectory, run_layers

HORIZON_FRACTION = 1e-3

SAMPLE_WORK, CALL_WORK = 20_000, 600_000
"""What a step costs for each sample beside its weights, and what its calls to torch cost, both in weights.

Where the calls cost more, the sources share one sweep, each on a copy of the batch.
"""


class Band(NamedTuple):
    """Order statistics over the batch, each `[lags]`, and the number of samples that they come from."""

    median: np.ndarray
    q10: np.ndarray
    q90: np.ndarray
    samples: np.ndarray


@dataclass(frozen=True)
class LagProfile:
    """`bands` by source, layer and state, and by source the median over the `whole` state, `[lags]`."""

    bands: dict[tuple[str, str, str], Band]
    whole: dict[str, np.ndarray]

    @property
    def decay_per_step(self) -> float:
        """The least-squares slope of log10 norm against lag, negative when the gradient vanishes."""
        curve = self.whole["unit"]
        lags = np.flatnonzero(np.isfinite(curve))
        if len(lags) < 2:
            return math.nan
        centred = lags - lags.mean()
        return float(centred @ curve[lags] / (centred @ centred))

    @property
    def horizon(self) -> int:
        """The longest lag at which the norm is still above `HORIZON_FRACTION` of that at lag 0."""
        curve = self.whole["unit"]
        return int(np.flatnonzero(curve > curve[0] + math.log10(HORIZON_FRACTION)).max(initial=0))

    def columns(self) -> dict[str, np.ndarray]:
        """A table with one row per source, layer, state and lag."""
        lags = len(self.whole["unit"])
        keys = zip(("source", "layer", "state"), zip(*self.bands, strict=True), strict=True)
        values = zip(
            ("log10_norm", "q10", "q90", "count"), zip(*self.bands.values(), strict=True), strict=True
        )
        return {
            **{name: np.repeat(column, lags) for name, column in keys},
            "lag": np.tile(np.arange(lags), len(self.bands)),
            **{name: np.concatenate(column) for name, column in values},
        }


def lag_profile(model: Model, x: Tensor, mask: Tensor | None = None, loss: Loss | None = None) -> LagProfile:
    """The gradient that is sent back from each sample's last step in `mask`, `[batch, time]`.

    Source "unit" sends back a fixed unit vector from the top layer's output. Source "loss" is there if `loss`
    is given: it maps the output at that step, `[batch, output]`, to `[batch]`.
    """
    with isolated(x):
        x, last = scored_prefix(x, mask)
        sources = {"unit": unit_loss} if loss is None else {"loss": loss, "unit": unit_loss}
        bands, whole = {}, {}
        for source, flow in zip(sources, _flows(model, x, last, list(sources.values())), strict=True):
            for (layer, state), norms in flow.log10_norm.items():
                bands[source, layer, state] = band(by_lag(norms, last))
            whole[source] = band(by_lag(flow.whole_state(), last)).median
    return LagProfile(bands, whole)


def _flows(model: Model, x: Tensor, last: Tensor, losses: list[Loss]) -> Iterator[GradientFlow]:
    """For each loss on the output at step `last[b]`, the flow that it sets off."""
    runs = _run_copies(model, x, last, len(losses))
    copies = len(runs[0].x) // len(x)
    ends = last.repeat(copies)
    outputs = runs[-1].y[torch.arange(len(ends), device=x.device), ends].split(len(x))
    for first in range(0, len(losses), copies):
        gradient = torch.cat(list(map(loss_gradient, outputs, losses[first:])))
        flow = flow_of(runs, Scaled.at_step(gradient, ends, x.shape[1]))
        for start in range(0, len(ends), len(x)):
            yield GradientFlow({key: norms[start : start + len(x)] for key, norms in flow.log10_norm.items()})


def _run_copies(model: Model, x: Tensor, last: Tensor, copies: int) -> list[Trajectory]:
    """The runs over that many copies of the batch where that pays, and else over the batch itself."""
    layers = layers_of(model)
    work = len(x) * sum(SAMPLE_WORK + sum(map(Tensor.numel, layer.parameters())) for layer in layers)
    if copies > 1 and work <= CALL_WORK * len(layers):
        # A fault comes again below, where its message names the caller's shapes.
        with suppress(LonglagError, RuntimeError):
            return run_layers(model, x.repeat(copies, 1, 1), last.repeat(copies) + 1)
    return run_layers(model, x, last + 1)


def last_scored(mask: Tensor) -> Tensor:
    """The index of the last true entry in each row of `mask`, `[batch, time]`."""
    if not mask.any(1).all():
        raise LonglagError("Every sample needs at least one scored step, but a row of the mask has none.")
    return (mask.bool() * torch.arange(mask.shape[1], device=mask.device)).amax(1)


def scored_prefix(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """`x` up to the last scored step of any sample, and that step of each. No mask scores the last step."""
    if x.dim() != 3 or 0 in x.shape:
        raise LonglagError(f"Expected x of shape [batch, time, input], got {describe(x)}.")
    if mask is None:
        return x, torch.full((len(x),), x.shape[1] - 1, device=x.device)
    if mask.shape != x.shape[:2]:
        raise LonglagError(f"Expected a mask of shape {list(x.shape[:2])}, got {describe(mask)}.")
    last = last_scored(mask).to(x.device)
    return x[:, : int(last.max()) + 1], last


def at_step(loss: Loss, last: Tensor) -> Loss:
    """A loss on the output at step `last[b]` of each sample, as a loss on all outputs."""
    return lambda y: loss(y[torch.arange(len(y), device=y.device), last])


def unit_loss(y: Tensor) -> Tensor:
    """The output, `[batch, output]`, along a fixed direction: a random one, since layer norm ignores ones."""
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(y.shape[-1], dtype=torch.float64, generator=generator, device="cpu")
    return y @ (direction / direction.norm()).to(y)


def by_lag(values: Tensor, last: Tensor) -> Tensor:
    """`values`, `[batch, time]`, indexed by the lag before step `last[b]`; `nan` before the first step."""
    steps = last[:, None] - torch.arange(values.shape[1], device=last.device)
    return values.gather(1, steps.clamp(min=0)).masked_fill(steps < 0, math.nan)


def band(values: Tensor) -> Band:
    """Quantiles of `[batch, lags]` that leave out `nan`. They are entries, as interpolating `-inf` fails."""
    ordered = np.sort(values.cpu().numpy(), axis=0)
    count = (~np.isnan(ordered)).sum(0)
    lags = np.arange(ordered.shape[1])
    median, low, high = (ordered[np.maximum(-(-tenths * count // 10) - 1, 0), lags] for tenths in (5, 1, 9))
    return Band(median, low, high, count)
