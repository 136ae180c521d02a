"""One or more time series, stored end to end."""

from typing import NamedTuple

import numpy as np

from longlag.data.forecasting.future import dates_ahead
from longlag.data.tables.numbers import Decimal


class TimeSeries(NamedTuple):
    """Rows, series by series and oldest first."""

    values: np.ndarray
    """The target and the features, `[rows, columns]`, with gaps filled from the past."""
    known: np.ndarray
    """Whether the file gave each row's target."""
    starts: np.ndarray
    """The first row of each series."""
    names: list[str]
    """Each series' name, or none if no column gives one."""
    written: list[str]
    """Each row's date as the file has it, or its row number."""
    times: np.ndarray | None
    """Dates or numbers, as `read_times` gives them."""
    target_column: str | None
    series_columns: list[str]
    """The names that the columns have in the header, if any."""
    decimal: Decimal | None
    """The decimal mark, if it was given or had to be assumed."""

    def by_row(self, of_series: np.ndarray) -> np.ndarray:
        """A value for each series, repeated for each of its rows."""
        return of_series.repeat(np.diff(self.starts, append=len(self.values)))

    def rows_before(self) -> np.ndarray:
        """How many rows of its own series come before each row."""
        return np.arange(len(self.values)) - self.by_row(self.starts)

    def changes(self) -> np.ndarray:
        """Each value's change from the row before, which is zero at the start of a series."""
        changes = np.diff(self.values, axis=0, prepend=self.values[:1])
        changes[self.starts] = 0
        return changes

    def splits(self, val_share: float, test_share: float) -> np.ndarray:
        """0, 1 or 2 for each row. All series are cut at the same dates, so none shows another's future."""
        size, when = len(self.values), self.times
        if when is None or len(self.starts) == 1:
            when = (self.rows_before() + 1) / self.by_row(np.diff(self.starts, append=size))
        test = size - max(1, round(size * test_share))
        val = test - max(1, round(size * val_share))
        return np.searchsorted(np.sort(when)[[max(val, 0), test]], when, "right")

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """Each series' mean absolute change of the target over the `rows` that are true; 0 if it has none."""
        rows = rows & (self.rows_before() > 0)
        total, count = (
            np.add.reduceat(part * 1.0, self.starts) for part in (np.abs(self.changes()[:, 0]) * rows, rows)
        )
        return total / count.clip(1)

    def in_units(self, sizes: np.ndarray) -> "TimeSeries":
        """The series with each one's target counted from its first value, in units of its size."""
        values = self.values.copy()
        values[:, 0] = (values[:, 0] - self.by_row(values[self.starts, 0])) / self.by_row(sizes)
        return self._replace(values=values)

    def ahead(self, horizon: int) -> tuple[list[str], np.ndarray]:
        """For each row, the date `horizon` rows later, and the target there or None."""
        dates = []
        for rows in map(slice, self.starts, [*self.starts[1:], None]):
            dates += dates_ahead(
                None if self.times is None else self.times[rows], self.written[rows], horizon
            )
        later = np.flatnonzero(self.known & (self.rows_before() >= horizon))
        actual = np.full(len(self.values), None)
        actual[later - horizon] = self.values[later, 0]
        return dates, actual
