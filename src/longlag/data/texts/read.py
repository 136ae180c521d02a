"""Texts with labels, from tables or from a folder or file for each class, and new texts without."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from longlag.data.examples import Example, Splits, has_label, is_spreadsheet_error, label_key, with_labels
from longlag.data.files import File, leave_out, list_files
from longlag.data.layout import class_files, classes_by_name, split_files
from longlag.data.notes import gathering_notes, note
from longlag.data.tables.cells import TABLE_SUFFIXES, in_one_format
from longlag.data.tables.delimited import SEPARATORS
from longlag.data.tables.table import Table, has_few_values, name_key
from longlag.data.texts.columns import (
    AFTER_LABEL,
    LABEL_NAMES,
    has_labels_at_an_end,
    label_column,
    labels_before_texts,
    row_splits,
    shows_labels,
    text_column,
    text_table,
    with_whole_texts,
)
from longlag.errors import LonglagError

LINES = (".txt", "", ".pos", ".neg")
"""The files that may hold a text on each line."""


@gathering_notes()
def read_texts(
    path: Path, text: str | None = None, label: str | None = None, encoding: str | None = None
) -> Splits:
    """Labelled texts. `text` and `label` give a table's columns by name or number, if they are not plain."""
    files = list_files(path, (*TABLE_SUFFIXES, *LINES), encoding)
    documents = [file for file in files if file.suffix in (".txt", "")]
    folders = Counter(file.parts[:-1] for file in documents if len(file.parts) > 1)
    data = [file for file in files if not file.is_note] or files
    if label is None and (splits := _file_for_each_class(data, text)):
        return splits
    if len(folders) > 1 and max(folders.values()) > 1:
        leave_out(
            [file for file in files if file.suffix not in (".txt", "")], "a class's texts are .txt files"
        )
        return _folder_for_each_class(documents)
    chosen = split_files(in_one_format([file for file in files if file.suffix] or files))
    tables = {
        split: (not (text or label) and labels_before_texts(file)) or text_table(file, text, label)
        for split, file in chosen.items()
    }
    if "test" in tables and _lacks_labels(tables["test"], tables["train"], text, label):
        leave_out([tables.pop("test").file], "it has no column of labels, so it is one for `longlag predict`")
    splits = {}
    for named, table in tables.items():
        examples = _examples(table, text, label, labelled=True)
        own = (row_splits(table) if len(tables) == 1 else None) or [named] * len(table)
        homes = {example.place: split for example, split in zip(examples, own, strict=True)}
        for example in with_labels(_with_texts(examples, table.file)):
            splits.setdefault(homes[example.place], []).append(example)
    return splits


@gathering_notes()
def read_new_texts(
    path: Path,
    text: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    classes: Collection[str] = (),
    trained_column: str = "",
) -> list[Example]:
    """The rows of a table, the lines of a .txt file, or each whole .txt file in a folder.

    A table whose header names `trained_column` has its texts there, unless `text` says otherwise.
    """
    files = list_files(path, (".txt",), encoding)
    if files[0].name != str(path):
        return _with_texts([Example(file.text().strip(), "", str(file)) for file in files], path)
    (file,) = files
    table = labels_before_texts(file, classes) if trained_column == AFTER_LABEL else None
    if table is None and file.suffix not in set(TABLE_SUFFIXES) - {".txt", ".dat", ".data"}:
        lines = list(_lines(file, ""))
        if not all("\t" in line.value for line in lines) or not lines:
            return _with_texts(lines, file)
    if table is None:
        table = text_table(file, text, label, classes)
        # A number is no name: pandas heads columns 0 and 1, and so may a row of data begin.
        key = name_key(trained_column)
        first = re.split(f"[{SEPARATORS}]", ",".join(table.names or table.frame.iloc[0]))
        if text is None and key and not key.isdecimal() and key in map(name_key, first):
            table, text = text_table(file, trained_column, label, classes), trained_column
    examples = _with_texts(_examples(table, text, label, labelled=False, classes=classes), file)
    found = {label_key(example.label) for example in examples} - {""}
    if classes and found and not (table.names or text or label or found & set(map(label_key, classes))):
        odd = next(example for example in examples if example.label)
        raise LonglagError(
            f"{odd.place}: {odd.label[:40]!r} is no class of this run, and may be a part of the text. "
            "Add a header that calls the texts 'text', or save one on each line of a .txt file."
        )
    known = set(map(label_key, classes))
    return [
        e if has_label(e.label) or label_key(e.label) in known else e._replace(label="") for e in examples
    ]


def _folder_for_each_class(documents: Sequence[File]) -> Splits:
    leave_out(
        [file for file in documents if "unsup" in file.parts[:-1]],
        "the folder unsup holds texts without a label",
    )
    splits: Splits = {}
    for split, name, file in class_files([file for file in documents if "unsup" not in file.parts[:-1]]):
        splits.setdefault(split, []).append(Example(file.text().strip(), name, str(file)))
    return {split: _with_texts(examples, f"The {split} split") for split, examples in splits.items()}


def _file_for_each_class(files: Sequence[File], text: str | None) -> Splits:
    """The texts of files named after their class, or nothing if they are not, or have labels of their own."""
    splits: Splits = {}
    named = classes_by_name(files)
    for split, name, file in named:
        if file.suffix in LINES:
            examples = list(_lines(file, name))
            if has_labels_at_an_end([example.value for example in examples]):
                return {}
        else:
            table = text_table(file, text, None)
            words = text_column(table, text)
            if shows_labels(table, words) or (table.width > 1 and not table.names):
                return {}
            examples = [e._replace(label=name) for e in _examples(table, text, None, labelled=False)]
        splits.setdefault(split, []).extend(_with_texts(examples, file))
    if not has_few_values([example.label for example in splits.get("train", [])]):
        return {}
    note(named[0][2], "the file's name is taken as the class of its texts", len(named))
    return splits


def _lines(file: File, label: str) -> Iterator[Example]:
    for number, line in enumerate(file.text().split("\n"), 1):
        if line.strip():
            yield Example(line.strip(), label, f"{file}, row {number}")


def _with_texts(examples: list[Example], source: object) -> list[Example]:
    kept: list[Example] = []
    empty: list[Example] = []
    for example in examples:
        (kept if example.value and not is_spreadsheet_error(example.value) else empty).append(example)
    if not kept:
        raise LonglagError(f"{source} is empty: it holds no text.")
    if empty:
        note(empty[0].place, "an empty text is passed over", len(empty))
    return kept


def _lacks_labels(test: Table, train: Table, text: str | None, label: str | None) -> bool:
    """Whether a test table has the training table's column of texts, but no labels."""
    if not (test.names and train.names):
        return False
    words = text_column(train, text)
    names = [train.names[label_column(train, label, words, guess=True)], *LABEL_NAMES * (label is None)]
    labels = {cell for i in test.named(names) for cell in test.column(i)}
    if not any("-1" in train.column(i) for i in train.named(names)):
        labels.discard("-1")  # how GLUE hides its test labels
    return bool(test.named([train.names[words]])) and not any(map(has_label, labels))


def _examples(
    table: Table, text: str | None, label: str | None, labelled: bool, classes: Collection[str] = ()
) -> list[Example]:
    """One for each row."""
    words = text_column(table, text if labelled or table.width > 1 else None)
    table, labels = with_whole_texts(table, words), [""] * len(table)
    try:
        at = label_column(table, label, words, labelled or table.names is None, classes)
    except LonglagError:
        if labelled:
            raise
    else:
        _check_quotes(table, words, at)
        labels = table.column(at)
    column = table.names[words] if table.names else ""
    rows = zip(table.column(words), labels, table.frame.index.tolist(), strict=True)
    return [Example(value, name, f"{table.file}, row {line}", column) for value, name, line in rows]


def _check_quotes(table: Table, words: int, classes: int) -> None:
    """Two stray quotes are valid CSV, but make one text of all the rows between them."""
    known, separator = set(map(label_key, table.column(classes))), table.separator
    for row, cells in enumerate(table.frame.iloc[:, : table.width].to_numpy()):
        if separator and "\n" in cells[words]:
            lines = [line.split(separator) for line in separator.join(cells).split("\n") if line]
            if all(len(line) == table.width and label_key(line[classes]) in known for line in lines):
                raise LonglagError(
                    f"{table.place(row, words)}: a quote joins {len(lines)} rows into one text. Remove it, "
                    "or save the file with another separator."
                )
