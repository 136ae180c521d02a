"""Columns of numbers from a table, in order of time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longlag.data.files import list_files
from longlag.data.tables.dates import is_date
from longlag.data.tables.numbers import MISSING, Decimal, is_number, parse_numbers
from longlag.data.tables.order import date_columns, time_order
from longlag.data.tables.table import HEAD, TABLE_SUFFIXES, is_numbering, is_row_name, name_key, read_table
from longlag.errors import LonglagError


class TimeSeries(NamedTuple):
    """Each row's date as written (or its row number), and its values, `[rows, columns]`, oldest first."""

    times: list[str]
    values: np.ndarray
    target: str | None
    """The first column's name, if it has one."""


def read_time_series(
    path: Path,
    target: str | None = None,
    features: Sequence[str] = (),
    date: str | None = None,
    day_first: bool | None = None,
    decimal: Decimal | None = None,
    encoding: str | None = None,
) -> TimeSeries:
    """The `target` column, which may be left out if it is the only one of numbers, and then `features`.

    `date` names the column that orders the rows. By default it is looked for, and `"none"` keeps their order.
    """
    file, *others = list_files(path, TABLE_SUFFIXES, encoding)
    if others:
        raise LonglagError(f"{path} holds several tables, such as {file} and {others[0]}. Name one.")
    table = read_table(file, [target] if target else [], partial(_header, target))
    chosen = [table.find(name, "features") for name in features]
    if target is not None:
        chosen.insert(0, table.find(target, "target"))
    if date is None:
        clock = date_columns(table, chosen)
    else:
        clock = [] if date.lower() == "none" else [table.find(date, "date")]
    if target is None:
        rest = [
            i for i in range(table.width) if i not in chosen + clock and any(map(is_number, table.column(i)))
        ]
        if len(rest) > 1 and (names := table.names):
            rest = [i for i in rest if (names[i] or i) and not is_row_name(names[i])]
        if len(rest) != 1:
            raise table.ask(f"has {len(rest) or 'no'} columns of numbers to forecast", "target")
        chosen = rest + chosen
    columns = [
        parse_numbers(table.column(i), partial(table.place, index=i), decimal, table.separator)
        for i in chosen
    ]
    order = time_order(table, clock, day_first, guessed=date is None) if clock else np.arange(len(table.rows))
    times = [" ".join(cells[i] for i in clock) or f"row {line}" for line, cells in table.rows]
    name = table.names[chosen[0]] if table.names else None
    return TimeSeries([times[i] for i in order], np.stack(columns, 1)[order], name or None)


def _header(target: str | None, rows: list[list[str]]) -> int | None:
    """The fullest row that names the target, or else the last row of names above the numbers."""
    rows = rows[:HEAD]
    if target is not None and not target.isdecimal():
        named = [i for i, cells in enumerate(rows) if name_key(target) in map(name_key, cells)]
        if named:
            return max(named, key=lambda i: sum(map(bool, rows[i])))
    if rows and not rows[0][0] and is_numbering(rows[0]):
        return 0
    for i, cells in enumerate(rows):
        if any(map(is_number, cells)) and all(any(map(is_number, later)) for later in rows[i : i + 3]):
            above = [j for j in range(i) if not any(map(_is_value, filter(None, rows[j])))]
            return above[-1] if above else None
    return 0 if rows else None


def _is_value(cell: str) -> bool:
    return cell.casefold() in MISSING or is_number(cell) or is_date(cell)
