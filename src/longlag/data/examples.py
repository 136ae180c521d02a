"""Examples as readers give them, and their division into training, validation and test."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from longlag.data.notes import note
from longlag.errors import LonglagError
from longlag.task import SPLITS, Split

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(["train", "training", "traindata"], "train"),
    **dict.fromkeys(["val", "dev", "valid", "validation", "validdata"], "val"),
    **dict.fromkeys(["test", "testing", "testdata", "t10k"], "test"),
}
MISSING = {"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"}
"""What stands for a missing label or value, in lower case."""
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--", "\u200b\ufeff\u00ad")


class Example(NamedTuple):
    """One sequence as it was read."""

    value: Any
    """A text, or an array whose first axis is time."""
    label: str
    """Empty if there is none."""
    place: str
    """The file and row, for messages."""
    column: str = ""
    """The name of the column that held the value, if it came from a table with a header."""

    def digest(self) -> bytes:
        """A hash of the value, whatever the typography of a text or the memory layout of an array."""
        if isinstance(self.value, str):
            return hashlib.sha256(plain(self.value).encode()).digest()
        return hashlib.sha256(np.ascontiguousarray(self.value).data).digest()


Splits = dict[Split, list[Example]]


def plain(text: str) -> str:
    """`text` with straight quotes, single spaces, and ordinary forms of wide letters and ligatures."""
    return " ".join(
        (text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_PLAIN))).split()
    )


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """What labels of one class have in common: `Pos` and `pos.` are `pos`, and `1.0` is `1`."""
    label = re.sub(r"(?<=\w)\.$", "", plain(label).casefold().replace("\u2212", "-"))
    # Only whole numbers: 1.1 and 1.10 may be two codes.
    if re.fullmatch(r"[+-]?\d+([.,]0+|([.,]\d+)?e[+-]\d\d)|\+\d+", label):
        return f"{float(label.replace(',', '.')):.15g}"
    return label


def is_spreadsheet_error(cell: str) -> bool:
    """Whether a cell is what a spreadsheet saves in place of a value that it took for a formula."""
    return bool(re.fullmatch(r"#(NAME\?|N/A|(VALUE|REF|NUM|NULL|DIV/0|ERROR|SPILL)!)", cell))


def has_label(label: str) -> bool:
    """Whether a cell names a class, and does not stand for a missing one."""
    return not (label.casefold() in MISSING or re.fullmatch(r"#[A-Z/0]+[!?]|-?inf(inity)?", label))


def with_labels(examples: list[Example]) -> list[Example]:
    """The examples that can be scored."""
    known = {label for label in {example.label for example in examples} if has_label(label)}
    if others := [example for example in examples if example.label not in known]:
        problem = f"the label is missing ({others[0].label!r})"
        if not known:
            raise LonglagError(f"{others[0].place}: {problem}, as are all the others.")
        note(others[0].place, f"{problem}, so the row is passed over", len(others))
    return [example for example in examples if example.label in known]


def split_of(name: str) -> Split | None:
    """The split that the last such word in a name speaks of, as in `GunPoint_TRAIN` or `dev`."""
    words = [word for word in re.findall(r"t10k|[a-z]+", name.lower()) if word in SPLIT_NAMES]
    return SPLIT_NAMES[words[-1]] if words else None


def divide(given: Mapping[Split, list[Example]], shares: Mapping[Split, float], source: object) -> Splits:
    """All three splits: those not `given` are taken out of the training one, a share of each class.

    Examples are ordered by their content, so that neither the order of rows nor a seed moves any, and
    copies of one example stay in one split.
    """
    ordered = {
        split: sorted(((e.digest(), label_key(e.label), e) for e in examples), key=lambda row: row[:2])
        for split, examples in given.items()
    }
    splits: Splits = {split: [row[2] for row in ordered.get(split, [])] for split in SPLITS}
    missing = [split for split in SPLITS[1:] if not splits[split]]
    if missing:
        classes: dict[str, dict[bytes, None]] = defaultdict(dict)
        for digest, key, _ in ordered.get("train", []):
            classes[key][digest] = None
        home: dict[bytes, Split] = {}
        for _, digests in sorted(classes.items()):
            left = list(digests)
            for split in missing:
                for _ in range(min(max(1, round(shares[split] * len(digests))), len(left) - 1)):
                    home.setdefault(left.pop(), split)
            for digest in left:
                home.setdefault(digest, "train")
        splits["train"] = []
        for digest, _, example in ordered.get("train", []):
            splits[home[digest]].append(example)
    for split in SPLITS:
        if not splits[split]:
            count = sum(map(len, splits.values()))
            labels = {key for rows in ordered.values() for _, key, _ in rows}
            kinds = f" with {len(labels)} different labels" if len(labels) > 1 else ""
            raise LonglagError(
                f"{source} leaves the {split} split empty ({count} examples in all{kinds}). It needs "
                "training data with at least three different examples of one kind."
            )
    return splits
