from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from longlag import LonglagError, data, register_task
from longlag.data import Decimal, Example, Labelled, Scale, Splits


@register_task("series_classification")
class SeriesClassification(Labelled):
    """Name the class of a series at its last step. Series may have several channels and unequal lengths.

    `path` is a UCR or UEA set: a folder with NAME_TRAIN and NAME_TEST as .ts, .arff or tables,
    or one such file. Each channel is scaled by its mean and deviation in the training split.
    """

    public_sets = ("gunpoint", "japanese_vowels")

    def __init__(
        self,
        path: str,
        decimal: Decimal | None = None,
        missing: str | list[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self.decimal, self.missing = decimal, self.listed(missing)

    @cached_property
    def input_size(self) -> int:  # type: ignore[override]
        return len(self.fitted["scale"]["mean"])

    def read(self, path: Path) -> Splits:
        return data.read_series_set(path, self.decimal, self.missing)

    def read_new(self, path: Path) -> list[Example]:
        return data.read_new_series(path, self.decimal, self.missing, self.fitted["classes"])

    def fit(self) -> dict[str, Any]:
        return {**super().fit(), "scale": Scale.of([e.value for e in self.examples["train"]])._asdict()}

    def encode(self, example: Example) -> np.ndarray:
        if example.value.shape[1] != self.input_size:
            raise LonglagError(
                f"{example.place} has {example.value.shape[1]} channels; training had {self.input_size}."
            )
        return Scale(**self.fitted["scale"]).apply(example.value)
