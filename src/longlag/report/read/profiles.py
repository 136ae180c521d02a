"""A run's lag profiles, reduced to what a comparison needs."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_LINEAR_LAGS, _GEOMETRIC_LAGS = 300, 150


@dataclass(frozen=True)
class Profiles:
    """The gradient of a unit vector over the whole state, as a fraction of its size at lag 0."""

    steps: np.ndarray
    lags: np.ndarray
    """Rising from 0. A long profile is thinned, and keeps both ends."""
    log10: np.ndarray
    """`[steps, lags]`. -inf is a gradient of zero; nan is no measurement."""
    far_lag: int
    """The longest lag that half of the probe batch has. It is one of `lags`."""

    def at(self, lag: int) -> np.ndarray:
        """Each probe's value at the kept lag nearest to `lag`."""
        return self.log10[:, np.abs(self.lags - lag).argmin()]


def read_profiles(path: Path, truncate: float = math.inf) -> Profiles | None:
    """The profiles in a gradient_flow.parquet, or None if it holds no probe.

    The probe goes back through every step. Training gets nothing from lag `truncate` on, and so it is here.
    """
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream, read_dictionary=["source", "layer", "state"])
        table = file.read(
            ["source", "layer", "state", "step", "lag", "log10_norm", "count"], use_threads=False
        )
    table = table.filter(pc.equal(table["source"], "unit"))
    layers = pc.unique(table["layer"]).to_pylist()
    if backwards := [name for name in layers if name.endswith("_reverse")]:
        # A lag counts in its layer's own direction, so only in the top layer is it the way to the loss.
        top = max(backwards, key=lambda name: (len(name), name))
        on_top = pc.is_in(table["layer"], pa.array([top, top.removesuffix("_reverse")]))
        table = table.filter(pc.and_(on_top, pc.not_equal(table["state"], "input")))
    step, lag, count = (table[name].cast(pa.int64()).to_numpy() for name in ("step", "lag", "count"))
    if not count.any():
        return None
    far_lag = int(lag[2 * count >= count.max()].max())
    lags = _thinned(int(lag[count > 0].max()), far_lag)
    value = table["log10_norm"].cast(pa.float64()).to_numpy()
    kept = np.isin(lag, lags, kind="table")
    steps, row = np.unique(step[kept], return_inverse=True)
    log10 = _whole_state((len(steps), len(lags)), (row, np.searchsorted(lags, lag[kept])), value[kept])
    log10[(lags >= truncate) & ~np.isnan(log10)] = -np.inf
    return Profiles(steps, lags, log10 - np.where(np.isfinite(log10[:, :1]), log10[:, :1], 0), far_lag)


def quantile(values: np.ndarray, q: float) -> np.ndarray:
    """A quantile along the first axis that skips nan and, where neighbours are infinite, takes the lower."""
    ordered = np.sort(values, axis=0)
    position = q * np.maximum((~np.isnan(values)).sum(axis=0, keepdims=True) - 1, 0)
    low, high = (np.take_along_axis(ordered, f(position).astype(int), 0)[0] for f in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        between = low + (high - low) * (position[0] % 1)
    return np.where(np.isfinite(between), between, low)


def _thinned(longest: int, far_lag: int) -> np.ndarray:
    if longest < _LINEAR_LAGS + _GEOMETRIC_LAGS:
        return np.arange(longest + 1)
    even, dense_near = np.linspace(0, longest, _LINEAR_LAGS), np.geomspace(1, longest, _GEOMETRIC_LAGS)
    return np.unique(np.r_[even, dense_near, far_lag].round().astype(int))


def _whole_state(shape: tuple[int, int], place: tuple[np.ndarray, ...], parts: np.ndarray) -> np.ndarray:
    """Add the squared norms of layers and states without leaving the logarithm, where -1500 is a number."""
    flat = np.ravel_multi_index(place, shape)
    measured = ~np.isnan(parts)
    total = np.full(shape[0] * shape[1], np.nan)
    total[flat[measured]] = -np.inf
    to_squared = 2 * np.log(10)
    np.logaddexp.at(total, flat[measured], parts[measured] * to_squared)
    return total.reshape(shape) / to_squared
