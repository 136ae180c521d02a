"""The order of a table's rows in time."""

import logging
import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from longlag.data.tables.dates import CLOCK, MONTHS, is_date, parse_dates
from longlag.data.tables.numbers import MISSING, is_number, parse_numbers
from longlag.data.tables.table import Table, name_key
from longlag.errors import LonglagError

log = logging.getLogger(__name__)

UNITS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
DATES = ("date", "datetime", "timestamp")
NAMES = (*DATES, "time", "period", "step", "t", "ts", "ds", "created at", *UNITS)
AS_THEY_STAND = "set task.date=none to take the rows as they stand"
_YEAR, _MONTH, _DAY = r"(1[6-9]|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_IN_DIGITS = re.compile(rf"{_YEAR}{_MONTH}({_DAY}(\d\d){{0,3}})?|(0?[1-9]|1[0-2])\.{_YEAR}")
_UNIX = re.compile(r"1\d{9}(\.\d+|(\d{3}){0,3})")
_IN_WORDS = re.compile(rf".*\b{_YEAR}\b.*|\d\d?\W({'|'.join(MONTHS)})|({'|'.join(MONTHS)})\W\d\d?", re.I)


def date_columns(table: Table, skip: Sequence[int]) -> list[int]:
    """The columns that say when a row is: a date with its time of day, or year, month and so on."""
    first = {i: _specimen(table.column(i)) for i in range(table.width) if i not in skip}
    clocks = [i for i, cell in first.items() if CLOCK.fullmatch(cell)][:1]
    free = [i for i in first if i not in clocks]
    named = [i for i in table.named(NAMES) if i in free]
    units = [i for unit in UNITS for i in table.named([unit]) if i in free]
    if dates := [i for i in free if not is_number(first[i]) and is_date(first[i])]:
        found = [i for i in dates if i in named] or dates
        clocks = clocks or [i for i in table.named(["hour"]) if i in free and i not in found]
    elif not (found := [i for i in free if _has_name(table, i, DATES)]):
        if units:
            return units + clocks
        found = named or [i for i in free if _looks_like_time(table.column(i), leftmost=i == 0)]
    if len(found) > 1:
        raise table.ask("has several columns of dates", "date")
    return found + clocks


def time_order(table: Table, columns: Sequence[int], day_first: bool | None, guessed: bool) -> np.ndarray:
    """The rows' indices from the earliest to the latest. `guessed` columns must be beyond doubt."""
    lead, cells = columns[0], table.column(columns[0])
    keys = [_ranks(table, index, day_first) for index in columns]
    readings = [np.array([key[i] for key in keys]) for i in (0, -1)]
    orders = [np.lexsort(reading[::-1]) for reading in readings]
    straight = [bool((np.abs(np.diff(order)) == 1).all()) for order in orders]
    # Where days and months can be swapped, a file that is in order under one reading settles which is meant.
    if (orders[0] != orders[1]).any() and straight[0] == straight[1]:
        row = int(np.flatnonzero((readings[0] != readings[1]).any(0))[0])
        raise LonglagError(
            f"{table.place(row, lead)}: {cells[row]!r} could have the day or the month first. "
            "Set task.day_first to true or false."
        )
    order = orders[straight[1]]
    ordered = readings[straight[1]][:, order]
    for i in np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).all(0))[:1]:
        raise LonglagError(
            f"{table.place(order[i + 1], lead)}: the same time as row {table.rows[order[i]][0]}. "
            f"Keep one row for each time, or {AS_THEY_STAND}."
        )
    # A `time` may be a measurement, and months or hours alone start again.
    dated = (
        _has_name(table, lead, (*DATES, "year"))
        or all(map(_IN_DIGITS.fullmatch, cells))
        or not (is_number(cells[0]) or CLOCK.fullmatch(cells[0]) or cells[0].lower() in MONTHS)
    )
    if guessed and not dated and not any(straight):
        raise LonglagError(
            f"{table.file}: column {table.title(lead)} may be the time, but the rows are not in its order. "
            f"Set task.date to it to sort them, or {AS_THEY_STAND}."
        )
    if len(columns) == 1 and len(order) > 1 and not is_number(cells[0]):
        steps = [np.diff(reading[0, order]) for reading in readings]
        _tell_of_gaps(table, lead, order, min((step for step in steps if (step > 0).all()), key=np.std))
    return order


def _tell_of_gaps(table: Table, index: int, order: np.ndarray, steps: np.ndarray) -> None:
    """Warn of holes in dates that are otherwise evenly spaced. Weekends are too many to count as such."""
    gaps = np.flatnonzero(steps > 1.5 * np.median(steps))
    if 0 < len(gaps) <= len(steps) / 10:
        before, after = (table.rows[row][1][index] for row in order[gaps[0] : gaps[0] + 2])
        log.warning(
            "%s: the dates jump from %s to %s%s. The rows on both sides count as neighbours.",
            table.place(order[gaps[0] + 1], index),
            before,
            after,
            f", the first of {len(gaps)} gaps" if len(gaps) > 1 else "",
        )


def _specimen(cells: list[str]) -> str:
    """A column's first value, or its middle one if that is a date: one bad cell must not hide the dates."""
    middle = cells[len(cells) // 2]
    return middle if not is_number(middle) and is_date(middle) else next(filter(None, cells), "")


def _looks_like_time(cells: list[str], leftmost: bool) -> bool:
    """Whether a column of any name holds times: years, dates in digits, Unix time, or an unknown spelling."""
    if len(set(cells)) < len(cells):
        return False
    if not is_number(cells[0]):
        return bool(_IN_WORDS.fullmatch(cells[0]))  # better an error than a wrong order
    if all(re.fullmatch(_YEAR, cell) for cell in cells):
        return leftmost or int(max(cells)) - int(min(cells)) < len(cells)
    return all(map(_IN_DIGITS.fullmatch, cells)) or (leftmost and all(map(_UNIX.fullmatch, cells)))


def _has_name(table: Table, index: int, words: Sequence[str]) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", table.names[index]) if table.names else ""
    return any(word in words for word in (*name_key(name).split(), name_key(name).replace(" ", "")))


def _ranks(table: Table, index: int, day_first: bool | None) -> list[np.ndarray]:
    """A number that grows with each row's time, under each way in which the whole column can be read."""
    cells = table.column(index)

    def every(pattern: str) -> bool:
        return all(map(re.compile(pattern).fullmatch, cells))

    if all(cell.lower() in MONTHS for cell in cells):
        return [np.array([MONTHS[cell.lower()] for cell in cells])]
    if every("[Qq][1-4]"):
        return [np.array([int(cell[1]) for cell in cells])]
    # 01.1949 and 31121999 look like numbers, but do not sort like them.
    if every(r"(0?[1-9]|1[0-2])\.(1[6-9]|20)\d\d"):
        cells = [cell.replace(".", "/") for cell in cells]
    elif every(r"[0-3]?\d[0-3]\d(19|20)\d\d"):
        cells = [f"{cell[:-6]}/{cell[-6:-4]}/{cell[-4:]}" for cell in cells]
    elif is_number(cells[0]):
        return [
            np.unique(parse_numbers(cells, partial(table.place, index=index), None), return_inverse=True)[1]
        ]
    attempts = [parse_dates(cells, first) for first in ((False, True) if day_first is None else (day_first,))]
    if whole := [times for times in attempts if not np.isnat(times).any()]:
        return [times.astype(np.int64) for times in whole]
    row = max(int(np.isnat(times).argmax()) for times in attempts)
    problem = "the date is missing" if cells[row].lower() in MISSING else f"{cells[row][:40]!r} is not a date"
    raise LonglagError(
        f"{table.place(row, index)}: {problem}. Write dates as 2024-12-31, or {AS_THEY_STAND}."
    )
