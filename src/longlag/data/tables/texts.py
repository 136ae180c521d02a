"""Texts with labels, from tables or from a folder per class, and new texts without."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from longlag.data.examples import Example, Splits, checked_label, is_spreadsheet_error, label_key
from longlag.data.files import File, leave_out, list_files
from longlag.data.layout import class_files, split_files
from longlag.data.tables.table import SEPARATORS, TABLE_SUFFIXES, Table, name_key
from longlag.data.tables.text_columns import LABEL_NAMES, label_column, row_splits, text_column, text_table
from longlag.errors import LonglagError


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
    chosen = split_files([file for file in files if file.suffix] or files)
    tables = {split: text_table(file, text, label) for split, file in chosen.items()}
    if "test" in tables and _lacks_labels(tables["test"], tables["train"], text, label):
        leave_out([tables.pop("test").file], "it has no column of labels, so it is one for `longlag predict`")
    for named, table in tables.items():
        own = row_splits(table) if len(tables) == 1 else None
        for row, example in enumerate(_examples(table, text, label, labelled=True)):
            splits.setdefault(own[row] if own else named, []).append(example)
    return splits


def read_new_texts(
    path: Path,
    text: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    classes: Collection[str] = (),
    trained_column: str = "",
) -> list[Example]:
    """The rows of a table, the lines of a .txt file, or each whole .txt file in a folder.

    A table whose first row names `trained_column` has its texts there, unless `text` says otherwise.
    """
    files = list_files(path, (".txt",), encoding)
    if files[0].name != str(path):
        return [_document(file, "") for file in files]
    (file,) = files
    lines = [(number, line) for number, line in enumerate(file.text().split("\n"), 1) if line.strip()]
    if not lines:
        raise LonglagError(f"{file} is empty.")
    if file.suffix in (".csv", ".tsv", ".tab") or all("\t" in line.strip() for _, line in lines):
        if text is None and _is_named_in(lines[0][1], trained_column):
            text = trained_column
        table = text_table(file, text, label, classes)
        examples = list(_examples(table, text, label, labelled=False))
        found = {label_key(example.label) for example in examples} - {""}
        if classes and found and not (table.names or text or label or found & set(map(label_key, classes))):
            odd = next(example for example in examples if example.label)
            raise LonglagError(
                f"{odd.place}: {odd.label[:40]!r} is no class of this run, and may be a part of the text. "
                "Add a header that calls the texts 'text', or save one on each line of a .txt file."
            )
        return examples
    return [Example(line.strip(), "", f"{file}, row {number}") for number, line in lines]


def _is_named_in(line: str, column: str) -> bool:
    """A number is no name: pandas heads columns 0 and 1, and so may a row of data begin."""
    key, cells = name_key(column), re.split(f"[{SEPARATORS}]", line.replace('"', ""))
    return bool(key) and not key.isdecimal() and key in map(name_key, cells)


def _lacks_labels(test: Table, train: Table, text: str | None, label: str | None) -> bool:
    """Whether a test table has the training table's column of texts but not that of its labels."""
    if not (test.names and train.names):
        return False
    words = text_column(train, text)
    labels = [train.names[label_column(train, label, words, guess=True)], *LABEL_NAMES * (label is None)]
    return bool(test.named([train.names[words]])) and not test.named(labels)


def _document(file: File, label: str) -> Example:
    if text := file.text().strip():
        return Example(text, label, str(file))
    raise LonglagError(f"{file} is empty. Remove it.")


def _examples(table: Table, text: str | None, label: str | None, labelled: bool) -> Iterator[Example]:
    words = text_column(table, text if labelled or table.width > 1 else None)
    try:
        classes = label_column(table, label, words, guess=labelled or table.names is None)
    except LonglagError:
        if labelled:
            raise
        classes = None
    if classes is not None:
        _check_quotes(table, words, classes)
    column = table.names[words] if table.names else ""
    for row, (line, cells) in enumerate(table.rows):
        if not cells[words] or is_spreadsheet_error(cells[words]):
            raise LonglagError(
                f"{table.place(row, words)}: the text is missing. Fill it in or remove the row."
            )
        name = "" if classes is None else cells[classes]
        if labelled and classes is not None:
            name = checked_label(name, partial(table.place, row, classes))
        yield Example(cells[words], name, f"{table.file}, row {line}", column)


def _check_quotes(table: Table, words: int, classes: int) -> None:
    """Two stray quotes are valid CSV, but make one text of all the rows between them."""
    known, separator = set(map(label_key, table.column(classes))), table.separator or ""
    for row, (_, cells) in enumerate(table.rows):
        if "\n" in cells[words]:
            lines = [line.split(separator) for line in separator.join(cells).split("\n") if line]
            if all(len(line) == table.width and label_key(line[classes]) in known for line in lines):
                raise LonglagError(
                    f"{table.place(row, words)}: a quote joins {len(lines)} rows into one text. Remove it, "
                    "or save the file with another separator."
                )
