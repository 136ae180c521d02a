"""Piano rolls, from MATLAB or JSON files. A roll is `[steps, 88]`, and column 0 is MIDI note 21."""

import json
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from longlag.data.examples import Example, Splits, split_of
from longlag.data.files import File, list_files
from longlag.errors import LonglagError

KEYS, LOWEST = 88, 21


def read_rolls(path: Path) -> Splits:
    """The pieces in a file, under keys such as `train`, `valid` and `test`, or as one list."""
    file, *others = list_files(path, (".mat", ".json"))
    if others:
        names = ", ".join(one.parts[-1] for one in (file, *others[:5]))
        raise LonglagError(f"{path} holds several sets of music ({names}). Name one file.")
    if file.suffix not in (".mat", ".json"):
        raise LonglagError(f"{file} must be a .mat or .json file of piano rolls. Pickles are never loaded.")
    groups, to_roll = (_from_matlab(file), _checked) if file.suffix == ".mat" else (_from_json(file), _roll)
    splits: Splits = {}
    for key, pieces in groups.items():
        split = split_of(key)
        if split is None or not isinstance(pieces, list):
            raise LonglagError(f"{file}: expected lists of pieces named train, valid and test, got {key!r}.")
        for number, piece in enumerate(pieces, 1):
            place = f"{file}, {key} piece {number}"
            splits.setdefault(split, []).append(Example(to_roll(piece, place), "", place))
    if not splits:
        raise LonglagError(f"{file} holds no pieces.")
    return splits


def _from_matlab(file: File) -> Mapping[str, Any]:
    from scipy.io import loadmat

    data = file.read()
    try:
        variables = loadmat(BytesIO(data))
    except Exception as error:  # scipy has no one error for a damaged file
        raise LonglagError(f"{file} is not a whole MATLAB file of version 7 or lower: {error}") from None
    return {
        name: list(value.flat) if getattr(value, "dtype", None) == np.dtype(object) else None
        for name, value in variables.items()
        if not name.startswith("__")
    }


def _from_json(file: File) -> Mapping[str, Any]:
    try:
        content = json.loads(file.text())
    except (json.JSONDecodeError, RecursionError) as error:
        raise LonglagError(f"{file} is not valid JSON: {error}") from None
    return content if isinstance(content, dict) else {"train": content}


def _checked(piece: Any, place: str) -> np.ndarray:
    if not isinstance(piece, np.ndarray) or piece.dtype.kind not in "biuf" or piece.shape[1:] != (KEYS,):
        raise LonglagError(f"{place} must be a matrix of numbers, [steps, {KEYS}]; got {np.shape(piece)}.")
    for step, key in np.argwhere((piece != 0) & (piece != 1))[:1]:
        raise LonglagError(f"{place}, step {step + 1}, column {key + 1}: {piece[step, key]} is not 0 or 1.")
    return np.ascontiguousarray(piece, np.uint8)


def _roll(piece: Any, place: str) -> np.ndarray:
    if not isinstance(piece, list) or not all(isinstance(notes, list) for notes in piece):
        raise LonglagError(f"{place} must be a list of steps, each a list of MIDI notes.")
    roll = np.zeros((len(piece), KEYS), np.uint8)
    for step, notes in enumerate(piece):
        for note in notes:
            if note not in range(LOWEST, LOWEST + KEYS):
                raise LonglagError(
                    f"{place}, step {step + 1}: {note!r} is not a piano's MIDI note, 21 to 108."
                )
            roll[step, int(note) - LOWEST] = 1
    return roll
