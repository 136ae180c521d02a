"""Which columns of a table say when a row is, and the times that they give."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from longlag.data.tables.dates import CLOCK, MONTHS, is_date, parse_dates
from longlag.data.tables.numbers import is_missing, is_number, parse_numbers
from longlag.data.tables.table import Table, name_key
from longlag.errors import LonglagError

UNITS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
DATES = ("date", "datetime", "timestamp")
NAMES = (*DATES, "time", "period", "step", "t", "ts", "ds", "created at", *UNITS)
AS_THEY_STAND = "set task.date=none if the rows are one series, oldest first"
_YEAR, _MONTH, _DAY = r"(1[6-9]|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_IN_DIGITS = re.compile(rf"{_YEAR}{_MONTH}({_DAY}(\d\d){{0,3}})?|(0?[1-9]|1[0-2])\.{_YEAR}")
_UNIX = re.compile(r"1\d{9}(\.\d+|(\d{3}){0,3})")
_IN_WORDS = re.compile(rf".*\b{_YEAR}\b.*|\d\d?\W({'|'.join(MONTHS)})|({'|'.join(MONTHS)})\W\d\d?", re.I)
_TIME_OF_DAY = re.compile(
    r"([01]?\d|2[0-4])[:.h]?([0-5]\d)(?:[:.]?([0-5]\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?", re.I
)
_SECONDS = {"week": 7 * 86400, "day": 86400, "hour": 3600, "minute": 60, "second": 1}


def date_columns(table: Table, skip: Sequence[int], inputs: Sequence[int]) -> list[int]:
    """The columns that say when a row is: a date with its time of day, or year, month and so on.

    The model's `inputs` count only as parts of a date, as the hour does when it is a feature too.
    """
    first = {i: _specimen(table.column(i)) for i in range(table.width) if i not in (*skip, *inputs)}
    clocks = clock_columns(table, skip)
    free = [i for i in first if i not in clocks]
    named = [i for i in table.named(NAMES) if i in free]
    parts = [*free, *inputs] if table.named(["year"]) else free
    units = [i for unit in UNITS for i in table.named([unit]) if i in parts]
    if dates := [i for i in free if not is_number(first[i]) and is_date(first[i])]:
        found = [i for i in dates if i in named] or dates
    elif not (found := [i for i in free if _has_name(table, i, DATES)]):
        if units:
            return units + clocks
        found = named or [i for i in free if _looks_like_time(table.column(i), leftmost=i == 0)]
    if len(found) > 1:
        raise table.ask("has several columns of dates", "date")
    return found + (clocks or within_days(table, found, skip))


def clock_columns(table: Table, skip: Sequence[int]) -> list[int]:
    """The first column of times of day, if there is one. 10.30.00 is none if it could be a date."""
    for i in (i for i in range(table.width) if i not in skip):
        cells = table.column(i)
        if CLOCK.fullmatch(_specimen(cells)):
            return [i]
        dotted = all(cell.count(".") == 2 and _TIME_OF_DAY.fullmatch(cell) for cell in cells)
        if dotted and np.isnat([parse_dates(cells, first) for first in (False, True)]).any(1).all():
            return [i]
    return []


def within_days(table: Table, dates: Sequence[int], skip: Sequence[int]) -> list[int]:
    """The columns that tell apart the rows of one date, if a date repeats."""
    if len(dates) != 1 or not table.frame[dates[0]].duplicated().any():
        return []
    skip = [*skip, *dates]
    times = [
        i
        for i in table.named(["time"])
        if i not in skip and all(map(_TIME_OF_DAY.fullmatch, table.column(i)))
    ]
    units = [i for unit in ("hour", "hr", "minute", "second") for i in table.named([unit]) if i not in skip]
    return clock_columns(table, skip) or times[:1] or units


def is_surely_time(table: Table, index: int) -> bool:
    """A `time` may be a measurement, and months or hours alone start again, but a date is beyond doubt."""
    cells = table.column(index)
    return (
        _has_name(table, index, (*DATES, "year"))
        or all(map(_IN_DIGITS.fullmatch, cells))
        or not (is_number(cells[0]) or CLOCK.fullmatch(cells[0]) or cells[0].lower() in MONTHS)
    )


def read_times(table: Table, columns: Sequence[int], day_first: bool | None) -> list[np.ndarray]:
    """Each row's time under each way in which the columns can be read: one way, or month and day first.

    Times are dates where the columns make one, floats for one column of numbers, and otherwise ranks.
    """
    later = [_later_part(table, index) for index in columns[1:]]
    readings = []
    for lead in _read_column(table, columns[0], day_first):
        parts = [(_unit(table, columns[0]), lead), *later]
        ranks = (
            np.unique(np.stack([part.astype(float) for _, part in parts], 1), axis=0, return_inverse=True)[
                1
            ].ravel()
            if later
            else None
        )
        readings.append(lead if ranks is None else _combined(parts, ranks))
    return readings[:1] if (readings[0] == readings[-1]).all() else readings


def _unit(table: Table, index: int) -> str:
    name = name_key(table.names[index]) if table.names else ""
    return "hour" if name == "hr" else name


def _later_part(table: Table, index: int) -> tuple[str, np.ndarray]:
    """The unit and the values of a column that follows the date or the year."""
    cells, unit = table.column(index), _unit(table, index)
    clocks = {cell: _TIME_OF_DAY.fullmatch(cell) for cell in set(cells)}
    if (unit in UNITS and is_number(cells[0])) or not all(clocks.values()):
        return unit, _read_column(table, index, None)[0]
    seconds = {}
    for cell, clock in clocks.items():
        assert clock
        hour = int(clock[1]) % 12 + 12 * (clock[4].lower() == "p") if clock[4] else int(clock[1])
        seconds[cell] = 3600 * hour + 60 * int(clock[2]) + float(clock[3] or 0)
    return "second", np.array([seconds[cell] for cell in cells])


def _combined(parts: list[tuple[str, np.ndarray]], ranks: np.ndarray) -> np.ndarray:
    """Dates from a date or a year and smaller units, if they sort as the parts do. Otherwise the `ranks`."""
    (unit, times), *rest = parts
    if any(name not in UNITS[1:] or name == "week" or part.dtype.kind == "M" for name, part in rest):
        return ranks
    given = dict(rest)
    if times.dtype.kind != "M":
        if unit != "year" or not 1000 < times.min() <= times.max() < 3000:
            return ranks
        months = given.get("month", 3 * given.get("quarter", 1) - 2) - 1
        times = ((times - 1970) * 12 + months).astype(np.int64).astype("datetime64[M]")
    seconds = sum((given[name] - (name == "day")) * size for name, size in _SECONDS.items() if name in given)
    times = times + np.round(np.multiply(seconds, 1e6)).astype("timedelta64[us]")
    return times if (np.unique(times, return_inverse=True)[1] == ranks).all() else ranks


def _specimen(cells: list[str]) -> str:
    """A column's first value, or its middle one if that is a date: one bad cell must not hide the dates."""
    middle = cells[len(cells) // 2]
    return middle if not is_number(middle) and is_date(middle) else next(filter(None, cells), "")


def _looks_like_time(cells: list[str], leftmost: bool) -> bool:
    """Whether a column of any name holds times: years, dates in digits, Unix time, or an unknown spelling."""
    # Times repeat only where another series starts again: not on the next row, and not at random.
    back = sum(a >= b for a, b in pairwise(cells))
    if len(set(cells)) < len(cells) and not (
        is_number(cells[0]) and back <= len(cells) / max(len(set(cells)), 5)
    ):
        return False
    if not is_number(cells[0]):
        return bool(_IN_WORDS.fullmatch(cells[0]))  # better an error than a wrong order
    if all(re.fullmatch(_YEAR, cell) for cell in cells):
        return leftmost or int(max(cells)) - int(min(cells)) < len(set(cells))
    return all(map(_IN_DIGITS.fullmatch, cells)) or (leftmost and all(map(_UNIX.fullmatch, cells)))


def _has_name(table: Table, index: int, words: Sequence[str]) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", table.names[index]) if table.names else ""
    return any(word in words for word in (*name_key(name).split(), name_key(name).replace(" ", "")))


def _read_column(table: Table, index: int, day_first: bool | None) -> list[np.ndarray]:
    """Dates or floats, under each way in which the whole column can be read."""
    cells = table.column(index)

    def every(pattern: str) -> bool:
        return all(map(re.compile(pattern).fullmatch, cells))

    if all(cell.lower() in MONTHS for cell in cells):
        return [np.array([MONTHS[cell.lower()] for cell in cells])]
    if every("[Qq][1-4]"):
        return [np.array([int(cell[1]) for cell in cells])]
    # 01.1949, 31121999 and 20240131 look like numbers, but do not sort or count like them.
    if every(rf"(0?[1-9]|1[0-2])\.{_YEAR}"):
        cells = [cell.replace(".", "/") for cell in cells]
    elif every(r"[0-3]?\d[0-3]\d(19|20)\d\d") and not every(_IN_DIGITS.pattern):
        cells = [f"{cell[:-6]}/{cell[-6:-4]}/{cell[-4:]}" for cell in cells]
    elif is_number(cells[0]):
        if every(_IN_DIGITS.pattern):
            dates = pd.to_datetime(
                [cell + "01000000"[len(cell) - 6 :] for cell in cells], format="%Y%m%d%H%M%S", errors="coerce"
            )
            if not dates.hasnans:
                return [dates.to_numpy("datetime64[us]")]
        numbers = parse_numbers(cells, partial(table.place, index=index), None)
        for row in np.flatnonzero(np.isnan(numbers))[:1].tolist():
            raise _no_date(table, row, index)
        return [numbers]
    attempts = [parse_dates(cells, first) for first in ((False, True) if day_first is None else (day_first,))]
    if whole := [times for times in attempts if not np.isnat(times).any()]:
        return whole
    if every(r"\d\d?-\d\d?"):  # a year of a study and its month, perhaps: it orders the rows, but is no date
        counts = np.array([100 * int(cell.split("-")[0]) + int(cell.split("-")[1]) for cell in cells])
        if (np.diff(counts) > 0).all():
            return [counts]
    raise _no_date(table, max(int(np.isnat(times).argmax()) for times in attempts), index)


def _no_date(table: Table, row: int, index: int) -> LonglagError:
    cell = table.column(index)[row]
    problem = "the date is missing" if is_missing(cell) else f"{cell[:40]!r} is not a date"
    return LonglagError(
        f"{table.place(row, index)}: {problem}. Write dates as 2024-12-31, or {AS_THEY_STAND}."
    )
