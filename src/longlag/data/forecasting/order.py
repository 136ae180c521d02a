"""The order in time of a table's rows."""

import numpy as np
import pandas as pd

from longlag.data.forecasting.times import AS_THEY_STAND, is_surely_time
from longlag.data.notes import note
from longlag.data.tables.table import Table
from longlag.errors import LonglagError

HOUR = np.timedelta64(1, "h")


def choose_reading(table: Table, lead: int, readings: list[np.ndarray], series: np.ndarray) -> np.ndarray:
    """Where days and months can be swapped, the order of the rows or their spacing may settle it."""
    if len(readings) == 1:
        return readings[0]
    straight = [_is_straight(times, series) for times in readings]
    if straight[0] != straight[1]:
        return readings[straight[1]]
    if (np.lexsort((readings[0], series)) != np.lexsort((readings[1], series))).any():
        row = int((readings[0] != readings[1]).argmax())
        raise LonglagError(
            f"{table.place(row, lead)}: {table.column(lead)[row]!r} could have the day or the month first. "
            "Set task.day_first to true or false."
        )
    steps = [np.diff(np.unique(times)).astype(float) for times in readings]
    uneven = [step.max() / np.median(step) if len(step) else 1 for step in steps]
    if max(uneven) > 3 * min(uneven):
        return readings[np.argmin(uneven)]
    # The order is the same either way, but the dates are not known.
    return np.unique(readings[0], return_inverse=True)[1]


def time_order(
    table: Table, lead: int, times: np.ndarray, series: np.ndarray, values: np.ndarray, guessed: bool
) -> np.ndarray:
    """The rows, series by series from the earliest to the latest. A `guessed` column must be beyond doubt."""
    parts = np.split(np.argsort(series, kind="stable"), np.bincount(series).cumsum()[:-1])
    order = np.concatenate([_sorted(table, lead, rows, times, values) for rows in parts])
    if guessed and not _is_straight(times, series) and not is_surely_time(table, lead):
        raise LonglagError(
            f"{table.file}: column {table.title(lead)} may be the time, but the rows are not in its order. "
            f"Set task.date to it to sort them, or {AS_THEY_STAND}."
        )
    if times.dtype.kind == "M":
        _tell_of_gaps(table, lead, order, times, series)
    return order


def _is_straight(times: np.ndarray, series: np.ndarray) -> bool:
    """Whether the file has every series oldest first, or every series newest first."""
    order = np.argsort(series, kind="stable")
    steps = np.diff(times[order])[np.diff(series[order]) == 0].astype(float)
    return bool((steps >= 0).all() or (steps <= 0).all())


def repeats_an_hour(times: np.ndarray) -> bool:
    """Whether times repeat only as when clocks go back: twice, within an hour, and at most once a year."""
    different, counts = np.unique(times, return_counts=True)
    if times.dtype.kind != "M" or counts.max() != 2 or len(different) < 2 or np.diff(different).min() > HOUR:
        return False
    twice = different[counts == 2]
    nights = np.split(twice, np.flatnonzero(np.diff(twice) > 300 * 24 * HOUR) + 1)
    return len(twice) < len(different) and all(night[-1] - night[0] < HOUR for night in nights)


def _sorted(table: Table, lead: int, rows: np.ndarray, times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The `rows` of one series in order, without copies."""
    rows = rows[::-1] if times[rows[0]] > times[rows[-1]] else rows
    rows = rows[np.argsort(times[rows], kind="stable")]
    if (np.diff(times[rows]).astype(float) > 0).all():
        return rows
    if not repeats_an_hour(times[rows]):
        copies = pd.DataFrame(values[rows]).assign(time=times[rows]).duplicated().to_numpy()
        if copies.any():
            note(
                table.place(rows[copies].min(), lead),
                "a copy of another row is passed over",
                int(copies.sum()),
            )
        rows = rows[~copies]
    again = np.flatnonzero(times[rows][1:] == times[rows][:-1]) + 1
    if not len(again):
        return rows
    if not repeats_an_hour(times[rows]):
        first, second = sorted(rows[again[0] - 1 : again[0] + 1])
        raise LonglagError(
            f"{table.place(second, lead)}: the same time as row {table.frame.index[first]}, with other "
            "values. Keep one row for each time, name what tells the series apart, as in task.series=store "
            "or 'task.series=[store,item]', or name all parts of the time, as in 'task.date=[day,hour]'."
        )
    note(
        table.place(rows[again[0]], lead),
        "a time repeats as at a change of clocks, and both rows are kept",
        len(again),
    )
    # The second pass through the hour follows the whole of the first.
    places = np.arange(len(rows))
    places[again] = again[np.searchsorted(times[rows[again]], times[rows[again]] + HOUR) - 1]
    return rows[np.argsort(places, kind="stable")]


def _tell_of_gaps(table: Table, lead: int, order: np.ndarray, times: np.ndarray, series: np.ndarray) -> None:
    """Warn of holes in dates that are otherwise evenly spaced. Weekends are too many to count as such."""
    steps, within = np.diff(times[order]).astype(float), np.diff(series[order]) == 0
    if not within.any():
        return
    gaps = np.flatnonzero(within & (steps > 1.5 * np.median(steps[within])))
    if 0 < len(gaps) <= len(steps) / 10:
        before, after = table.frame[lead].iloc[order[gaps[0] : gaps[0] + 2]]
        what = f"the dates jump from {before} to {after}, and the rows on both sides count as neighbours"
        note(table.place(order[gaps[0] + 1], lead), what, len(gaps))
