"""A table of texts, and which of its columns hold the text, the label and the split."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from longlag.data.examples import SPLIT_NAMES, label_key
from longlag.data.files import File
from longlag.data.notes import note
from longlag.data.tables.cells import cells_of
from longlag.data.tables.delimited import SAMPLE, find_separator
from longlag.data.tables.headers import above_texts
from longlag.data.tables.table import STARTS_HERE, Table, has_few_values, name_key, read_table
from longlag.errors import LonglagError
from longlag.task import Split

AFTER_LABEL = "after the label"
"""The name of the texts' column in a file whose lines are a label, a space and a text."""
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


def text_table(file: File, text: str | None, label: str | None, classes: Collection[str] = ()) -> Table:
    """A table of texts. The `classes` of a trained run help to tell a header from a row."""
    given = {name_key(name) for name in (text, label) if name}
    texts, labels = {*TEXT_NAMES, name_key(text or "text")}, {*LABEL_NAMES, name_key(label or "label")}
    header = partial(above_texts, file, texts, labels, given, set(map(label_key, classes)))
    table = read_table(file, texts, header)
    # Without a header, columns at the end that most rows leave empty are no columns.
    while not table.names and table.width > 2 and (table.frame[table.width - 1] == "").mean() > 0.5:
        table.width -= 1
    return table


def labels_before_texts(file: File, classes: Collection[str] = ()) -> Table | None:
    """The table of lines such as `1 a fine film` or fastText's `__label__good a fine film`, if it is one."""
    if file.suffix not in (".txt", ".label", ".train", ".valid", ".test", ""):
        return None
    content = file.text()
    lines = {number: line.strip() for number, line in enumerate(content.split("\n"), 1) if line.strip()}
    rows = [
        (number, [*line.removeprefix("__label__").split(None, 1), ""][:2]) for number, line in lines.items()
    ]
    firsts = [label_key(cells[0]) for _, cells in rows]
    fits = marked = content.lstrip().startswith("__label__")
    if classes:
        fits = set(firsts) <= set(map(label_key, classes))
    elif not marked:
        fits = has_few_values(firsts) and not has_labels_at_an_end(list(lines.values()))
    if not (fits and rows):
        return None
    for number, (_, text) in rows:
        if re.match("__label__", text):
            raise LonglagError(f"{file}, row {number} has several labels. A text can have only one class.")
    # A title, a header or a comment at the top does not start with a label.
    counts = Counter(first for first in firsts if not first.startswith("#"))
    above = 0 if classes or marked else next((i for i, first in enumerate(firsts) if counts[first] > 1), 0)
    if above:
        note(f"{file}, row {rows[above][0]}", STARTS_HERE)
    note(file, "the first word of each line is taken as its label")
    return Table(file, " ", ["label", AFTER_LABEL], cells_of(file, rows[above:], " ").frame, 2)


def has_labels_at_an_end(lines: list[str]) -> bool:
    """Whether lines of text are rather the rows of a table: all have a tab, or a short cell of few values."""
    separator = find_separator("\n".join(lines[:SAMPLE]), spaces=False)
    if separator in (None, "\t"):
        return bool(separator)
    ends = [[line.split(separator)[end].strip() for line in lines] for end in (0, -1)]
    return any(
        has_few_values(cells) and sum(" " in cell for cell in cells) < len(cells) / 4 for cells in ends
    )


def with_whole_texts(table: Table, words: int) -> Table:
    """The table with the texts put together again that a separator had spread over further columns."""
    spilled = table.spilled()
    if not spilled.any():
        return table
    if words != table.width - 1 or not table.separator:
        raise table.too_wide(int(spilled.argmax()))
    table.note(spilled, words, "a text that spills into further columns is joined again")
    texts = np.array(table.column(words), object)
    texts[spilled] = [
        f"{table.separator} ".join(filter(None, cells))
        for cells in table.frame.iloc[spilled, words:].to_numpy()
    ]
    frame = table.frame.iloc[:, : table.width].copy()
    frame[words] = texts
    return replace(table, frame=frame)


def _only(table: Table, names: tuple[str, ...], option: str) -> int | None:
    """The column with the first of `names`, or the only one with any."""
    found = table.named(names[:1]) or table.named(names)
    if len(found) > 1:
        raise table.ask(f"has several columns that could be the {names[0]}", option)
    return found[0] if found else None


def text_column(table: Table, name: str | None) -> int:
    if name is not None:
        return table.find(name, "text_column")
    if (found := _only(table, TEXT_NAMES, "text_column")) is not None:
        return found
    spaces = [
        sum(cell.count(" ") + len(cell) / 100 for cell in set(table.column(i))) for i in range(table.width)
    ]
    if sum(size > max(spaces) / 10 for size in spaces) > 1 and table.width > 2:
        place = f"{table.file}, column {table.title(spaces.index(max(spaces)))}"
        note(place, "the longest of several columns of text is read. For another, set task.text_column")
    return spaces.index(max(spaces))


def label_column(
    table: Table, name: str | None, words: int, guess: bool, classes: Collection[str] = ()
) -> int:
    if name is not None:
        return table.find(name, "label_column")
    if (found := _only(table, LABEL_NAMES, "label_column")) not in (None, words):
        return found or 0
    taken = (words, *_split_columns(table), *table.named(["is_valid"]))
    rest = [i for i in range(table.width) if i not in taken]
    rest = [i for i in rest if any(table.column(i))]
    known = set(map(label_key, classes))
    for is_like_labels in (
        lambda cells: set(map(label_key, cells)) <= known,
        lambda cells: len(set(cells)) < len(cells),
        has_few_values,
        lambda cells: all(len(cell.split()) <= 2 for cell in set(cells)),
    ):
        if len(rest) > 1:
            rest = [i for i in rest if is_like_labels(table.column(i))] or rest
    if len(rest) == 1 and guess:
        return rest[0]
    if table.width == 1:
        raise LonglagError(
            f"{table.file} has one column. It needs a text and a label in each row, or a file per class."
        )
    raise table.ask("does not show which column is the label", "label_column")


def shows_labels(table: Table, words: int) -> bool:
    """Whether a table has labels of its own: a column called so, or one with few values beside the text."""
    return bool(table.named(LABEL_NAMES)) or (table.width == 2 and has_few_values(table.column(1 - words)))


def _split_columns(table: Table) -> list[int]:
    """The column `split`, or one of any name beside the text and label that says only train, dev and test."""
    return table.named(["split"]) or [
        i
        for i in range(table.width)
        if table.width > 2
        and i not in table.named(LABEL_NAMES)
        and all(cell.lower() in SPLIT_NAMES for cell in table.column(i))
        and any(SPLIT_NAMES[cell.lower()] == "train" for cell in table.column(i))
    ]


def row_splits(table: Table) -> list[Split] | None:
    """Each row's split, if a column gives it."""
    for columns, meaning in ((_split_columns(table), SPLIT_NAMES), (table.named(["is_valid"]), IS_VALID)):
        for index in columns:
            cells = [label_key(cell) for cell in table.column(index)]
            for row, cell in enumerate(cells):
                if cell not in meaning:
                    raise LonglagError(
                        f"{table.place(row, index)}: {cell!r} is not one of {', '.join(meaning)}."
                    )
            return [meaning[cell] for cell in cells]
    return None
