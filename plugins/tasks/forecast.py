import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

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
    baseline on the training split; `mae` is in the target's own units. A missing target is not scored.

    No window crosses two `series`. Each is divided by its usual change, so that small ones count as much as
    large ones; a second column of the targets then holds that size.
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
        return self.table.splits(self.shares["val"], self.shares["test"])

    @cached_property
    def rows(self) -> dict[Split, np.ndarray]:
        """The rows that each split forecasts. A window may reach back into the split before."""
        scored = self.table.known & (self.table.rows_before() >= self.length + self.horizon - 1)
        rows = {
            split: np.flatnonzero(scored & (self._split_of_row == i))
            for i, split in enumerate(get_args(Split))
        }
        count = len(self.table.starts)
        if not len(rows["train"]):
            longest = self.table.rows_before()[self._split_of_row == 0].max(initial=-1) + 1
            raise LonglagError(
                f"{self.source} has {len(scored)} rows{f' in {count} series' * (count > 1)}, "
                f"{f'at most {longest} of each' if count > 1 else f'{longest} of them'} for training: too "
                f"few for task.length={self.length} and task.horizon={self.horizon}."
            )
        for split in (split for split in rows if not len(rows[split])):
            raise LonglagError(
                f"{self.source} has no known target in its {split} split. Raise task.{split}_share."
            )
        _note_short(self.source, self.table, scored)
        return rows

    def fit(self) -> dict[str, Any]:
        _ = self.rows  # refuses a table that is too short
        table, train, before = self.table, self._split_of_row == 0, self.table.rows_before()
        fitted: dict[str, Any] = {
            "target": table.target_column,
            "series": table.series_columns,
            "decimal": table.decimal,
        }
        if len(table.starts) > 1:
            # A series' first window is never scored, so it may set the size of one that starts late.
            sizes = table.sizes(train | (before < self.length))
            sizes[sizes == 0] = np.median(sizes[sizes > 0]) if sizes.any() else 1
            table, fitted["sizes"] = (
                table.in_units(sizes),
                dict(zip(table.names, sizes.tolist(), strict=True)),
            )
        later = np.flatnonzero(train & table.known & (before >= self.horizon))
        unit = np.sqrt(np.mean((table.values[later, 0] - table.values[later - self.horizon, 0]) ** 2))
        return fitted | {
            "level": Scale.of([table.values[train]])._asdict(),
            "change": Scale.of([table.changes()[train & (before > 0)]])._asdict(),
            "unit": float(unit) or 1.0,
        }

    def fingerprint(self) -> str:
        parts = self.values, self.table.starts[1:], np.flatnonzero(~self.table.known)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def _encode(self, table: "data.TimeSeries") -> tuple[np.ndarray, np.ndarray]:
        """Each row's inputs, and what an output of 1 is there in the target's own units."""
        sizes = np.ones(len(table.starts))
        if trained := self.fitted.get("sizes"):
            sizes = np.array([trained.get(name, 0.0) for name in table.names] or [0.0])
            if new := int((sizes == 0).sum()):
                data.note("A series that training did not name", "its first window gives its scale", new)
                own = table.sizes(table.rows_before() <= self.length)
                sizes = np.where(sizes > 0, sizes, np.where(own > 0, own, np.median([*trained.values()])))
            table = table.in_units(sizes)
        level, change = Scale(**self.fitted["level"]), Scale(**self.fitted["change"])
        steps = np.hstack([level.apply(table.values), change.apply(table.changes())])
        return steps, self.fitted["unit"] * table.by_row(sizes)

    @cached_property
    def _encoded(self) -> tuple[np.ndarray, np.ndarray]:
        return self._encode(self.table)

    def _windows(self, steps: np.ndarray, ends: np.ndarray) -> np.ndarray:
        windows = steps.take(ends[:, None] + np.arange(1 - self.length, 1), axis=0)
        windows[..., 0] -= steps[ends, :1]
        return windows

    def _targets(self, rows: np.ndarray) -> np.ndarray:
        values, units = self.values[:, 0], self._encoded[1][rows]
        changes = (values[rows] - values[rows - self.horizon]) / units
        return np.stack([changes, units][: 1 + ("sizes" in self.fitted)], 1)

    def _errors(self, outputs: Any, targets: Any) -> Any:
        """Absolute errors in the target's own units, from arrays or tensors with a row for each window."""
        units = targets[:, 1:] if "sizes" in self.fitted else self.fitted["unit"]
        return abs(outputs - targets[:, :1]) * units

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        rows = self.rows[split]
        if split == "train":
            return self._batch(rows[self.shuffled(np.broadcast_to(1, len(rows)), seed, step)])
        return self._batch(rows[step * self.batch_size : (step + 1) * self.batch_size])

    def sample(self, split: Split, seed: int, count: int) -> Iterator[Batch]:
        rows = self.rows[split]
        return map(self._batch, self.in_batches(rows[self.spread(len(rows), count * self.batch_size)]))

    def _batch(self, rows: np.ndarray) -> Batch:
        return Batch.at_end(
            self._windows(self._encoded[0], rows - self.horizon), np.float32(self._targets(rows))
        )

    def evaluation_batches(self, split: Split) -> int:
        return -(-len(self.rows[split]) // self.batch_size)

    def epoch_batches(self) -> int:
        return self.evaluation_batches("train")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().loss(outputs, targets[..., :1])

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"mae": self._errors(outputs[batch.mask], batch.targets[batch.mask])}

    def baseline(self) -> float:
        return self._last_value(self._targets(self.rows["test"]))["loss"]

    def baseline_metrics(self) -> dict[str, float]:
        return {"mae": self._last_value(self._targets(self.rows["test"]))["mae"]}

    def baseline_on(self, batches: Iterable[Batch]) -> dict[str, float]:
        return self._last_value(np.concatenate([batch.targets[:, -1].double() for batch in batches]))

    def _last_value(self, targets: np.ndarray) -> dict[str, float]:
        return {"loss": float(np.square(targets[:, 0]).mean()), "mae": float(self._errors(0, targets).mean())}

    def predict(self, model: Forward, path: Path) -> dict[str, list[Any]]:
        """The forecast made at each row that ends a full window. The last ones lie beyond the table."""
        table = self.read(path, **self._as_in_training())
        # A window's first step holds the change from the row before it, so that row is needed too.
        before = table.rows_before()
        ends = np.flatnonzero(before >= self.length)
        if not len(ends):
            raise LonglagError(
                f"{path} has {before.max() + 1} rows{' in its longest series' * bool(table.names)}, and a "
                f"forecast needs the last {self.length + 1}: one more than task.length, for the first change."
            )
        _note_short(path, table, before >= self.length)
        # A run of 0.1.0 gives all the rows that it gave.
        if "series" not in self.fitted and len(table.starts) == 1:
            ends = np.concatenate([[self.length - 1], ends])
            data.note(path, "the first forecast lacks the row before its window, and so is less exact")
        steps, units = self._encode(table)
        parts = (torch.from_numpy(self._windows(steps, part)) for part in self.in_batches(ends))
        changes = np.concatenate([model(part, None)[:, -1, 0].numpy().astype(float) for part in parts])
        dates, actual = table.ahead(self.horizon)
        names = {"series": table.by_row(np.array(table.names, object))[ends].tolist()} if table.names else {}
        return names | {
            "made_at": [table.written[end] for end in ends],
            "last_value": table.values[ends, 0].tolist(),
            "date": [dates[end] for end in ends],
            "forecast": (table.values[ends, 0] + changes * units[ends]).tolist(),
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


def _note_short(path: Path, table: "data.TimeSeries", used: np.ndarray) -> None:
    if short := np.flatnonzero(~np.logical_or.reduceat(used, table.starts)).tolist():
        data.note(f"{path}, series {table.names[short[0]]!r}", "too short for a forecast", len(short))
