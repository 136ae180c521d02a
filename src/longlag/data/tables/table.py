"""A table's cells below its header, and its columns by name."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from longlag.data.files import File
from longlag.data.notes import note
from longlag.data.tables.cells import Cells, read_cells
from longlag.errors import LonglagError

HEAD = 100
"""The header must be among this many rows."""
STARTS_HERE = "the data starts here, and what stands above is a title or header"
Header = tuple[list[str] | None, int]
"""The columns' names, if there are any, and the number of rows above the data."""


def name_key(name: str) -> str:
    """What spellings of a column's name have in common."""
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip(" #\ufeff")


def is_row_name(name: str) -> bool:
    """Whether a column of this name only tells the rows apart."""
    return bool(re.fullmatch(r"(.+ )?id|index|idx|unnamed: ?\d+(\.\d+)?", name_key(name)))


def has_few_values(cells: Sequence[str]) -> bool:
    """Whether cells could name classes, as opposed to being texts or measurements."""
    return 2 <= len(set(cells)) <= min(len(cells) / 2, 2 * len(cells) ** 0.5)


def extent(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return max((i for i, cell in enumerate(cells, 1) if cell), default=0)


@dataclass
class Table:
    """Strings, indexed by their line in the file. `names` is None if there is no header.

    The table has `width` columns. Further ones in `frame` hold what spilled out of some rows.
    """

    file: File
    separator: str | None
    names: list[str] | None
    frame: pd.DataFrame
    width: int

    def __len__(self) -> int:
        return len(self.frame)

    def column(self, index: int) -> list[str]:
        return self.frame[index].tolist()

    def rows(self, which: Any) -> "Table":
        """The table of some rows, chosen as from an array."""
        return replace(self, frame=self.frame.iloc[which])

    def title(self, index: int) -> str:
        """A column's name, or its number from 1 if it has none of its own."""
        name = self.names[index] if self.names and index < len(self.names) else ""
        return repr(name) if name and (self.names or []).count(name) == 1 else str(index + 1)

    def place(self, row: int, index: int | None = None) -> str:
        column = "" if index is None else f", column {self.title(index)}"
        return f"{self.file}, row {self.frame.index[row]}{column}"

    def note(self, rows: np.ndarray, index: int | None, what: str) -> None:
        """Tell the user of the `rows` that are true, if any is."""
        if rows.any():
            note(self.place(int(rows.argmax()), index), what, int(rows.sum()))

    def named(self, names: Collection[str]) -> list[int]:
        """The columns that have one of `names`."""
        keys = set(map(name_key, names))
        return [i for i, name in enumerate((self.names or [])[: self.width]) if name_key(name) in keys]

    def find(self, name: str, option: str) -> int:
        """The column that an option gives by name, or else by number from 1."""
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

    def spilled(self) -> np.ndarray:
        """Whether each row has something beyond the table's last column."""
        return (self.frame.iloc[:, self.width :] != "").to_numpy(bool).any(1)

    def too_wide(self, row: int) -> LonglagError:
        """The error for a row whose cells cannot be matched with the columns."""
        return LonglagError(
            f"{self.place(row)}, column {extent(self.frame.iloc[row].tolist())}: the table has only "
            f"{self.width} columns. Name that column in the header, or put quotes around a value that holds "
            f"{self.separator or ','!r}."
        )


def read_table(
    file: File, names: Collection[str], find_header: Callable[[Cells], Header], spaces: bool = False
) -> Table:
    """A table whose header `find_header` picks, and which may be just one column with one of `names`."""
    cells = read_cells(file, spaces)
    head, keys = cells.head(HEAD), set(map(name_key, names))
    naming = [row for row in head if keys & set(map(name_key, row))]
    if cells.separator and naming == head[:1] and len(head[0]) == 1:
        cells = read_cells(file, one_column=True)  # its commas belong to the values
    return table_of(file, cells, find_header)


def table_of(file: File, cells: Cells, find_header: Callable[[Cells], Header]) -> Table:
    """The table below the header."""
    header, start = (cells.names, 0) if cells.names or cells.frame.empty else find_header(cells)
    frame = cells.frame.iloc[start:]
    if header and start and (frame[0] == header[0]).any():  # files that were joined repeat their header
        frame = frame[(frame.iloc[:, : len(header)] != header).any(axis=1)]
    if frame.empty:
        raise LonglagError(f"{file} has no rows of data.")
    if start > (header is not None):
        note(
            f"{file}, row {frame.index[0]}",
            STARTS_HERE,
        )
    present = frame.notna().to_numpy()
    width = extent(header) if header else Counter(present.sum(1).tolist()).most_common(1)[0][0]
    frame = pd.DataFrame(np.where(present, frame.to_numpy(), ""), frame.index, dtype=object, copy=False)
    table = Table(file, cells.separator, header, frame, width)
    if len(table) > 1 and name_key(last := frame.iloc[-1, 0]).rstrip(":") in (
        "total",
        "totals",
        "grand total",
        "sum",
    ):
        raise LonglagError(
            f"{table.place(-1)}, column 1: {last!r} looks like a sum, not data. Remove the row."
        )
    return table
