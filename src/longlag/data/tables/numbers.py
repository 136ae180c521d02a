"""Numbers as they are written in tables: 1234.5, 1,234.5, 1.234,5, 1 234,5, $1,234.50 or (12)."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Literal

import numpy as np

from longlag.data.examples import MISSING, is_spreadsheet_error
from longlag.errors import LonglagError

Decimal = Literal["point", "comma"]
LARGEST = 1e100

_PLAIN = str.maketrans("\u2212\u2013\u2019", "--'")
_UNITS = re.compile(r"^([-+(]?) ?[$€£¥₹] ?| ?[$€£¥₹%](?=\)?$)")
_NUMBER = r"[-+]?(([1-9]\d{0,2}([G ']\d\d)*([G ']\d{3})+|\d+)([M]\d*)?|[M]\d+)([eE][-+]?\d+)?"
"""G stands for the mark between groups of digits, and M for the decimal one."""
_WRITTEN = {
    "point": re.compile(_NUMBER.replace("G", ",").replace("M", ".")),
    "comma": re.compile(_NUMBER.replace("G", ".").replace("M", ",")),
}
_TO_PYTHON = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_NO_NUMBER = MISSING | {"-", "--", ".", "..", "...", "\u2013", "\u2014", "none", "nat", "n.a.", "missing"}


def is_missing(cell: str) -> bool:
    """Whether a cell stands for a number or date that is not known."""
    return cell.strip().casefold() in _NO_NUMBER or is_spreadsheet_error(cell)


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    return any(pattern.fullmatch(_bare(cell)) for pattern in _WRITTEN.values())


def parse_numbers(
    cells: Sequence[str],
    place: Callable[[int], str],
    decimal: Decimal | None,
    separator: str | None = None,
    marks: Collection[str] = (),
) -> np.ndarray:
    """Floats from cells that share one decimal mark. `place` names a cell by its index.

    A cell that is missing, or is one of the further `marks`, gives NaN.
    """
    absent = _NO_NUMBER | {mark.casefold() for mark in marks}
    known = [
        i
        for i, cell in enumerate(cells)
        if cell.strip().casefold() not in absent and not (cell.startswith("#") and is_missing(cell))
    ]
    values = np.full(len(cells), np.nan)
    values[known] = _parse([cells[i] for i in known], lambda i: place(known[i]), decimal, separator)
    # The mark -200 also stands for -200.0.
    values[
        np.isin(
            values, [float(mark) for mark in marks if re.fullmatch(r"[-+]?[\d]*\.?\d+(e[-+]?\d+)?", mark)]
        )
    ] = np.nan
    return values


def fill_from_past(values: np.ndarray) -> np.ndarray:
    """`values`, `[time, columns]`, with each NaN replaced by the latest value above it, if there is one."""
    latest = np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))[:, None]))
    return np.take_along_axis(values, latest, 0)


def _parse(
    cells: Sequence[str], place: Callable[[int], str], decimal: Decimal | None, separator: str | None
) -> np.ndarray:
    # Where semicolons separate cells, a point often groups thousands, so it is not taken at its word.
    if decimal == "point" or (decimal is None and separator != ";"):
        try:
            values = np.fromiter(map(float, cells), float, len(cells))
            if (np.abs(values) < LARGEST).all():
                return values
        except ValueError:
            pass
    bare = list(map(_bare, cells))
    misfits = {
        mark: next((i for i, cell in enumerate(bare) if not _WRITTEN[mark].fullmatch(cell)), None)
        for mark in ([decimal] if decimal else _WRITTEN)
    }
    readings = [
        np.array([float(cell.translate(_TO_PYTHON[mark])) for cell in bare])
        for mark, misfit in misfits.items()
        if misfit is None
    ]
    if not readings:
        i = max(misfit or 0 for misfit in misfits.values())
        if is_number(cells[i]):
            raise LonglagError(f"{place(i)}: {cells[i]!r} has another decimal mark than the other values.")
        raise LonglagError(
            f"{place(i)}: {cells[i][:40]!r} is not a number. If it marks a gap, name it in task.missing."
        )
    for i in np.flatnonzero(readings[0] != readings[-1])[:1].tolist():
        raise LonglagError(
            f"{place(i)}: {cells[i]!r} could be {readings[0][i]:g} or {readings[1][i]:g}. "
            "Set task.decimal to point or comma."
        )
    for i in np.flatnonzero(np.abs(readings[0]) >= LARGEST)[:1].tolist():
        raise LonglagError(f"{place(i)}: {cells[i][:40]!r} is beyond the limit of {LARGEST:g}.")
    return readings[0]


def _bare(cell: str) -> str:
    cell = _UNITS.sub(r"\1", unicodedata.normalize("NFKC", cell).translate(_PLAIN).strip())
    if cell.startswith("(") and cell.endswith(")"):
        return f"-{cell[1:-1]}"
    return f"-{cell[:-1]}" if cell.endswith("-") else cell
