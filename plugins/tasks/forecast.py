import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag import Batch, Forward, LonglagError, Regression, Split, data, register_task
from longlag.data import Decimal, Scale, Stored


@register_task("forecast")
class Forecast(Regression, Stored):
    """Forecast the column `target`, `horizon` rows ahead, from the last `length` rows of it and `features`.

    Rows are ordered by date, and the latest are held out. A step gives each column's value and its change
    from the row before. The target's values and the answer count from its last value, so a trend does not
    carry them out of the training range, and an output of zero is the baseline. The loss is 1 for that
    baseline on the training split; `mae` is in the target's own units.
    """

    output_size = 1
    public_sets = ("airline", "sunspots")
    headline = "mae"

    def __init__(
        self,
        path: str,
        target: str | None = None,
        length: int = 24,
        horizon: int = 1,
        features: list[str] | None = None,
        date: str | None = None,
        day_first: bool | None = None,
        decimal: Decimal | None = None,
        encoding: str | None = None,
        val_share: float = 0.15,
        test_share: float = 0.15,
        batch_size: int = 32,
    ) -> None:
        super().__init__(path, batch_size, val_share, test_share)
        self.length, self.horizon = self.in_range("length", length, 1), self.in_range("horizon", horizon, 1)
        self.target, self.features = target, list(features or [])
        self.date, self.day_first, self.decimal, self.encoding = date, day_first, decimal, encoding
        self.input_size = 2 * (1 + len(self.features))

    def read(self, path: Path, target: str | None = None) -> "data.TimeSeries":
        return data.read_time_series(
            path, self.target or target, self.features, self.date, self.day_first, self.decimal, self.encoding
        )

    @cached_property
    def _history(self) -> "data.TimeSeries":
        return self.read(self.source)

    @property
    def values(self) -> np.ndarray:
        """The target and the features in order of time, `[rows, columns]`."""
        return self._history.values

    @cached_property
    def rows(self) -> dict[Split, range]:
        """The rows that each split forecasts. A window may reach back into the split before."""
        size, first = len(self.values), self.length + self.horizon - 1
        test = size - max(1, round(size * self.shares["test"]))
        val = test - max(1, round(size * self.shares["val"]))
        if val <= first:
            raise LonglagError(
                f"{self.source} has {size} rows, {max(val, 0)} of them for training: too few for "
                f"task.length={self.length} and task.horizon={self.horizon}."
            )
        return {"train": range(first, val), "val": range(val, test), "test": range(test, size)}

    def fit(self) -> dict[str, Any]:
        train = self.values[: self.rows["train"].stop]
        unit = np.sqrt(np.mean((train[self.horizon :, 0] - train[: -self.horizon, 0]) ** 2))
        return {
            "level": Scale.of([train])._asdict(),
            "change": Scale.of([np.diff(train, axis=0)])._asdict(),
            "unit": float(unit) or 1.0,
            "target": self._history.target,
        }

    def fingerprint(self) -> str:
        return hashlib.sha256(self.values.tobytes()).hexdigest()

    @cached_property
    def _unit(self) -> float:
        return self.fitted["unit"]

    def _encode(self, values: np.ndarray) -> np.ndarray:
        changes = np.diff(values, axis=0, prepend=values[:1])
        return np.hstack(
            [Scale(**self.fitted["level"]).apply(values), Scale(**self.fitted["change"]).apply(changes)]
        )

    @cached_property
    def _steps(self) -> np.ndarray:
        return self._encode(self.values)

    def _windows(self, steps: np.ndarray, ends: np.ndarray) -> np.ndarray:
        windows = steps.take(ends[:, None] + np.arange(1 - self.length, 1), axis=0)
        windows[..., 0] -= steps[ends, :1]
        return windows

    def _changes(self, rows: np.ndarray) -> np.ndarray:
        return (self.values[rows, :1] - self.values[rows - self.horizon, :1]) / self._unit

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        span = self.rows[split]
        if split == "train":
            rows = span.start + self.shuffled(np.broadcast_to(1, len(span)), seed, step)
        else:
            rows = np.array(span[step * self.batch_size : (step + 1) * self.batch_size])
        return self._batch(rows)

    def sample(self, split: Split, seed: int, count: int) -> Iterator[Batch]:
        span = self.rows[split]
        return map(self._batch, self.in_batches(span.start + self.spread(len(span), count * self.batch_size)))

    def _batch(self, rows: np.ndarray) -> Batch:
        return Batch.at_end(self._windows(self._steps, rows - self.horizon), np.float32(self._changes(rows)))

    def evaluation_batches(self, split: Split) -> int:
        return -(-len(self.rows[split]) // self.batch_size)

    def epoch_batches(self) -> int:
        return self.evaluation_batches("train")

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"mae": super().scores(outputs, batch)["mae"] * self._unit}

    def baseline(self) -> float:
        return float(np.square(self._changes(np.array(self.rows["test"]))).mean())

    def baseline_metrics(self) -> dict[str, float]:
        return {"mae": float(np.abs(self._changes(np.array(self.rows["test"]))).mean() * self._unit)}

    def baseline_on(self, batches: Iterable[Batch]) -> dict[str, float]:
        changes = torch.cat([batch.targets[:, -1] for batch in batches]).double()
        return {"loss": changes.square().mean().item(), "mae": changes.abs().mean().item() * self._unit}

    def predict(self, model: Forward, path: Path) -> dict[str, list[Any]]:
        """The forecast made at each row that ends a full window. The last ones lie beyond the table."""
        times, values, _ = self.read(path, self.fitted.get("target"))
        if len(values) < self.length:
            raise LonglagError(f"{path} has {len(values)} rows, and a forecast needs the last {self.length}.")
        steps, ends = self._encode(values), np.arange(self.length - 1, len(values))
        parts = (torch.from_numpy(self._windows(steps, part)) for part in self.in_batches(ends))
        changes = np.concatenate([model(part, None)[:, -1, 0].numpy().astype(float) for part in parts])
        actual = values[self.length - 1 + self.horizon :, 0].tolist()
        return {
            "made_at": times[self.length - 1 :],
            "last_value": values[ends, 0].tolist(),
            "forecast": (values[ends, 0] + changes * self._unit).tolist(),
            "actual": actual + [None] * (len(ends) - len(actual)),
        }
