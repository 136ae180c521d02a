"""Where a table's data starts, and what its columns are called."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import dropwhile, pairwise, zip_longest

from longlag.data.examples import MISSING, label_key
from longlag.data.files import File
from longlag.data.notes import note
from longlag.data.tables.cells import Cells
from longlag.data.tables.delimited import is_value
from longlag.data.tables.numbers import is_missing, is_number
from longlag.data.tables.table import HEAD, Header, Table, extent, name_key, read_table

GUESSED = "taken as the names of the columns. If it is data, put a header above it"


def is_numbering(cells: Sequence[str]) -> bool:
    """Whether a row is the header that pandas gives columns without names: 0, 1, 2, after any index."""
    numbers = list(dropwhile(lambda cell: not is_value(cell), cells[: extent(cells)]))
    return bool(numbers) and numbers == list(map(str, range(len(numbers))))


def numeric_table(file: File, names: Collection[str]) -> Table:
    """A table of numbers and dates, without its footer. Its header may have one of `names`."""
    table = read_table(file, names, partial(_above_numbers, file, set(map(name_key, names))), spaces=True)
    stop = len(table)
    while stop > max(1, len(table) - 10) and _is_remark(table.frame.iloc[stop - 1].tolist()):
        stop -= 1
    if stop < len(table):
        note(table.place(stop), "a row without values below the data is passed over", len(table) - stop)
    return table.rows(slice(stop))


def _is_remark(cells: list[str]) -> bool:
    return (cells[0].startswith("#") and not is_missing(cells[0])) or (
        any(cells) and not any(map(is_value, cells))
    )


def _above_numbers(file: File, names: set[str], cells: Cells) -> Header:
    """The data starts where rows of values do. The header is the fullest of the rows above that span it."""
    rows = _unmerged(cells.head(HEAD))
    naming = [
        i
        for i, row in enumerate(rows)
        if any(key in names and not key.isdecimal() for key in map(name_key, row))
    ]
    chosen = max(naming, key=lambda i: sum(map(bool, rows[i])), default=None)
    # In a row of units, a dash stands for none, and is no missing value.
    remarks = [_is_remark(["unit" if cell == "-" and len(row) > 1 else cell for cell in row]) for row in rows]
    data = [i for i in range(0 if chosen is None else chosen + 1, len(rows)) if not remarks[i]]
    start = data[0] if data else (chosen or 0) + 1
    if chosen is None:
        # A title may hold a date or a number, but then a header follows it.
        start = next((i for i in data if not any(remarks[i : i + 3])), start)
        # Columns divided by spaces may leave the row names without a name, as R does.
        span = min(map(extent, rows[start : start + 3]), default=0) - (cells.separator == " ")
        above = [
            i
            for i in range(start)
            if remarks[i] and set(rows[i]) - {"", "-"} and extent(rows[i]) >= min(span, 2)
        ]
        if all(rows[i][0].startswith("#") for i in above) and _names_in_digits(*rows[start : start + 2]):
            note(f"{file}, row {cells.frame.index[start]}", GUESSED)
            return rows[start], start + 1
        # Prose has commas and spaces too, so a comment is a header only if it is just as wide as the data.
        above = [
            i
            for i in above
            if not rows[i][0].startswith("#") or len(rows[i]) == len(rows[min(start, len(rows) - 1)])
        ]
        chosen = max(reversed(above), key=lambda i: _merit(rows, i, start, span), default=None)
    if chosen is None:
        return None, start
    header = rows[chosen]
    if cells.separator == " " and all(len(row) == len(header) + 1 for row in rows[start:]):
        return ["", *header], start
    for row in rows[chosen + 1 : start]:
        # pandas writes names in several levels on a row each, and last the name of the index alone.
        parts = zip_longest(header, row[: len(header)], fillvalue="")
        if extent(row) == 1 and len(row) > 1:
            header = [row[0], *header[1:]]
        else:
            header = [f"{name} {more}".strip() if header.count(name) > 1 else name for name, more in parts]
    return header, start


def _unmerged(rows: list[list[str]]) -> list[list[str]]:
    """In a workbook, pandas writes an upper name once for all the columns that it spans."""
    if len(rows) > 3 and extent(rows[2]) == 1 < extent(rows[0]) and not any(map(is_value, rows[1])):
        top, lower = rows[:2]
        if len(top) == len(lower) == extent(lower) and all(top[:2]):
            for i in range(1, len(top)):
                top[i] = top[i] or top[i - 1]
    return rows


def _merit(rows: list[list[str]], i: int, start: int, span: int) -> tuple[bool, int]:
    """Above pandas' row that names the index, the top level counts. Otherwise it is the fullest row."""
    last = rows[start - 1]
    if extent(last) == 1 < len(last) == len(rows[i]) == extent(rows[i]):
        return True, -i
    return False, sum(cell not in ("", "-") for cell in rows[i][: span + 1])


def _names_in_digits(row: Sequence[str] = (), below: Sequence[str] = ()) -> bool:
    """Whether a row with numbers is a header all the same: pandas' numbering, or codes beside `date`."""
    return bool(below) and (
        name_key(row[0]) == "date" or (is_numbering(row) and (not row[0] or is_value(below[0])))
    )


def above_texts(
    file: File, texts: set[str], labels: set[str], given: set[str], classes: set[str], cells: Cells
) -> Header:
    """The first row that names a text and a label column, or else the first full row if it reads like names.

    `given` are the names from the task's options, and `classes` those of a trained run.
    """
    rows = cells.head(HEAD)
    skip = _title_rows(rows, cells.frame.index[:HEAD].tolist()) if cells.frame.shape[1] > 1 else 0
    keys = [{key for key in map(name_key, row) if not key.isdecimal()} for row in rows]
    full = [i for i in range(skip, len(rows)) if sum(map(bool, rows[i])) > 1]
    if not full:
        return (rows[skip], skip + 1) if keys[skip] & texts else (None, skip)
    for i in full:
        if (keys[i] & texts and keys[i] & labels) or keys[i] & given:
            return rows[i], i + 1
    first = full[0]
    if is_numbering(rows[first]) and rows[first][0] in ("", "0"):
        return rows[first], first + 1
    # A first row of data would share its label with another row, or have a number or a sentence in it.
    body = cells.frame.iloc[first + 1 :]
    below = {cell.casefold() for cell in body.to_numpy().flat if cell and len(cell) < 50}
    if any(len(cell.split()) > 3 or is_number(cell) or cell.casefold() in below for cell in rows[first]):
        return None, skip
    if not keys[first] & (texts | labels):
        if len(body) < 10 and not _unlike(rows[first], rows[first + 1 :], classes):
            return None, skip
        note(f"{file}, row {cells.frame.index[first]}", GUESSED)
    return rows[first], first + 1


def _title_rows(rows: list[list[str]], lines: list[int]) -> int:
    """The number of comments at the top, or of lone cells there that an empty line sets apart."""
    count = 0
    for i, (row, (line, following)) in enumerate(zip(rows, pairwise(lines), strict=False)):
        if any(row[1:]):
            break
        if row[0].startswith("#") or following > line + row[0].count("\n") + 1:
            count = i + 1
    return count


def _unlike(top: list[str], below: list[list[str]], classes: set[str]) -> bool:
    """Whether some column holds only numbers or known classes, but for its cell in the row `top`."""
    return any(
        label_key(name) not in classes | MISSING
        and all(is_number(cell) or label_key(cell) in classes for cell in column)
        for name, column in zip(top, zip(*below, strict=False), strict=False)
    )
