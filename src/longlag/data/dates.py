"""The order of a table's rows in time."""

import calendar
import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from longlag.data.numbers import MISSING, is_number, parse_numbers
from longlag.data.table import Table, name_key
from longlag.errors import LonglagError

UNITS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
NAMES = ("date", "datetime", "timestamp", "time", "period", "ds", "datum", "fecha", *UNITS)
MONTHS = {
    name.lower(): i
    for names in (calendar.month_name, calendar.month_abbr)
    for i, name in enumerate(names)
    if i
}
MAX_SPELLINGS = 8
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?", re.IGNORECASE)


def date_columns(table: Table, skip: Sequence[int]) -> list[int]:
    """The columns that say when a row is: a date with its time of day, or year, month and so on."""
    free = [i for i in range(table.width) if i not in skip]
    first = {i: next(filter(None, table.column(i)), "") for i in free}
    clocks = [i for i in free if _CLOCK.fullmatch(first[i])]
    dates = [
        i for i in free if i not in clocks and not is_number(first[i]) and _spelling(_tidy(first[i]), False)
    ]
    named = [i for i in table.named(NAMES) if i in free and i not in clocks]
    units = [i for unit in UNITS for i in table.named([unit]) if i in free and i not in clocks]
    if dates:
        found = [i for i in dates if i in named] or dates
        clocks = clocks or [i for i in table.named(["hour"]) if i in free and i not in found]
    elif found := [i for i in named if i not in units]:
        pass
    elif units:
        return units + clocks[:1]
    else:
        # Such as order_date, in a spelling that is not known here: better an error than the file's order.
        found = [
            i
            for i in free
            if {"date", "timestamp"} & set(name_key((table.names or [""] * table.width)[i]).split())
        ]
    if len(found) > 1:
        raise table.ask("has several columns of dates", "date")
    return found + clocks[:1]


def time_order(table: Table, columns: Sequence[int], day_first: bool | None) -> np.ndarray:
    """The rows' indices from the earliest to the latest."""
    keys = [_readings(table, index, day_first) for index in columns]
    readings = [np.array([key[i] for key in keys]) for i in (0, -1)]
    orders = [np.lexsort(reading[::-1]) for reading in readings]
    if (orders[0] != orders[1]).any():
        # Days and months can be swapped. A file that is in order under one reading settles which is meant.
        straight = [i for i in (0, 1) if (np.abs(np.diff(orders[i])) == 1).all()]
        if len(straight) != 1:
            row = int(np.flatnonzero((readings[0] != readings[1]).any(0))[0])
            raise LonglagError(
                f"{table.place(row, columns[0])}: {table.rows[row][1][columns[0]]!r} could have the day or "
                "the month first. Set task.day_first to true or false."
            )
        readings, orders = [readings[straight[0]]], [orders[straight[0]]]
    order, ordered = orders[0], readings[0][:, orders[0]]
    for i in np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).all(0))[:1]:
        raise LonglagError(
            f"{table.place(order[i + 1], columns[0])}: the same time as row {table.rows[order[i]][0]}. "
            "Keep one row for each time, or set task.date=none to take the rows as they stand."
        )
    return order


def _readings(table: Table, index: int, day_first: bool | None) -> list[np.ndarray]:
    """Ranks in time, under each way in which the whole column can be read."""
    cells = table.column(index)
    if all(cell.lower() in MONTHS for cell in cells):
        return [np.array([MONTHS[cell.lower()] for cell in cells])]
    if all(re.fullmatch("[Qq][1-4]", cell) for cell in cells):
        return [np.array([int(cell[1]) for cell in cells])]
    if all(re.fullmatch(r"\d\d?\.\d{4}", cell) for cell in cells) and all(
        1 <= int(c[:-5]) <= 12 for c in cells
    ):
        cells = [cell.replace(".", "/") for cell in cells]  # 01.1949 is a month, not a number
    elif is_number(cells[0]):
        numbers = parse_numbers(cells, lambda row: table.place(row, index), None)
        return [np.unique(numbers, return_inverse=True)[1]]
    tidy = pd.Series(list(map(_tidy, cells)))
    attempts = [_parse(tidy, first) for first in ((False, True) if day_first is None else (day_first,))]
    if whole := [times for times in attempts if not np.isnat(times).any()]:
        return [np.unique(times, return_inverse=True)[1] for times in whole]
    row = max(int(np.isnat(times).argmax()) for times in attempts)
    problem = (
        "the date is missing"
        if cells[row].lower() in MISSING
        else f"{cells[row][:40]!r} is not a date like the others"
    )
    raise LonglagError(
        f"{table.place(row, index)}: {problem}. Write dates as 2024-12-31, or set task.date=none to take "
        "the rows as they stand."
    )


def _tidy(cell: str) -> str:
    cell = " ".join(cell.split())
    if cell[:1].isdigit() and cell[-1:].isdigit() and cell.isascii() and not any(map(str.isalpha, cell)):
        return cell
    cell = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", cell).replace("Sept ", "Sep ")
    if quarter := re.fullmatch(r"(?=.*(\d{4}))(?:\d{4}\W?)?Q([1-4])(?:\W?\d{4})?", cell, re.IGNORECASE):
        return f"{quarter[1]}-{3 * int(quarter[2]):02}"
    return cell


def _spelling(cell: str, day_first: bool) -> str | None:
    """The format of a date. Numeric days and months come in the order asked for, whether they fit or not."""
    clock = _CLOCK.search(cell)
    time = ""
    if clock:
        time = (
            ("%I:%M" if clock[3] else "%H:%M")
            + (":%S" if clock[1] else "")
            + (f"{clock[2][0]}%f" if clock[2] else "")
        )
        time += (clock[3] or "")[:-2] + ("%p" if clock[3] else "")
        time += "%z" if cell[clock.end() :] else ""
        time = time.replace("%z", " %z") if cell[clock.end() :].startswith(" ") else time
    date = cell[: clock.start()] if clock else cell
    if not date:
        return time or None
    if re.match(r"\d{4}-\d\d(-\d\d(?!\d)|$)", cell) and not (clock and clock[3]):
        return "ISO8601"
    if re.fullmatch(r"\d{4}-W\d\d", cell):
        return "week"
    if found := re.fullmatch(r"\d\d?([-/. ]+)\d\d?([-/. ]+)(\d\d|\d{4})(\D*)", date):
        first, second = ("%d", "%m") if day_first else ("%m", "%d")
        return f"{first}{found[1]}{second}{found[2]}{'%y' if len(found[3]) == 2 else '%Y'}{found[4]}{time}"
    if found := re.fullmatch(r"(\d\d?[-/. ]*)?([A-Za-z]{3,9})([-/ ']+)\d\d(\D*)", date):
        day = "%d" + found[1].lstrip("0123456789") if found[1] else ""
        month = "%b" if len(found[2]) == 3 else "%B"
        return f"{day}{month}{found[3]}%y{found[4]}{time}" if found[2].lower() in MONTHS else None
    if found := re.fullmatch(r"\d{4}(\D{1,2})\d\d?(\D?)", cell):
        return f"%Y{found[1]}%m{found[2]}"
    if found := re.fullmatch(r"\d\d?([-/])\d{4}", cell):
        return f"%m{found[1]}%Y"
    with warnings.catch_warnings(action="ignore"):
        return guess_datetime_format(cell) if len(cell) < 60 else None


def _parse(cells: "pd.Series[str]", day_first: bool) -> np.ndarray:
    """Times in UTC, NaT where a cell cannot be read. A column may mix a few spellings."""
    times = np.full(len(cells), np.datetime64("NaT", "us"))
    short = np.zeros(len(cells), bool)
    for _ in range(MAX_SPELLINGS):
        left = np.flatnonzero(np.isnat(times))
        spelling = _spelling(cells[left[0]], day_first) if len(left) else None
        if spelling is None:
            break
        some, spelling = (cells[left] + "-1", "%G-W%V-%u") if spelling == "week" else (cells[left], spelling)
        times[left] = pd.to_datetime(some, format=spelling, errors="coerce", utc=True).dt.tz_localize(None)
        short[left] = "%y" in spelling
        if np.isnat(times[left[0]]):
            break
    return _within_a_century(times) if short.any() and not np.isnat(times).any() else times


def _within_a_century(times: np.ndarray) -> np.ndarray:
    """Two-digit years are read as 1969 to 2068, which tears 1960 to 1975. They begin after their widest gap."""
    years = times.astype("datetime64[Y]").astype(int)
    used = np.unique(years % 100)
    start = used[np.diff(used, prepend=used[-1] - 100).argmax()]
    ranks = (years - start) % 100
    return times - times.astype("datetime64[Y]") + (2 * ranks).astype("datetime64[Y]")
