"""Tables in delimited text. Every task that reads one does so here."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import islice, pairwise

from longlag.data.files import MAX_BYTES, File
from longlag.errors import LonglagError

log = logging.getLogger(__name__)

SEPARATORS = "\t;|,"
"""In order of preference: a comma is also at home inside a number or a sentence."""
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
HEAD = 50
"""The header must be among this many rows."""
Row = tuple[int, list[str]]
"""The line on which a row begins, from 1, and its cells without the spaces around them."""


def name_key(name: str) -> str:
    """What spellings of a column's name have in common."""
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip(" #\ufeff")


def is_numbering(cells: Sequence[str]) -> bool:
    """Whether a row is the header that pandas gives columns without names: 0, 1, 2 and so on."""
    return len(cells) > 1 and all(cell == str(i) for i, cell in enumerate(cells[not cells[0] :]))


def is_row_name(name: str) -> bool:
    """Whether a column of this name only tells the rows apart."""
    return bool(re.fullmatch(r"(.+ )?id|index|idx|unnamed: ?\d+(\.\d+)?", name_key(name)))


@dataclass
class Table:
    """Rows of equal width. `names` is None if the file has no header."""

    file: File
    separator: str | None
    names: list[str] | None
    rows: list[Row]

    @property
    def width(self) -> int:
        return len(self.rows[0][1])

    def column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]

    def title(self, index: int) -> str:
        """A column's name, or its number from 1 if it has none of its own."""
        name = self.names[index] if self.names else ""
        return repr(name) if name and (self.names or []).count(name) == 1 else str(index + 1)

    def place(self, row: int, index: int) -> str:
        return f"{self.file}, row {self.rows[row][0]}, column {self.title(index)}"

    def named(self, names: Sequence[str]) -> list[int]:
        """The columns that have one of `names`."""
        keys = set(map(name_key, names))
        return [i for i, name in enumerate(self.names or []) if name_key(name) in keys]

    def find(self, name: str, option: str) -> int:
        """The column that an option gives by name, or by number from 1."""
        found = self.named([name])
        if len(found) > 1:
            found = [i for i in found if self.names and self.names[i] == name] or found
        if not found and name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        if len(found) != 1:
            raise self.ask(f"has {len(found) or 'no'} columns named {name!r}", option)
        return found[0]

    def ask(self, problem: str, option: str) -> LonglagError:
        """The error that asks for a column to be named."""
        choices = ", ".join(self.title(i) for i in range(min(self.width, 30)))
        return LonglagError(f"{self.file} {problem}. Set task.{option} to one of: {choices}.")


def read_table(
    file: File, names: Sequence[str], find_header: Callable[[list[list[str]]], int | None]
) -> Table:
    """A table whose header `find_header` picks, and which may be just one column with one of `names`."""
    text = file.text()
    separator, rows = read_rows(file, text)
    keys = set(map(name_key, names))
    naming = [cells for _, cells in rows[:HEAD] if keys & set(map(name_key, cells))]
    if separator and naming == [rows[0][1]] and len(naming[0]) == 1:
        separator, rows = read_rows(file, text, "")  # its commas belong to the values
    elif separator:
        rows = _below_title(file, rows)
    at = find_header([cells for _, cells in rows])
    if not rows[0 if at is None else at + 1 :]:
        raise LonglagError(f"{file} has no rows of data.")
    header = None if at is None else rows[at][1]
    if at:
        log.warning("%s: taking what stands above row %d as a title.", file, rows[at][0])
    # Files that were joined repeat their header.
    body = rows if at is None else [row for row in rows[at + 1 :] if row[1] != header]
    width = len(header) if header else Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    named = _filled(header) if header else width
    for line, cells in body:
        if any(cells[named:]):
            raise LonglagError(
                f"{file}, row {line}, column {_filled(cells)}: the table has only {named} columns. "
                f"Put quotes around a value that holds {separator!r}."
            )
        cells[named:] = []
        cells += [""] * (named - len(cells))
    if not body:
        raise LonglagError(f"{file} has no rows of data.")
    line, last = body[-1]
    if len(body) > 1 and name_key(last[0]).rstrip(":") in ("total", "totals", "grand total", "sum"):
        raise LonglagError(
            f"{file}, row {line}, column 1: {last[0]!r} looks like a sum, not data. Remove the row."
        )
    return Table(file, separator, header[:named] if header else None, body)


def read_rows(file: File, text: str, separators: str = SEPARATORS) -> tuple[str | None, list[Row]]:
    """The separator that divides `text` most evenly, if any does, and the rows that are not empty."""
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        raise LonglagError(f"{file} is JSON, not a table. Save it as CSV.")
    csv.field_size_limit(MAX_BYTES)
    if hint := re.match(r'"?sep=(.)"?\1*\n', text):  # Excel's own note of the separator
        separators, text = hint[1], text[hint.end() - 1 :]
    sample = text[: 2**20]
    scores = {separator: _evenness(sample, separator) for separator in separators}
    separator = max(scores, key=scores.__getitem__) if max(scores.values(), default=0) > 0.5 else None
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
            return separator, [(line, list(map(_unquoted, cells))) for line, cells in plain]
    if problem:
        raise LonglagError(
            f"{file}, row {problem.args[0]}: a quoted value does not end where its cell does. "
            'Close it, and write a quote inside it as "".'
        )
    return separator, rows


def _below_title(file: File, rows: list[Row]) -> list[Row]:
    """`rows` without comments at the top, or lone cells there that an empty line sets apart."""
    start = 0
    for i, ((line, cells), (following, _)) in enumerate(pairwise(rows[:HEAD])):
        if any(cells[1:]):
            break
        if cells[0].startswith("#") or following > line + cells[0].count("\n") + 1:
            start = i + 1
    if start:
        log.warning("%s: taking what stands above row %d as a title.", file, rows[start][0])
    return rows[start:]


class _BadQuote(Exception):
    """Its argument is the line on which the row begins."""


def _parse(text: str, separator: str | None, quoting: int, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(
        StringIO(text),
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
        widths = Counter(
            len(cells) for _, cells in islice(_parse(sample, separator, mode, strict=False), 4 * HEAD)
        )
        total = widths.total()
        del widths[1]
        if widths:
            scores.append((0.6 * widths.total() + 0.4 * max(widths.values())) / total)
    return max(scores)


def _filled(cells: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return max(i for i, cell in enumerate(cells, 1) if cell)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell
