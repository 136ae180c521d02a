"""The lag profile: the gradient against the distance from each sample's last scored step."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.flow.gradient import Loss, constant_parts
from longlag.flow.isolation import isolated
from longlag.flow.lags import Lags, Scored, by_lag, scored_arguments, unit_loss
from longlag.flow.network.backward import INPUT
from longlag.flow.network.forward import OWN, run_model
from longlag.flow.scaled import joint_log10_norm
from longlag.models.layers import Recurrent

HORIZON_FRACTION = 1e-3

SAMPLE_WORK, CALL_WORK = 20_000, 600_000
"""What a step costs for each sample beside its weights, and what its calls to torch cost, both in weights.

Where the calls cost more, the sources share one backward pass, each on a copy of the batch.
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

    def scalars(self) -> dict[str, float]:
        """`decay_per_step` and `horizon`, under the names that they are logged by."""
        return {"gradient_flow/decay_per_step": self.decay_per_step, "gradient_flow/horizon": self.horizon}

    def columns(self) -> dict[str, np.ndarray]:
        """A table with one row per source, layer, state and lag."""
        lags = [len(band.median) for band in self.bands.values()]
        keys = zip(("source", "layer", "state"), zip(*self.bands, strict=True), strict=True)
        values = zip(
            ("log10_norm", "q10", "q90", "count"), zip(*self.bands.values(), strict=True), strict=True
        )
        return {
            **{name: np.repeat(column, lags) for name, column in keys},
            "lag": np.concatenate(list(map(np.arange, lags))),
            **{name: np.concatenate(column) for name, column in values},
        }


def lag_profile(model: nn.Module, x: Any, mask: Tensor | None = None, loss: Loss | None = None) -> LagProfile:
    """The gradient that is sent back from each sample's last step in `mask`, `[batch, time]`.

    Source "unit" sends back a fixed unit vector from the model's output. Source "loss" is there if `loss` is
    given: it maps the output at that step, `[batch, output]`, to `[batch]`.
    """
    with isolated(x):
        sources: dict[str, Loss] = {} if loss is None else {"loss": loss}
        sources["unit"] = unit_loss
        x, lengths, last = scored_arguments(model, x, mask)
        if loss is not None and _sharing_pays(model, x):
            twice = (None if steps is None else steps.repeat(2) for steps in (lengths, last))
            # A fault comes again below, where its message names the caller's shapes.
            with suppress(LonglagError, RuntimeError):
                scored = Scored(run_model(model, x.repeat(2, 1, 1), next(twice), kernels=True), next(twice))
                both = scored.backward(loss, unit_loss)
                return _profile(scored, {"loss": _half(both, 0), "unit": _half(both, 1)})
        return profile_of(Scored(run_model(model, x, lengths, kernels=True), last), sources)


def profile_of(scored: Scored, sources: dict[str, Loss]) -> LagProfile:
    """The profile of a run, with one backward pass for each source."""
    return _profile(scored, {source: scored.backward(loss) for source, loss in sources.items()})


def merged(first: LagProfile, second: LagProfile) -> LagProfile:
    """The profiles of two layers as one. A name that both have is numbered, as for a layer's second call."""
    taken = {layer for _, layer, _ in first.bands}
    bands, whole = dict(first.bands), {}
    for (source, layer, state), found in second.bands.items():
        names = (f"{layer}#{k}" if k > 1 else layer for k in itertools.count(1))
        bands[source, next(name for name in names if name not in taken), state] = found
    for source in first.whole:
        curves = [torch.from_numpy(profile.whole[source])[None] for profile in (first, second)]
        count = max(curve.shape[1] for curve in curves)
        whole[source] = _joint([_padded(curve, count) for curve in curves])[0].numpy()
    return LagProfile(bands, whole)


def _profile(scored: Scored, flows: dict[str, Lags]) -> LagProfile:
    calls, constant = scored.run.record.calls, constant_parts(scored.run.record)
    bands: dict[tuple[str, str, str], Band] = {}
    whole = {}
    for source, flow in flows.items():
        count = max(int(origin.max()) for origin in flow.origin.values()) + 1
        curves = {
            key: _padded(by_lag(norm, flow.origin[key[0]]), count)
            for key, norm in flow.log10_norm.items()
            if key not in constant
        }
        bands |= {(source, *key): band(curve) for key, curve in curves.items()}
        batch = len(list(curves.values())[-1])
        joint = [curve for curve in curves.values() if len(curve) == batch]
        if calls and calls[-1].place.reverse:
            # Below the top layer the gradient comes in from both ends, and lag no longer measures its path.
            top = {call.name for call in calls[-2:]}
            joint = [curve for (layer, state), curve in curves.items() if layer in top and state != INPUT]
        whole[source] = band(_joint(joint)).median
    return LagProfile(bands, whole)


def _padded(curve: Tensor, count: int) -> Tensor:
    return nn.functional.pad(curve, (0, count - curve.shape[1]), value=math.nan)


def _joint(curves: list[Tensor]) -> Tensor:
    """The norm over the layers that have each lag."""
    known = [~curve.isnan() for curve in curves]
    # A layer that is `nan` before its last known lag has a gradient that is not finite, and that must show.
    ended = [steps.flip(1).cumsum(1).flip(1) == 0 for steps in known]
    norm = joint_log10_norm([c.masked_fill(end, -math.inf) for c, end in zip(curves, ended, strict=True)])
    return norm.masked_fill(torch.stack(ended).all(0), math.nan)


def _sharing_pays(model: nn.Module, x: Any) -> bool:
    if type(model) not in OWN:  # another model may mix the samples of a batch
        return False
    layers = [layer for layer in model.modules() if isinstance(layer, Recurrent)]
    work = len(x) * (SAMPLE_WORK * len(layers) + sum(map(Tensor.numel, model.parameters())))
    return work <= CALL_WORK * len(layers)


def _half(both: Lags, which: int) -> Lags:
    norms = {key: norm.chunk(2)[which] for key, norm in both.log10_norm.items()}
    return Lags(norms, None, {layer: steps.chunk(2)[which] for layer, steps in both.origin.items()})


def band(values: Tensor) -> Band:
    """Quantiles of `[batch, lags]` that leave out `nan`. They are entries, as interpolating `-inf` fails."""
    ordered = np.sort(values.cpu().numpy(), axis=0)
    count = (~np.isnan(ordered)).sum(0)
    lags = np.arange(ordered.shape[1])
    median, low, high = (ordered[np.maximum(-(-tenths * count // 10) - 1, 0), lags] for tenths in (5, 1, 9))
    return Band(median, low, high, count)
