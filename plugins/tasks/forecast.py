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
from longlag.task import SPLITS


@register_task("forecast")
class Forecast(Regression, Stored):
    """Forecast the column `target`, `horizon` rows ahead, from the last `length` rows of it and `features`.

    Rows are ordered by date, and the latest are held out. No window crosses from one `series` to the next,
    and a row whose target is missing is not scored.
    A step gives each column's value and its change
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
        date: str | list[str] | None = None,
        day_first: bool | None = None,
        decimal: Decimal | None = None,
        encoding: str | None = None,
        val_share: float = 0.15,
        test_share: float = 0.15,
        batch_size: int = 32,
        series: str | list[str] | None = None,
        missing: str | list[str] | None = None,
    ) -> None:
        super().__init__(path, batch_size, val_share, test_share)
        self.length, self.horizon = self.in_range("length", length, 1), self.in_range("horizon", horizon, 1)
        self.target, self.features = target, list(features or [])
        self.date, self.series, self.missing = map(self.listed, (date, series, missing))
        self.day_first, self.decimal, self.encoding = day_first, decimal, encoding
        self.input_size = 2 * (1 + len(self.features))

    def read(self, path: Path, **columns: Any) -> "data.TimeSeries":
        options = ("target", "features", "date", "series", "missing", "day_first", "decimal", "encoding")
        return data.read_time_series(path, **{name: getattr(self, name) for name in options} | columns)

    @cached_property
    def table(self) -> "data.TimeSeries":
        return self.read(self.source)

    @property
    def values(self) -> np.ndarray:
        """The target and the features, series by series in order of time, `[rows, columns]`."""
        return self.table.values

    @cached_property
    def _split_of_row(self) -> np.ndarray:
        """0, 1 or 2. All series are cut at the same dates, so that none shows the future of another."""
        table, size = self.table, len(self.values)
        sizes = np.diff(table.starts, append=size)
        when = table.times
        if when is None or len(sizes) == 1:
            when = (_rows_before(table) + 1) / sizes.repeat(sizes)
        test = size - max(1, round(size * self.shares["test"]))
        val = test - max(1, round(size * self.shares["val"]))
        return np.searchsorted(np.sort(when)[[max(val, 0), test]], when, "right")

    @cached_property
    def rows(self) -> dict[Split, np.ndarray]:
        """The rows that each split forecasts. A window may reach back into the split before."""
        scored = self.table.known & (_rows_before(self.table) >= self.length + self.horizon - 1)
        rows = {split: np.flatnonzero(scored & (self._split_of_row == i)) for i, split in enumerate(SPLITS)}
        count = len(self.table.starts)
        if not len(rows["train"]):
            longest = _rows_before(self.table)[self._split_of_row == 0].max(initial=-1) + 1
            raise LonglagError(
                f"{self.source} has {len(scored)} rows{f' in {count} series' * (count > 1)}, "
                f"{f'at most {longest} of each' if count > 1 else f'{longest} of them'} for training: too "
                f"few for task.length={self.length} and task.horizon={self.horizon}."
            )
        for split in (split for split in SPLITS if not len(rows[split])):
            raise LonglagError(
                f"{self.source} has no known target in its {split} split. Raise task.{split}_share."
            )
        if short := np.flatnonzero(~np.logical_or.reduceat(scored, self.table.starts)).tolist():
            data.note(
                f"{self.source}, series {self.table.names[short[0]]!r}", "too short for a window", len(short)
            )
        return rows

    def fit(self) -> dict[str, Any]:
        _ = self.rows  # refuses a table that is too short
        train, before = self._split_of_row == 0, _rows_before(self.table)
        later = np.flatnonzero(train & self.table.known & (before >= self.horizon))
        unit = np.sqrt(np.mean((self.values[later, 0] - self.values[later - self.horizon, 0]) ** 2))
        return {
            "level": Scale.of([self.values[train]])._asdict(),
            "change": Scale.of([_differences(self.table)[train & (before > 0)]])._asdict(),
            "unit": float(unit) or 1.0,
            "target": self.table.target_column,
            "series": self.table.series_columns,
            "decimal": self.table.decimal,
        }

    def fingerprint(self) -> str:
        layout = self.table.starts[1:], np.flatnonzero(~self.table.known)
        return hashlib.sha256(b"".join(part.tobytes() for part in (self.values, *layout))).hexdigest()

    @cached_property
    def _unit(self) -> float:
        return self.fitted["unit"]

    def _encode(self, table: "data.TimeSeries") -> np.ndarray:
        level, change = Scale(**self.fitted["level"]), Scale(**self.fitted["change"])
        return np.hstack([level.apply(table.values), change.apply(_differences(table))])

    @cached_property
    def _steps(self) -> np.ndarray:
        return self._encode(self.table)

    def _windows(self, steps: np.ndarray, ends: np.ndarray) -> np.ndarray:
        windows = steps.take(ends[:, None] + np.arange(1 - self.length, 1), axis=0)
        windows[..., 0] -= steps[ends, :1]
        return windows

    def _changes(self, rows: np.ndarray) -> np.ndarray:
        return (self.values[rows, :1] - self.values[rows - self.horizon, :1]) / self._unit

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        rows = self.rows[split]
        if split == "train":
            return self._batch(rows[self.shuffled(np.broadcast_to(1, len(rows)), seed, step)])
        return self._batch(rows[step * self.batch_size : (step + 1) * self.batch_size])

    def sample(self, split: Split, seed: int, count: int) -> Iterator[Batch]:
        rows = self.rows[split]
        return map(self._batch, self.in_batches(rows[self.spread(len(rows), count * self.batch_size)]))

    def _batch(self, rows: np.ndarray) -> Batch:
        return Batch.at_end(self._windows(self._steps, rows - self.horizon), np.float32(self._changes(rows)))

    def evaluation_batches(self, split: Split) -> int:
        return -(-len(self.rows[split]) // self.batch_size)

    def epoch_batches(self) -> int:
        return self.evaluation_batches("train")

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"mae": super().scores(outputs, batch)["mae"] * self._unit}

    def baseline(self) -> float:
        return float(np.square(self._changes(self.rows["test"])).mean())

    def baseline_metrics(self) -> dict[str, float]:
        return {"mae": float(np.abs(self._changes(self.rows["test"])).mean() * self._unit)}

    def baseline_on(self, batches: Iterable[Batch]) -> dict[str, float]:
        changes = torch.cat([batch.targets[:, -1] for batch in batches]).double()
        return {"loss": changes.square().mean().item(), "mae": changes.abs().mean().item() * self._unit}

    def predict(self, model: Forward, path: Path) -> dict[str, list[Any]]:
        """The forecast made at each row that ends a full window. The last ones lie beyond the table."""
        table = self.read(path, **self._as_in_training())
        # A window's first step holds the change from the row before it, so that row is needed too.
        before, stops = _rows_before(table), [*table.starts[1:], len(table.values)]
        ends = np.flatnonzero(before >= self.length)
        if not len(ends):
            raise LonglagError(
                f"{path} has {before.max() + 1} rows{' in its longest series' * bool(table.names)}, and a "
                f"forecast needs the last {self.length + 1}: one more than task.length, for the first change."
            )
        if short := np.flatnonzero(stops - table.starts <= self.length).tolist():
            data.note(f"{path}, series {table.names[short[0]]!r}", "too short for a forecast", len(short))
        if (
            "series" not in self.fitted and len(table.starts) == 1
        ):  # a run of 0.1.0 gives the rows that it gave
            ends = np.concatenate([[self.length - 1], ends])
            data.note(path, "the first forecast lacks the row before its window, and so is less exact")
        steps = self._encode(table)
        parts = (torch.from_numpy(self._windows(steps, part)) for part in self.in_batches(ends))
        changes = np.concatenate([model(part, None)[:, -1, 0].numpy().astype(float) for part in parts])
        dates, actual = [], np.full(len(before), None)
        for start, stop in zip(table.starts, stops, strict=True):
            times = None if table.times is None else table.times[start:stop]
            dates += data.dates_ahead(times, table.written[start:stop], self.horizon)
        later = np.flatnonzero(table.known & (before >= self.horizon))
        actual[later - self.horizon] = table.values[later, 0]
        series = np.searchsorted(table.starts, ends, "right") - 1
        return ({"series": [table.names[i] for i in series]} if table.names else {}) | {
            "made_at": [table.written[end] for end in ends],
            "last_value": table.values[ends, 0].tolist(),
            "date": [dates[end] for end in ends],
            "forecast": (table.values[ends, 0] + changes * self._unit).tolist(),
            "actual": actual[ends].tolist(),
        }

    def _as_in_training(self) -> dict[str, Any]:
        """How to read new data. If the training table had no names, a number is a column's place."""
        name = self.fitted.get("target")

        def found(column: str) -> str | int:
            return int(column) - 1 if name is None and column.isdecimal() and int(column) else column

        return {
            "target": found(self.target) if self.target else name,
            "features": list(map(found, self.features)),
            "series": self.series or self.fitted.get("series", ["none"]),
            "decimal": self.decimal or self.fitted.get("decimal"),
            "new": True,
            "find_dates": "series" in self.fitted or self.date != ["none"],  # 0.1.0 did not look at them
        }


def _rows_before(table: "data.TimeSeries") -> np.ndarray:
    """How many rows of its own series come before each row."""
    size = len(table.values)
    return np.arange(size) - table.starts.repeat(np.diff(table.starts, append=size))


def _differences(table: "data.TimeSeries") -> np.ndarray:
    """Each value's change from the row before, which is zero at the start of a series."""
    changes = np.diff(table.values, axis=0, prepend=table.values[:1])
    changes[table.starts] = 0
    return changes
