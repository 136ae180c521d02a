from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from longlag import LonglagError, data, register_task
from longlag.data import Example, Labelled, Scale, Splits


@register_task("pixel_mnist")
class PixelMNIST(Labelled):
    """Name the digit in an image that is read `pixels` at a time, row by row or in one fixed random order.

    `path` is a folder of IDX files of images and labels, gzipped or not, or one file of images.
    """

    public_sets = ("mnist",)

    def __init__(self, path: str, permuted: bool = False, pixels: int = 1, **options: Any) -> None:
        super().__init__(path, **options)
        self.permuted = permuted
        self.input_size = self.in_range("pixels", pixels, 1)

    def read(self, path: Path) -> Splits:
        return data.read_image_set(path)

    def read_new(self, path: Path) -> list[Example]:
        return data.read_new_images(path)

    def fit(self) -> dict[str, Any]:
        images = [example.value for example in self.examples["train"]]
        size = images[0].size
        if size % self.input_size:
            raise LonglagError(f"task.pixels={self.input_size} must divide an image's {size} pixels.")
        return {
            **super().fit(),
            "scale": Scale.of([image.reshape(-1, 1) for image in images])._asdict(),
            "shape": list(images[0].shape),
            "order": (
                np.random.default_rng(0).permutation(size) if self.permuted else np.arange(size)
            ).tolist(),
        }

    @cached_property
    def _order(self) -> np.ndarray:
        return np.reshape(self.fitted["order"], (-1, self.input_size))

    def encode(self, example: Example) -> np.ndarray:
        if (shape := list(example.value.shape)) != self.fitted["shape"]:
            raise LonglagError(f"{example.place} has shape {shape}; training had {self.fitted['shape']}.")
        return Scale(**self.fitted["scale"]).apply(example.value.ravel()[self._order])
