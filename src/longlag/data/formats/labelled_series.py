"""Labelled series in the formats of the UCR and UEA archives. A series is `[time, channels]`."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from longlag.data.examples import Example, Splits, label_key, with_labels
from longlag.data.files import File, list_files
from longlag.data.layout import split_files, with_test_file
from longlag.data.notes import gathering_notes, note
from longlag.data.tables.cells import DELIMITED, TABLE_SUFFIXES, in_one_format
from longlag.data.tables.headers import is_numbering, numeric_table
from longlag.data.tables.numbers import Decimal, fill_from_past, is_number, parse_numbers
from longlag.data.tables.table import extent, is_row_name, name_key
from longlag.errors import LonglagError

LABELS = {"label", "class", "target", "category"}
TIMES = ("time", "timestamp", "date", "datetime", "step", "time step", "timestep", "t", "frame")
ARCHIVE_FORMATS = (".ts", ".arff")
FORMATS = (*ARCHIVE_FORMATS, ".tsv", *TABLE_SUFFIXES)
Case = tuple[int, list[list[str]], str]
"""A line's number, the cells of each channel, and the label."""


@gathering_notes()
def read_series_set(path: Path, decimal: Decimal | None = None, missing: Sequence[str] = ()) -> Splits:
    """The series in a folder's TRAIN and TEST files, or in one file. `missing` are further marks of gaps."""
    files = [file for one in with_test_file(path) for file in list_files(one, FORMATS)]
    # The archive repeats each channel of a set in a file of its own.
    files = [file for file in files if not re.search(r"Dimension\d+_", file.stem)] or files
    chosen = split_files(in_one_format(files, ARCHIVE_FORMATS), FORMATS)
    return {split: with_labels(_read(file, decimal, missing, True)) for split, file in chosen.items()}


@gathering_notes()
def read_new_series(
    path: Path, decimal: Decimal | None = None, missing: Sequence[str] = (), classes: Collection[str] = ()
) -> list[Example]:
    """The series in each file at `path`, with or without labels from among `classes`."""
    known, files = set(map(label_key, classes)), in_one_format(list_files(path, FORMATS), ARCHIVE_FORMATS)
    return [example for file in files for example in _read(file, decimal, missing, False, known)]


def _read(
    file: File, decimal: Decimal | None, missing: Sequence[str], labelled: bool, known: Collection[str] = ()
) -> list[Example]:
    text = "" if file.suffix in TABLE_SUFFIXES and file.suffix not in DELIMITED else file.text()
    separator: str | None = ","
    columns: list[int] = []
    if start := re.search(r"^[ \t]*@data[ \t]*$", text, re.IGNORECASE | re.MULTILINE):
        cases, decimal = list(_after_data(file, text, start.end())), "point"
    elif file.suffix in ARCHIVE_FORMATS:
        raise LonglagError(f"{file} has no line @data.")
    else:
        separator, cases, columns = _in_table(file, labelled, known)
    if not cases:
        raise LonglagError(f"{file} holds no series.")
    for line, channels, _ in cases:
        if len(channels) != len(cases[0][1]):
            raise LonglagError(f"{file}, row {line}: {len(channels)} channels, but {len(cases[0][1])} above.")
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
    numbers = np.split(parse_numbers(flat, place, decimal, separator, missing), ends[:-1])
    examples = []
    for (line, channels, label), values in zip(cases, numbers, strict=True):
        steps = _without_gaps(values.reshape(len(channels), -1).T, f"{file}, row {line}")
        if len(steps):
            examples.append(Example(np.ascontiguousarray(steps), label, f"{file}, row {line}"))
    if not examples:
        raise LonglagError(f"{file} holds no series with values.")
    return examples


def _without_gaps(steps: np.ndarray, place: str) -> np.ndarray:
    """A series with its gaps filled. Those at its end are padding, and those at its start have no past."""
    if len(steps) and not np.isnan(steps).any():
        return steps
    steps = steps[: np.flatnonzero(~np.isnan(steps).all(1)).max(initial=-1) + 1]
    filled = fill_from_past(steps)
    filled = filled[~np.isnan(filled).any(1)]
    if not len(filled):
        note(place, "a series without values is passed over")
    elif gaps := int(np.isnan(steps).sum()):
        note(place, "a missing value is filled from the past, or left out at the start of a series", gaps)
    return filled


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


def _in_table(file: File, labelled: bool, known: Collection[str]) -> tuple[str | None, list[Case], list[int]]:
    """The separator, cases and columns of values of a table. Without a header, the label comes first."""
    table = numeric_table(file, LABELS)
    label: int | None = 0
    other: set[int] = set()
    if table.names:
        if table.named(LABELS):
            known = ()  # a column that is called the label is one, whatever it holds
        label, other = _columns(str(file), table.names, labelled)
    columns = [i for i in table.frame if i != label and i not in other]
    if labelled and (times := [i for i in table.named(TIMES) if i in columns]):
        raise LonglagError(
            f"{file}, column {table.title(times[0])}: the table seems to have a row for each step. Give each "
            "series one row, without that column, or use the .ts format for several channels."
        )
    labels = [""] * len(table) if label is None else table.column(label)
    for row, key in enumerate(map(label_key, labels)):
        if is_number(key) and (not key.lstrip("-").isdecimal() or (known and key not in known)):
            raise LonglagError(
                f"{table.place(row, label)}: {labels[row]!r} is a value, not a class. "
                "Put the class first, or add a header that calls it 'label'. New series without a class "
                "need a header such as t1, t2, t3."
            )
    rows = zip(table.frame.index, table.frame[columns].to_numpy().tolist(), labels, strict=True)
    return table.separator, [(line, [cells[: extent(cells)]], name) for line, cells, name in rows], columns


def _columns(place: str, names: list[str], labelled: bool) -> tuple[int | None, set[int]]:
    """The column of the label under a header, and those that are no steps either."""
    other = {i for i, name in enumerate(names) if is_row_name(name) or not (name or i)}
    rest = [i for i, name in enumerate(names) if name and i not in other]
    if is_numbering(names) and not LABELS & set(map(name_key, names)):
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
        note(place, f"not reading {', '.join(repr(names[i]) for i in notes)} as steps")
        other.update(notes)
    steps = [re.fullmatch(r"\D*(\d+)", names[i]) for i in rest if i not in plain]
    if numbered and all(steps) and (order := [int(step[1]) for step in steps if step]) != sorted(order):
        note(place, "the steps are read from left to right, though their numbers are in another order")
    return labels[0] if labels else None, other
