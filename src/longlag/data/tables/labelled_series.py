"""Labelled series in the formats of the UCR and UEA archives. A series is `[time, channels]`."""

import logging
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from longlag.data.examples import Example, Splits, checked_label, label_key
from longlag.data.files import File, list_files
from longlag.data.layout import split_files, with_test_file
from longlag.data.tables.numbers import MISSING, Decimal, is_number, parse_numbers
from longlag.data.tables.table import HEAD, SEPARATORS, is_numbering, is_row_name, name_key, read_rows
from longlag.errors import LonglagError

log = logging.getLogger(__name__)

LABELS = {"label", "class", "target", "category"}
FORMATS = (".ts", ".arff", ".tsv", ".csv", ".txt")
Case = tuple[int, list[list[str]], str | None]
"""A line's number, the cells of each channel, and the label."""


def read_series_set(path: Path, decimal: Decimal | None = None) -> Splits:
    """The series in a folder's TRAIN and TEST files, or in one file."""
    files = [file for one in with_test_file(path) for file in list_files(one, FORMATS)]
    # The archive repeats each channel of a set in a file of its own.
    files = [file for file in files if not re.search(r"Dimension\d+_", file.stem)] or files
    return {split: _read(file, decimal, True) for split, file in split_files(files, FORMATS).items()}


def read_new_series(
    path: Path, decimal: Decimal | None = None, classes: Collection[str] = ()
) -> list[Example]:
    """The series in each file at `path`, with or without labels from among `classes`."""
    known = set(map(label_key, classes))
    return [example for file in list_files(path, FORMATS) for example in _read(file, decimal, False, known)]


def _read(file: File, decimal: Decimal | None, labelled: bool, known: Collection[str] = ()) -> list[Example]:
    text = file.text()
    separator: str | None = ","
    columns: list[int] = []
    if start := re.search(r"^[ \t]*@data[ \t]*$", text, re.IGNORECASE | re.MULTILINE):
        cases, decimal = list(_after_data(file, text, start.end())), "point"
    elif file.suffix in (".ts", ".arff"):
        raise LonglagError(f"{file} has no line @data.")
    else:
        separator, cases, columns = _in_table(file, text, labelled, known)
    if not cases:
        raise LonglagError(f"{file} holds no series.")
    for line, channels, _ in cases:
        # The archives fill short series up with missing values, except in .ts, whose rows may differ.
        for cells in channels if file.suffix != ".ts" else []:
            while cells and cells[-1].strip().casefold() in MISSING:
                cells.pop()
        if len(channels) != len(cases[0][1]):
            raise LonglagError(f"{file}, row {line}: {len(channels)} channels, but {len(cases[0][1])} above.")
        if not any(channels):
            raise LonglagError(f"{file}, row {line} has no values.")
        if len(sizes := {len(cells) for cells in channels}) > 1:
            raise LonglagError(f"{file}, row {line}: each channel needs as many values, got {sorted(sizes)}.")
    ends = list(accumulate(len(channels) * len(channels[0]) for _, channels, _ in cases))

    def place(index: int) -> str:
        case = int(np.searchsorted(ends, index, "right"))
        line, channels, _ = cases[case]
        channel, step = divmod(index - (ends[case - 1] if case else 0), len(channels[0]))
        column = 1 + (columns[step] if columns else step)
        return f"{file}, row {line}{f', channel {channel + 1}' * (len(channels) > 1)}, column {column}"

    flat = [cell for _, channels, _ in cases for cells in channels for cell in cells]
    examples = []
    for (line, channels, label), values in zip(
        cases, np.split(parse_numbers(flat, place, decimal, separator), ends[:-1]), strict=True
    ):
        where = f"{file}, row {line}"
        label = checked_label(label or "", partial(str, where)) if labelled else label or ""
        examples.append(Example(np.ascontiguousarray(values.reshape(len(channels), -1).T), label, where))
    return examples


def _after_data(file: File, text: str, start: int) -> Iterator[Case]:
    """The cases of a .ts or ARFF file. Both put the label last."""
    head = text[:start].lower()
    if re.search(r"^\s*@(timestamps|targetlabel)\s+true", head, re.MULTILINE):
        raise LonglagError(
            f"{file} has time stamps or numeric targets. Only classes of plain series are read."
        )
    arff = re.search(r"^\s*@attribute", head, re.MULTILINE)
    labelled = not re.search(r"^\s*@classlabel\s+false", head, re.MULTILINE)
    declared = re.search(r"@classlabel\s+true(.*)", text[:start], re.IGNORECASE)
    classes = declared[1].split() if declared else []
    if len(set(map(str.casefold, classes))) < len(set(classes)):
        raise LonglagError(f"{file} declares classes that differ only in case. Rename one of each such pair.")
    for number, line in enumerate(text[start:].split("\n"), head.count("\n") + 1):
        line = line.strip()
        if line and not line.startswith(("#", "%")):
            values, mark, label = line.rpartition("," if arff else ":") if labelled else (line, ":", "")
            if not mark:
                raise LonglagError(f"{file}, row {number}: the label is missing. Is the file cut short?")
            channels = values.strip(" '\"").split("\\n" if arff else ":")
            yield number, [channel.split(",") for channel in channels], label.strip(" \t'\"")


def _in_table(
    file: File, text: str, labelled: bool, known: Collection[str]
) -> tuple[str | None, list[Case], list[int]]:
    """The separator, cases and columns of values of a table. Without a header, the label comes first."""
    separator, rows = read_rows(file, text, SEPARATORS + " ")
    named = (
        i + 1
        for i, (_, cells) in enumerate(rows[:HEAD])
        if LABELS & set(map(name_key, cells)) or (i == 0 and len(cells) > 3 and is_numbering(cells))
    )
    numeric = (i for i, (_, cells) in enumerate(rows) if any(cells[1:]) and any(map(is_number, cells)))
    first = next(named, 0) or next(numeric, 0)
    if not rows[first:]:
        return separator, [], []
    label: int | None = 0
    other: set[int] = set()
    if first:
        line, names = rows[first - 1]
        log.warning("%s: taking what stands above row %d as a title or header.", file, line + 1)
        full = 1 + sum(map(bool, names[1:])) >= sum(map(bool, rows[first][1]))
        if stated := LABELS & set(map(name_key, names)):
            known = ()  # a column that is called the label is one, whatever it holds
        if full or stated:
            label, other = _columns(f"{file}, row {line}", names, labelled)
    columns = [i for i in range(max(len(cells) for _, cells in rows)) if i != label and i not in other]
    cases: list[Case] = []
    for line, cells in rows[first:]:
        name = cells[label] if label is not None and label < len(cells) else None
        key = label_key(name or "")
        if is_number(key) and (not key.lstrip("-").isdecimal() or (known and key not in known)):
            raise LonglagError(
                f"{file}, row {line}, column {(label or 0) + 1}: {name!r} is a value, not a class. "
                "Put the class first, or add a header that calls it 'label'. New series without a class "
                "need a header such as t1, t2, t3."
            )
        cases.append((line, [[cell for i, cell in enumerate(cells) if i != label and i not in other]], name))
    return separator, cases, columns


def _columns(place: str, names: list[str], labelled: bool) -> tuple[int | None, set[int]]:
    """The column of the label under a header, and those that are no steps either."""
    other = {i for i, name in enumerate(names) if is_row_name(name) or not (name or i)}
    rest = [i for i, name in enumerate(names) if name and i not in other]
    if is_numbering(names):
        return rest[0], other
    # Steps are numbered, as in t1, t2, t3, and a label or a subject is not.
    plain = [i for i in rest if not re.search(r"\d", names[i])]
    numbered = len(rest) - len(plain) >= max(len(plain), 2)
    known = [i for i in rest if name_key(names[i]) in LABELS]
    labels = (
        [i for i in known if name_key(names[i]) == "label"] or known or (plain if numbered else plain[:1])
    )
    if labelled and len(labels) != 1:
        raise LonglagError(f"{place}: the header does not show the class. Call one column 'label'.")
    if numbered and (notes := [i for i in plain if i not in labels[:1]]):
        log.warning("%s: not reading %s as steps.", place, ", ".join(repr(names[i]) for i in notes))
        other.update(notes)
    return labels[0] if labels else None, other
