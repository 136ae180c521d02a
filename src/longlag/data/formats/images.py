"""Images and their labels in IDX files, the format of MNIST."""

import math
from pathlib import Path

import numpy as np

from longlag.data.examples import Example, Splits
from longlag.data.files import File, list_files
from longlag.data.layout import split_files
from longlag.data.notes import gathering_notes
from longlag.errors import LonglagError


@gathering_notes()
def read_image_set(path: Path) -> Splits:
    """The images in a folder's train and t10k files, or in one file, with the labels that lie beside them."""
    pairs = _pairs(path)
    return {split: _examples(file, pairs[file], True) for split, file in split_files(list(pairs)).items()}


def read_new_images(path: Path) -> list[Example]:
    """The images at `path`, with labels if there are any."""
    return [example for file, labels in _pairs(path).items() for example in _examples(file, labels, False)]


def _pairs(path: Path) -> dict[File, File | None]:
    """Each file of images, and the one whose name has `labels` in place of `images`."""
    files = list_files(path, None)
    if files[0].name == str(path):
        beside = [
            file for one in path.parent.glob("*labels*") if one.is_file() for file in list_files(one, None)
        ]
        images, files = files, beside
    else:
        images = [file for file in files if "images" in file.parts[-1].lower()]
    # A file that was unpacked often still has its .gz beside it.
    by_name = {_key(file): file for file in files}
    images = list({_key(file): file for file in images}.values())
    if not images:
        raise LonglagError(f"{path} holds no IDX file with 'images' in its name.")
    return {
        file: by_name.get(_key(file).replace("images", "labels").replace("idx3", "idx1"))
        if "images" in _key(file)
        else None
        for file in images
    }


def _key(file: File) -> str:
    return "/".join(file.parts).lower().removesuffix(".gz").replace(".", "-")


def _examples(file: File, labels: File | None, labelled: bool) -> list[Example]:
    images = _read_idx(file, 3)
    if labels is None and labelled:
        raise LonglagError(f"{file} needs a file beside it whose name has 'labels' in place of 'images'.")
    names = [""] * len(images) if labels is None else list(map(str, _read_idx(labels, 1).tolist()))
    if len(names) != len(images):
        raise LonglagError(f"{file} has {len(images):,} images, but {labels} has {len(names):,} labels.")
    return [Example(image, names[i], f"{file}, image {i + 1}") for i, image in enumerate(images)]


def _read_idx(file: File, axes: int) -> np.ndarray:
    data, start = file.read(), 4 + 4 * axes
    if len(data) < start or data[:4] != bytes([0, 0, 8, axes]):
        raise LonglagError(f"{file} is not an IDX file of {'images' if axes == 3 else 'labels'} in bytes.")
    shape = np.frombuffer(data, ">u4", axes, 4).tolist()
    if len(data) - start != math.prod(shape) or not all(shape):
        raise LonglagError(
            f"{file} announces shape {shape} but holds {len(data) - start:,} values. Get it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
