"""Text divided into rows and cells. Unlike pandas' reader, this keeps ragged rows and their line numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from io import StringIO
from itertools import islice

from longlag.data.files import MAX_BYTES, File
from longlag.data.tables.dates import is_date
from longlag.data.tables.numbers import is_missing, is_number
from longlag.errors import LonglagError

SEPARATORS = "\t;|,"
"""In order of preference: a comma is also at home inside a number or a sentence."""
SAMPLE = 200
"""The rows from which the separator is chosen."""
Row = tuple[int, list[str]]
"""The line on which a row begins, from 1, and its cells without the spaces around them."""


def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or a mark for a missing one, and so no name of a column."""
    return bool(cell) and (is_number(cell) or is_missing(cell) or is_date(cell))


def find_separator(text: str, spaces: bool) -> str | None:
    """The separator that divides `text` most evenly, if any does. `spaces` allows runs of spaces as one."""
    if hint := re.match(r'"?sep=(.)"?\1*\n', text):  # Excel's own note of the separator
        return hint[1]
    csv.field_size_limit(MAX_BYTES)
    sample = text[: 2**20]
    sample = re.sub(r"\A(#.*\n)+(?=.)", "", sample)
    scores = {separator: _evenness(sample, separator) for separator in SEPARATORS}
    best = max(scores, key=scores.__getitem__) if max(scores.values()) > 0.5 else None
    return " " if spaces and best in (None, ",") and _has_columns_of_spaces(sample, best) else best


def split_rows(file: File, text: str, separator: str | None) -> list[Row]:
    """The rows that are not empty."""
    text = re.sub(r'\A"?sep=(.)"?\1*(?=\n)', "", text)
    if separator == " ":
        # NumPy writes its header as a comment.
        text = re.sub(r"(?m)^# +", "#", text.replace("\t", " "))
    rows: list[Row] = []
    try:
        rows.extend(_parse(text, separator, csv.QUOTE_MINIMAL))
        problem = None
    except _BadQuote as error:
        problem = error
    if separator in ("\t", None) and '"' in text:
        # Plain TSV has no quoting. If each line is a whole row, a quote that spans lines is just a character.
        plain = list(_parse(text, separator, csv.QUOTE_NONE))
        width = max(len(cells) for _, cells in plain)
        first = min((line for line, cells in plain + rows if len(cells) == width))
        whole = all(len(cells) == width for line, cells in plain if line >= first)
        if whole and (problem or (separator and len(plain) != len(rows))):
            return [(line, list(map(_unquoted, cells))) for line, cells in plain]
    if problem:
        raise LonglagError(
            f"{file}, row {problem.args[0]}: a quoted value does not end where its cell does. "
            'Close it, and write a quote inside it as "".'
        )
    return rows


class _BadQuote(Exception):
    """Its argument is the line on which the row begins."""


def _parse(text: str, separator: str | None, quoting: int, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(
        map(str.strip, StringIO(text)) if separator == " " else StringIO(text),
        delimiter=separator or "\0",
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            # In a table of one column, "" is how a missing value is told from an empty line.
            if any(cells) or (separator is None and raw == [""] and quoting != csv.QUOTE_NONE):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise _BadQuote(line) from None


def _evenness(sample: str, separator: str) -> float:
    """The share of rows that `separator` divides. Those of the commonest width count most."""
    scores = [0.0]
    for mode in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
        widths = Counter(len(cells) for _, cells in islice(_parse(sample, separator, mode, False), SAMPLE))
        total = widths.total()
        del widths[1]
        if widths:
            scores.append((0.6 * widths.total() + 0.4 * max(widths.values())) / total)
    return max(scores)


def _has_columns_of_spaces(sample: str, other: str | None) -> bool:
    """Whether spaces divide values, and are not a part of them, as in `1 204,5` or `Jan 2024,7`."""
    rows = [cells for _, cells in islice(_parse(sample, " ", csv.QUOTE_MINIMAL, False), SAMPLE)]
    with_commas = [cell for cells in rows for cell in cells[:20] if other and other in cell]
    if not all(is_number(cell) and not cell.endswith(",") for cell in with_commas):
        return False
    fits = all if other else any
    data = [cells for cells in rows if len(cells) > 1 and fits(map(is_value, cells[:20]))]
    if len(data) < max(1, len(rows) / 2):
        return False
    # Groups of thousands repeat their leading digits, which a column of row numbers does not.
    grouped = all(is_number(" ".join(cells)) for cells in data)
    return not grouped or (len({cells[0] for cells in data}) == len(data) and len(rows[0]) > 1)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell
