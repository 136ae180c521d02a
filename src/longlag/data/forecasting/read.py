"""Columns of numbers from a table, as one or more series in order of time."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from longlag.data.files import list_files
from longlag.data.forecasting.groups import refuse_joined_series, series_column, series_numbers
from longlag.data.forecasting.order import choose_reading, time_order
from longlag.data.forecasting.series import TimeSeries
from longlag.data.forecasting.times import date_columns, is_surely_time, read_times, within_days
from longlag.data.notes import gathering_notes, note
from longlag.data.tables.cells import TABLE_SUFFIXES, in_one_format
from longlag.data.tables.headers import numeric_table
from longlag.data.tables.numbers import Decimal, fill_from_past, is_number, parse_numbers
from longlag.data.tables.table import Table, is_row_name
from longlag.errors import LonglagError


@gathering_notes()
def read_time_series(
    path: Path,
    target: str | int | None = None,
    features: Sequence[str | int] = (),
    date: Sequence[str] = (),
    series: Sequence[str] = (),
    missing: Sequence[str] = (),
    day_first: bool | None = None,
    decimal: Decimal | None = None,
    encoding: str | None = None,
    new: bool = False,
    find_dates: bool = True,
) -> TimeSeries:
    """The `target` column, which may be left out if it is the only one of numbers, and then `features`.

    The `date` and `series` columns are looked for unless they are named, or are `none`. A column given as an
    integer is the one at that place, from 0, whatever the header calls it. `new` data, for a trained run,
    need not have the `series` columns. Without `find_dates`, not even the direction of time is checked.
    """
    files = in_one_format(list_files(path, TABLE_SUFFIXES, encoding))
    file, *others = [file for file in files if not file.is_note] or files
    if others:
        raise LonglagError(f"{path} holds several tables, such as {file} and {others[0]}. Name one.")
    table = _without_remarks(numeric_table(file, [target] if isinstance(target, str) else []))
    chosen = [_find(table, target, "target")] if target is not None else []
    inputs = [_find(table, name, "features") for name in features]
    keep_order, one_series = ([name.lower() for name in names] == ["none"] for names in (date, series))
    wanted = [name for name in series if not new or table.named([name]) or name.isdecimal()]
    groups = [] if one_series else [table.find(name, "series") for name in wanted]
    clock: list[int] = []
    readings: list[np.ndarray] = []
    if find_dates:
        named = () if keep_order else date
        clock, readings = _clock(table, named, chosen + groups, inputs, day_first, keep_order)
    chosen += inputs
    if not groups and not one_series:
        groups = series_column(table, readings[0] if readings else None, chosen + clock)
    if target is None:
        chosen.insert(0, _only_numbers(table, [*chosen, *groups, *(clock if not keep_order else ())]))
    decimal = decimal or _decimal_of_table(table, chosen, clock, may_assume=not new)
    values = np.stack([_numbers(table, i, decimal, missing) for i in chosen], 1)

    numbers, times = series_numbers(table, groups, readings[0] if readings else None), None
    order = np.argsort(numbers, kind="stable")
    if readings and keep_order:
        steps = [np.diff(reading[order]).astype(float) for reading in readings]
        if is_surely_time(table, clock[0]) and all(
            (step < 0).sum() > 2 * (step > 0).sum() + len(groups) for step in steps
        ):
            note(file, "the newest rows come first, so they are read from the bottom up")
            order = order[::-1][np.argsort(numbers[order[::-1]], kind="stable")]
    elif readings:
        times = choose_reading(table, clock[0], readings, numbers)
        order = time_order(table, clock[0], times, numbers, values, guessed=not date)
    order, filled = _filled(table, chosen, values, order, numbers)
    if not groups and not one_series:
        when = readings[0] if readings and times is None else times
        refuse_joined_series(table, order, when, filled[:, 0], chosen + clock)

    rows = table.frame.iloc[order]
    starts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
    written = map(" ".join, rows[clock].to_numpy()) if times is not None else map("row {}".format, rows.index)
    header = table.names or [""] * table.width
    return TimeSeries(
        values=filled,
        known=~np.isnan(values[order, 0]),
        starts=starts,
        names=list(map(" / ".join, rows[groups].to_numpy()[starts])) if groups else [],
        written=list(written),
        times=None if times is None else times[order],
        target_column=header[chosen[0]] or None,
        series_columns=[header[i] for i in groups if header[i]],
        decimal=decimal,
    )


def _find(table: Table, column: str | int, option: str) -> int:
    if isinstance(column, int) and column < table.width:
        return column
    return table.find(column if isinstance(column, str) else str(column + 1), option)


def _without_remarks(table: Table) -> Table:
    """Beyond the last name, a cell may be a remark under an empty one. Else it has moved the others along."""
    beyond = table.frame.iloc[:, table.width :].to_numpy()
    room = len(table.names or []) - table.width
    for row in np.flatnonzero(table.spilled()).tolist():
        if any(beyond[row, max(room, 0) :]) or any(map(is_number, beyond[row])):
            raise table.too_wide(row)
    table.note(table.spilled(), None, "what stands beyond the last named column is passed over")
    return table


def _clock(
    table: Table,
    names: Sequence[str],
    skip: list[int],
    inputs: list[int],
    day_first: bool | None,
    optional: bool,
) -> tuple[list[int], list[np.ndarray]]:
    """The columns of the time, and their readings."""
    try:
        columns = [table.find(name, "date") for name in names]
        columns = (
            columns + within_days(table, columns, skip) if columns else date_columns(table, skip, inputs)
        )
        return columns, read_times(table, columns, day_first) if columns else []
    except LonglagError:
        if optional:
            return [], []
        raise


def _only_numbers(table: Table, skip: list[int]) -> int:
    rest = [i for i in range(table.width) if i not in skip and any(map(is_number, table.column(i)))]
    if len(rest) > 1 and (names := table.names):
        rest = [i for i in rest if (names[i] or i) and not is_row_name(names[i])]
    if len(rest) != 1:
        raise table.ask(f"has {len(rest) or 'no'} columns of numbers to forecast", "target")
    return rest[0]


def _decimal_of_table(table: Table, chosen: list[int], clock: list[int], may_assume: bool) -> Decimal | None:
    """Between semicolons, 1.234 may be over a thousand. The table's other numbers may show that it is not."""
    if table.separator != ";":
        return None
    grouped = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
    columns = {
        i: set(filter(is_number, table.column(i)[: None if i in chosen else 1000]))
        for i in range(table.width)
        if i not in clock
    }
    doubtful = [i for i, cells in columns.items() if cells and all(map(grouped.fullmatch, cells))]
    cells = set().union(*columns.values())
    if not set(chosen) & set(doubtful) or any("," in cell or cell.count(".") > 1 for cell in cells):
        return None
    if any("." in cell and not grouped.fullmatch(cell) for cell in cells):
        return "point"
    # Either reading gives the same model here, as all values differ by one factor.
    if may_assume and len(doubtful) > 1 and set(chosen) <= set(doubtful):
        note(
            table.file,
            "a point is taken as the decimal mark. If it groups thousands, set task.decimal=comma",
        )
        return "point"
    return None


def _numbers(table: Table, index: int, decimal: Decimal | None, marks: Sequence[str]) -> np.ndarray:
    values = parse_numbers(
        table.column(index), partial(table.place, index=index), decimal, table.separator, marks
    )
    different, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if not len(different):
        raise LonglagError(f"{table.place(0, index)}: the value is missing, as are all the others.")
    # A code for a gap, such as -200 or 9999, is a round number that recurs far from all the others.
    for end, rest in ((0, different[1:]), (-1, different[:-1])) if len(different) > 10 else ():
        code = f"{different[end]:.15g}"
        apart = np.abs(rest - different[end]).min() > np.ptp(rest) / 5
        if apart and re.fullmatch(r"-\d+|-?9+(\.9+)?" if counts[end] > 1 else r"-?999+(\.9+)?", code):
            what = f"{code} lies far from all other values. If it marks a gap, set task.missing={code}"
            table.note(values == different[end], index, what)
    return values


def _filled(
    table: Table, chosen: list[int], values: np.ndarray, order: np.ndarray, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `order` that have a past to fill their gaps from, and their values."""
    if not np.isnan(values).any():
        return order, values[order]
    parts = np.split(values[order], np.flatnonzero(np.diff(numbers[order])) + 1)
    filled = np.concatenate([fill_from_past(part) for part in parts])
    usable = ~np.isnan(filled).any(1)
    if not usable.any():
        raise LonglagError(f"{table.file} has no series with a value in each of the columns to read.")
    for column, index in enumerate(chosen):
        what = "a missing value is filled from the past" + " as an input, and is not scored" * (column == 0)
        table.note(np.isnan(values[:, column]), index, what)
    table.note(
        np.isin(np.arange(len(table)), order[~usable]),
        None,
        "a row with no past to fill it from is passed over",
    )
    return order[usable], filled[usable]
