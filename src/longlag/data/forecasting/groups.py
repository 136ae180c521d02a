"""The series that a table's rows belong to."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from longlag.data.examples import label_key
from longlag.data.forecasting.order import repeats_an_hour
from longlag.data.notes import note
from longlag.data.tables.table import Table
from longlag.errors import LonglagError

SERIES_NAMES = ("series", "series id", "series name", "unique id", "item id", "ticker", "symbol")
TAKEN = "taken to name the series. If the rows are one series, set task.series=none"
CALENDAR = {"f": (12, 52, 53, 365, 366), "M": (24, 25, 31, 48, 96, 144, 288)}
"""The usual numbers of parts of a year, which is read as a float, and of a date."""
SHORTEST = 5
"""Groups with fewer rows than this, on average, are not suspected of being series."""


def series_numbers(table: Table, columns: Sequence[int], times: np.ndarray | None) -> np.ndarray:
    """Each row's series, from 0 in the order of their names. `North` is `north`, unless they share times."""
    if not columns:
        return np.zeros(len(table), int)
    names = table.frame[list(columns)]
    loose = names.map(label_key)
    if (
        times is None
        or loose.assign(time=times).duplicated().sum() == names.assign(time=times).duplicated().sum()
    ):
        names = loose
    return names.groupby(list(columns)).ngroup().to_numpy()


def series_column(table: Table, times: np.ndarray | None, skip: Sequence[int]) -> list[int]:
    """The column that is called the series, or that explains why most rows share their time with another."""
    for i in table.named(SERIES_NAMES):
        if i not in skip and 1 < table.frame[i].nunique() <= len(table) / 2:
            note(f"{table.file}, column {table.title(i)}", TAKEN)
            return [i]
    if times is None or repeats_an_hour(times):
        return []
    counts = np.unique(times, return_counts=True)[1]
    if counts[counts > 1].sum() <= len(times) / 2:
        return []
    found: dict[bytes, int] = {}
    for i in (i for i in range(table.width) if i not in skip):
        numbers, names = pd.factorize(table.frame[i])
        # A measurement tells all rows apart too, but has far more values than there are rows at one time.
        if 1 < len(names) <= min(2 * counts.max(), len(table) / 2):
            repeats = pd.DataFrame({"series": numbers, "time": times}).duplicated().sum()
            if repeats <= (len(times) - len(counts)) / 10:
                found.setdefault(numbers.tobytes(), i)  # a shop's name and its code are one answer
    if len(found) > 1:
        raise table.ask("repeats its times, and several columns could name the series", "series")
    for i in found.values():
        place, cells = f"{table.file}, column {table.title(i)}", set(table.column(i))
        if len(cells) in CALENDAR.get(times.dtype.kind, ()) and all(map(str.isdecimal, cells)):
            raise LonglagError(
                f"{place}: its {len(cells)} numbers may name series or be a part of the time. Set "
                "task.series to it, or name it after the date, as in 'task.date=[day,hour]'."
            )
        note(place, TAKEN)
    return list(found.values())


def refuse_joined_series(
    table: Table, order: np.ndarray, times: np.ndarray | None, target: np.ndarray, skip: Sequence[int]
) -> None:
    """Without times that repeat, a column of series cannot be told from one of seasons, so the user is asked.

    A column is suspect if the target changes far less within its groups than from row to row. Without times
    it also is if each group is one block of rows. Evenly spaced times show that the rows are one series.
    """
    if len(order) < 2 * SHORTEST:
        return
    if times is not None:
        short, long = np.quantile(np.abs(np.diff(times[order]).astype(float)), [0.1, 0.9])
        if long <= 4 * short:  # a weekend with a holiday makes a step of four days
            return
    values = pd.Series(target)
    for i in (i for i in range(table.width) if i not in skip):
        numbers, names = pd.factorize(table.frame[i].to_numpy()[order])
        if not 1 < len(names) <= len(order) / SHORTEST or "" in names:
            continue
        in_blocks = times is None and (np.diff(numbers) >= 0).all()
        within = values.groupby(numbers).diff().abs().mean()
        # A column that only restates the target, such as its class, leaves it no change at all.
        if in_blocks or 0 < within < values.diff().abs().mean() / 4:
            raise LonglagError(
                f"{table.file}, column {table.title(i)}: its values, such as {names[0][:30]!r} and "
                f"{names[1][:30]!r}, may name separate series. If so, set task.series to it, or to a list "
                "such as [store,item]. If the rows are one series, set task.series=none."
            )
