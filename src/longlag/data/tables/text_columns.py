"""Which row of a table of texts is its header, and which columns hold the text, the label and the split."""

import logging
from collections.abc import Collection
from functools import partial

from longlag.data.examples import SPLIT_NAMES, label_key
from longlag.data.files import File
from longlag.data.tables.numbers import MISSING, is_number
from longlag.data.tables.table import HEAD, Table, is_numbering, name_key, read_table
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


def text_table(file: File, text: str | None, label: str | None, classes: Collection[str] = ()) -> Table:
    """A table of texts. The `classes` of a trained run help to tell a header from a row."""
    header = partial(_header, file, text, label, set(map(label_key, classes)))
    return read_table(file, [text or "text", *TEXT_NAMES], header)


def _header(
    file: File, text: str | None, label: str | None, classes: set[str], rows: list[list[str]]
) -> int | None:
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
    if is_numbering(rows[first]):
        return first
    # A first row of data would share its label with another row, or have a number or a sentence in it.
    below = {cell.casefold() for cells in rows[first + 1 :] for cell in cells if len(cell) < 50}
    cells = [cell for cell in rows[first] if cell]
    if any(len(cell.split()) > 3 or is_number(cell) or cell.casefold() in below for cell in cells):
        return None
    if not keys[first] & (texts | labels):
        if len(rows) - first <= 10 and not _unlike(rows[first], rows[first + 1 :], classes):
            return None
        log.warning(
            "%s: taking %s as the names of the columns. If it is data, put a header above it.", file, cells
        )
    return first


def _unlike(top: list[str], below: list[list[str]], classes: set[str]) -> bool:
    """Whether some column holds only numbers or known classes, but for its cell in the row `top`."""
    return any(
        label_key(name) not in classes | MISSING
        and all(is_number(cell) or label_key(cell) in classes for cell in column)
        for name, column in zip(top, zip(*below, strict=False), strict=False)
    )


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
        raise table.ask("has several columns of text", "text_column")
    return spaces.index(max(spaces))


def label_column(table: Table, name: str | None, words: int, guess: bool) -> int:
    if name is not None:
        return table.find(name, "label_column")
    if (found := _only(table, LABEL_NAMES, "label_column")) not in (None, words):
        return found or 0
    taken = (words, *_split_columns(table), *table.named(["is_valid"]))
    rest = [i for i in range(table.width) if i not in taken]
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


def _split_columns(table: Table) -> list[int]:
    """The column `split`, or one of any name beside the text and label that says only train, dev and test."""
    return table.named(["split"]) or [
        i
        for i in range(table.width)
        if table.width > 2
        and i not in table.named(LABEL_NAMES)
        and all(cells[i].lower() in SPLIT_NAMES for _, cells in table.rows)
        and any(SPLIT_NAMES[cells[i].lower()] == "train" for _, cells in table.rows)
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
