"""A table in any format as one data frame of strings, so that all that follows is the same for each."""

import json
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Sequence
from datetime import datetime, time
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from longlag.data.files import File, check_size, leave_out
from longlag.data.notes import note
from longlag.data.tables.delimited import Row, find_separator, split_rows
from longlag.errors import LonglagError

DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")
JSON_LINES = (".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm")
TABLE_FORMATS = (DELIMITED[:4], (".parquet",), JSON_LINES, WORKBOOKS, DELIMITED[4:], (".json",))
"""In order of preference, where a folder has several."""
TABLE_SUFFIXES = sum(TABLE_FORMATS, ())


class Cells(NamedTuple):
    """The rows that are not empty, by their line in the file. A row shorter than others ends in None."""

    frame: pd.DataFrame
    separator: str | None = None
    names: list[str] | None = None
    """The columns' names, in a format that stores them apart from the rows."""

    def head(self, count: int) -> list[list[str]]:
        """The first rows as lists."""
        return [[cell for cell in row if cell is not None] for row in self.frame.iloc[:count].to_numpy()]


def in_one_format(files: Sequence[File], own: Sequence[str] = ()) -> list[File]:
    """The files of the preferred format. A folder's other tables are often copies of them, or metadata."""
    for suffixes in ((*own, *TABLE_FORMATS[0]), *TABLE_FORMATS[1:]):
        if any(file.suffix in suffixes and not file.is_note for file in files):
            leave_out([file for file in files if file.suffix not in suffixes], "it is in another format")
            return [file for file in files if file.suffix in suffixes]
    return list(files)


def read_cells(file: File, spaces: bool = False, one_column: bool = False) -> Cells:
    """A file's cells. In plain text, `spaces` may divide them, or with `one_column` nothing does."""
    if file.suffix == ".parquet" or file.suffix in WORKBOOKS:
        data = file.read()
        try:
            return _parquet(file, data) if file.suffix == ".parquet" else _workbook(file, data)
        except LonglagError:
            raise
        except Exception as error:  # neither library has one error for a damaged file
            raise LonglagError(f"{file} is not a whole {file.suffix} file: {error}") from None
    text = file.text()
    if is_json(file, text):
        return _json(file, text)
    separator = None if one_column else find_separator(text, spaces)
    return cells_of(file, split_rows(file, text, separator), separator)


def is_json(file: File, text: str) -> bool:
    return file.suffix in (*JSON_LINES, ".json") or bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text))


def cells_of(file: File, rows: Sequence[Row], separator: str | None) -> Cells:
    """The frame of some rows."""
    widths = [len(cells) for _, cells in rows]
    # Every row is padded to the widest, so one stray row could take more memory than all the data.
    if len(rows) * max(widths, default=0) > 2**24 + 50 * sum(widths):
        line, cells = rows[int(np.argmax(widths))]
        raise LonglagError(f"{file}, row {line} has {len(cells):,} cells, far more than the others. Mend it.")
    grid = np.full((len(rows), max(widths, default=0)), None)
    for padded, (_, cells) in zip(grid, rows, strict=True):
        padded[: len(cells)] = cells
    return Cells(pd.DataFrame(grid, [line for line, _ in rows], dtype=object, copy=False), separator)


def _parquet(file: File, data: bytes) -> Cells:
    import pyarrow.parquet

    meta = pyarrow.parquet.read_metadata(BytesIO(data))
    unpacked = sum(meta.row_group(i).total_byte_size for i in range(meta.num_row_groups))
    check_size(file, max(unpacked, 2 * meta.num_rows * meta.num_columns))
    frame = pd.read_parquet(BytesIO(data))
    if any(frame.index.names) or frame.index.dtype.kind == "M":
        frame = frame.reset_index(allow_duplicates=True)
    return _named(frame, range(1, len(frame) + 1))


def _workbook(file: File, data: bytes) -> Cells:
    check_size(file, sum(member.file_size for member in zipfile.ZipFile(BytesIO(data)).infolist()))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles that openpyxl drops
        sheets = pd.read_excel(BytesIO(data), None, header=None, dtype=object, na_filter=False)
    name = max(sheets, key=lambda name: sheets[name].size)
    if others := [other for other in sheets if other != name and sheets[other].size]:
        note(f"{file}, sheet {others[0]!r}", f"not read, as {name!r} is the largest sheet", len(others))
    return Cells(_strings(sheets[name], range(1, len(sheets[name]) + 1)))


def _json(file: File, text: str) -> Cells:
    """Records, one on each line or all in a list, or a mapping from names to columns."""
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    first = next(iter(lines.values()), "").strip()
    by_line = len(lines) > 1 and first.startswith("{") and (file.suffix in JSON_LINES or first.endswith("}"))
    records = []
    for number, line in lines.items() if by_line else [(1, text)]:
        try:
            records.append(json.loads(line, parse_float=str, parse_int=str))
        except json.JSONDecodeError as error:
            raise LonglagError(
                f"{file}, row {number + error.lineno - 1} is not valid JSON: {error.msg}."
            ) from None
        except RecursionError:
            raise LonglagError(f"{file}, row {number} is nested too deeply to be a table.") from None
    content = records if by_line else records[0]
    if isinstance(content, dict) and not any(isinstance(value, list | dict) for value in content.values()):
        content = [content]
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        check_size(file, 2 * len(content) * len({name for record in content for name in record}))
        frame = pd.json_normalize(content)
    elif isinstance(content, dict) and all(isinstance(column, list | dict) for column in content.values()):
        frame = pd.DataFrame({name: pd.Series(column, dtype=object) for name, column in content.items()})
    else:
        raise LonglagError(
            f'{file} is not a table. Save it as records, such as {{"text": "...", "label": 1}}.'
        )
    return _named(frame, list(lines) if by_line else range(1, len(frame) + 1))


def _named(frame: pd.DataFrame, lines: Sequence[int]) -> Cells:
    return Cells(_strings(frame, lines), None, [_string(name) for name in frame.columns])


def _strings(frame: pd.DataFrame, lines: Sequence[int]) -> pd.DataFrame:
    """Typed values as a CSV file would have them, without the empty rows."""
    columns = {
        i: [
            "" if absent else _string(value)
            for value, absent in zip(column.array, column.isna(), strict=True)
        ]
        for i, (_, column) in enumerate(frame.items())
    }
    strings = pd.DataFrame(columns, lines, dtype=object)
    return strings if len(columns) == 1 else strings[(strings != "").any(axis=1)]


def _string(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):  # a text as its tokens, or a name in several levels
        return " ".join(map(_string, value)).strip()
    if isinstance(value, datetime) and not value.tzinfo and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bytes):
        value = value.decode()
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()
