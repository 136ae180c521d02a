import re
import unicodedata
from collections import Counter
from functools import cached_property, lru_cache
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, Literal

import numpy as np

from longlag import MAX_LENGTH, LonglagError, data, register_task
from longlag.data import Example, Labelled, Splits

# To `\w`, the vowel signs of Hindi or Tamil are no letters, and a Chinese or Japanese sentence is one word.
MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c).startswith("M"))
LETTER = rf"(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[{MARKS}])"
# "doesn't" becomes "does n't", as in text that was split beforehand.
WORD = re.compile(rf"{LETTER}+?(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|{LETTER}+|\S", re.IGNORECASE)
CHARACTER = re.compile(".")
_pieces = lru_cache(2**17)(WORD.findall)  # words recur, and the pattern is slow


@register_task("text_classification")
class TextClassification(Labelled):
    """Name the class of a text at its last word.

    `path` is a table of text and label, a folder of train, dev and test tables, or a folder or file per
    class. The vocabulary is the `vocabulary` commonest lower-cased tokens that occur `min_count` times in
    training. Any other token is symbol 0.
    """

    public_sets = ("sst2", "review_polarity")

    def __init__(
        self,
        path: str,
        text_column: str | None = None,
        label_column: str | None = None,
        tokens: Literal["words", "characters"] = "words",
        vocabulary: int = 20_000,
        min_count: int = 2,
        encoding: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self.text_column, self.label_column, self.encoding = text_column, label_column, encoding
        self.tokens = tokens
        self.vocabulary = self.in_range("vocabulary", vocabulary, 1)
        self.min_count = self.in_range("min_count", min_count, 1)

    @cached_property
    def input_size(self) -> int:  # type: ignore[override]
        return len(self.fitted["vocabulary"]) + 1

    def read(self, path: Path) -> Splits:
        return data.read_texts(path, self.text_column, self.label_column, self.encoding)

    def read_new(self, path: Path) -> list[Example]:
        classes, column = self.fitted["classes"], self.fitted.get("text_column", "")
        return data.read_new_texts(path, self.text_column, self.label_column, self.encoding, classes, column)

    def words(self, example: Example) -> list[str]:
        text = data.plain(example.value)
        pattern = WORD if self.tokens == "words" else CHARACTER
        if len(text) > MAX_LENGTH:  # count only as far as the limit
            self.check_length(example.place, sum(1 for _ in islice(pattern.finditer(text), MAX_LENGTH + 1)))
        return list(text) if pattern is CHARACTER else list(chain.from_iterable(map(_pieces, text.split())))

    def fit(self) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        for example in self.examples["train"]:
            counts.update(map(str.lower, self.words(example)))
        words = [word for word, count in counts.most_common(self.vocabulary) if count >= self.min_count]
        if not words:
            raise LonglagError(
                f"No token occurs {self.min_count} times in the training texts of {self.source}. "
                "Check task.text_column, lower task.min_count, or set task.tokens=characters."
            )
        return {**super().fit(), "vocabulary": words, "text_column": self.examples["train"][0].column}

    @cached_property
    def _symbols(self) -> dict[str, int]:
        return {word: symbol for symbol, word in enumerate(self.fitted["vocabulary"], 1)}

    def encode(self, example: Example) -> np.ndarray:
        return np.fromiter(map(self._symbols.get, map(str.lower, self.words(example)), repeat(0)), np.int32)
