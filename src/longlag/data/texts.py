"""Texts with labels, from tables or from a folder per class, and new texts without."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from longlag.data.examples import SPLIT_NAMES, Example, Splits, checked_label, label_key
from longlag.data.files import File, list_files
from longlag.data.layout import class_files, leave_out, split_files
from longlag.data.numbers import is_number
from longlag.data.table import HEAD, TABLE_SUFFIXES, Table, name_key, read_table
from longlag.errors import LonglagError
from longlag.task import Split

log = logging.getLogger(__name__)

TEXT_NAMES = (
    "text",
    "sentence",
    "review",
    "tweet",
    "message",
    "comment",
    "content",
    "body",
    "document",
    "phrase",
)
LABEL_NAMES = ("label", "class", "sentiment", "category", "target", "polarity", "topic", "intent", "y")
IS_VALID: dict[str, Split] = {
    "true": "val",
    "1": "val",
    "yes": "val",
    "false": "train",
    "0": "train",
    "no": "train",
}


def read_texts(
    path: Path, text: str | None = None, label: str | None = None, encoding: str | None = None
) -> Splits:
    """Labelled texts. `text` and `label` give a table's columns by name or number, if they are not plain."""
    files = list_files(path, (*TABLE_SUFFIXES, ""), encoding)
    documents = [file for file in files if file.suffix in (".txt", "")]
    splits: Splits = {}
    folders = Counter(file.parts[:-1] for file in documents if len(file.parts) > 1)
    if len(folders) > 1 and max(folders.values()) > 1:
        leave_out(
            [file for file in files if file.suffix not in (".txt", "")], "a class's texts are .txt files"
        )
        unlabelled = [file for file in documents if "unsup" in file.parts[:-1]]
        leave_out(unlabelled, "the folder unsup holds texts without a label")
        for split, name, file in class_files([file for file in documents if "unsup" not in file.parts[:-1]]):
            splits.setdefault(split, []).append(_document(file, name))
        return splits
    tables = split_files([file for file in files if file.suffix] or files)
    for named, file in tables.items():
        table = _table(file, text, label)
        own = _splits(table) if len(tables) == 1 else None
        for row, example in enumerate(_examples(table, text, label, labelled=True)):
            splits.setdefault(own[row] if own else named, []).append(example)
    return splits


def read_new_texts(
    path: Path, text: str | None = None, label: str | None = None, encoding: str | None = None
) -> list[Example]:
    """The rows of a table, the lines of a .txt file, or each whole .txt file in a folder."""
    files = list_files(path, (".txt",), encoding)
    if files[0].name != str(path):
        return [_document(file, "") for file in files]
    (file,) = files
    lines = [(number, line) for number, line in enumerate(file.text().split("\n"), 1) if line.strip()]
    if not lines:
        raise LonglagError(f"{file} is empty.")
    if file.suffix in (".csv", ".tsv", ".tab") or all("\t" in line.strip() for _, line in lines):
        return list(_examples(_table(file, text, label), text, label, labelled=False))
    return [Example(line.strip(), "", f"{file}, row {number}") for number, line in lines]


def _table(file: File, text: str | None, label: str | None) -> Table:
    return read_table(file, [text or "text", *TEXT_NAMES], partial(_header, text, label))


def _document(file: File, label: str) -> Example:
    if text := file.text().strip():
        return Example(text, label, str(file))
    raise LonglagError(f"{file} is empty. Remove it.")


def _examples(table: Table, text: str | None, label: str | None, labelled: bool) -> Iterator[Example]:
    words = _text_column(table, text if labelled or table.width > 1 else None)
    try:
        classes = _label_column(table, label, words, guess=labelled or table.names is None)
    except LonglagError:
        if labelled:
            raise
        classes = None
    for row, (line, cells) in enumerate(table.rows):
        if not cells[words]:
            raise LonglagError(
                f"{table.place(row, words)}: the text is missing. Fill it in or remove the row."
            )
        name = "" if classes is None else cells[classes]
        if labelled and classes is not None:
            name = checked_label(name, partial(table.place, row, classes))
        yield Example(cells[words], name, f"{table.file}, row {line}")


def _header(text: str | None, label: str | None, rows: list[list[str]]) -> int | None:
    """The first row that names both columns, or else the first full row if it reads like names."""
    texts, labels = {*TEXT_NAMES, name_key(text or "text")}, {*LABEL_NAMES, name_key(label or "label")}
    given = {name_key(name) for name in (text, label) if name}
    keys = [{key for key in map(name_key, cells) if not key.isdecimal()} for cells in rows[:HEAD]]
    filled = [sum(map(bool, cells)) for cells in rows[:HEAD]]
    if max(filled, default=0) <= 1:
        return 0 if keys and keys[0] & texts else None
    for i, row in enumerate(keys):
        if (row & texts and row & labels) or (row & given and filled[i] > 1):
            return i
    first = next(i for i, count in enumerate(filled) if count > 1)
    # A first row of data would share its label with another row, or have a number or a sentence in it.
    below = {cell.casefold() for cells in rows[first + 1 :] for cell in cells if len(cell) < 50}
    cells = [cell for cell in rows[first] if cell]
    if any(len(cell.split()) > 3 or is_number(cell) or cell.casefold() in below for cell in cells):
        return None
    if not keys[first] & (texts | labels):
        if len(rows) - first <= 10:
            return None
        log.warning("Taking %s as the names of the columns. If it is data, put a header above it.", cells)
    return first


def _only(table: Table, names: tuple[str, ...], option: str) -> int | None:
    """The column with the first of `names`, or the only one with any."""
    found = table.named(names[:1]) or table.named(names)
    if len(found) > 1:
        raise table.ask(f"has several columns that could be the {names[0]}", option)
    return found[0] if found else None


def _text_column(table: Table, name: str | None) -> int:
    if name is not None:
        return table.find(name, "text_column")
    if (found := _only(table, TEXT_NAMES, "text_column")) is not None:
        return found
    spaces = [
        sum(cell.count(" ") + len(cell) / 100 for cell in set(table.column(i))) for i in range(table.width)
    ]
    if sum(size > max(spaces) / 10 for size in spaces) > 1 and table.width > 2:
        raise table.ask("has several columns of text", "text_column")
    return spaces.index(max(spaces))


def _label_column(table: Table, name: str | None, words: int, guess: bool) -> int:
    if name is not None:
        return table.find(name, "label_column")
    if (found := _only(table, LABEL_NAMES, "label_column")) not in (None, words):
        return found or 0
    rest = [i for i in range(table.width) if i not in (words, *table.named(["split", "is_valid"]))]
    rest = [i for i in rest if any(table.column(i))]
    if len(rest) > 1:
        rest = [i for i in rest if len(set(table.column(i))) < len(table.rows)]
    if len(rest) == 1 and guess:
        return rest[0]
    if table.width == 1:
        raise LonglagError(
            f"{table.file} has one column. It needs a text and a label, divided by a tab or comma."
        )
    raise table.ask("does not show which column is the label", "label_column")


def _splits(table: Table) -> list[Split] | None:
    """Each row's split, if a column `split` or `is_valid` gives it."""
    for title, meaning in (("split", SPLIT_NAMES), ("is_valid", IS_VALID)):
        for index in table.named([title]):
            cells = [label_key(cell) for cell in table.column(index)]
            for row, cell in enumerate(cells):
                if cell not in meaning:
                    raise LonglagError(
                        f"{table.place(row, index)}: {cell!r} is not one of {', '.join(meaning)}."
                    )
            return [meaning[cell] for cell in cells]
    return None
