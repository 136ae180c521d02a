"""Piano rolls, from MATLAB, JSON or MIDI. A roll is `[steps, 88]`, and column 0 is MIDI note 21."""

import json
import re
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from longlag.data.examples import Example, Splits, split_of
from longlag.data.files import File, check_size, leave_out, list_files
from longlag.data.formats.midi import read_notes
from longlag.data.notes import gathering_notes, note
from longlag.errors import LonglagError
from longlag.task import MAX_LENGTH

KEYS, LOWEST = 88, 21
SETS, MIDI = (".mat", ".json"), (".mid", ".midi")


@gathering_notes()
def read_rolls(path: Path, steps_per_beat: int = 4) -> Splits:
    """The pieces in MIDI files, or in one file: as a list, or under keys such as `train` and `test`."""
    files = list_files(path, (*SETS, *MIDI))
    midi = [file for file in files if file.suffix in MIDI]
    if midi and not any(map(_holds_rolls, files)):
        leave_out([file for file in files if file.suffix not in MIDI], "the pieces are the MIDI files")
        return _from_midi(midi, steps_per_beat)
    leave_out(midi, "a .mat or .json file holds the pieces")
    file, *others = [file for file in files if file.suffix not in MIDI]
    if others:
        names = ", ".join(one.parts[-1] for one in (file, *others[:5]))
        raise LonglagError(f"{path} holds several sets of music ({names}). Name one file.")
    if file.suffix not in SETS:
        raise LonglagError(
            f"{file} must be MIDI, or a .mat or .json file of piano rolls. Pickles are never loaded."
        )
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


def _holds_rolls(file: File) -> bool:
    """A .json file beside MIDI files may as well be their metadata."""
    if file.suffix == ".json":
        return bool(re.match(r'\s*(\{\s*"[^"]*"\s*:\s*)?\[\s*\[', file.text()))
    return file.suffix == ".mat"


def _from_midi(files: Sequence[File], steps_per_beat: int) -> Splits:
    """A piece starts at its first note. A folder called train, valid or test gives its split."""
    splits: Splits = {}
    size = 0
    for file in files:
        notes = read_notes(file, steps_per_beat)
        playable = [one for one in notes if LOWEST <= one[2] < LOWEST + KEYS]
        if len(playable) < len(notes):
            note(file, "a note beyond the piano's range is passed over", len(notes) - len(playable))
        first = min((start for start, _, _ in playable), default=0)
        steps = max((stop for _, stop, _ in playable), default=0) - first
        if steps > MAX_LENGTH:
            raise LonglagError(
                f"{file} has over {MAX_LENGTH:,} steps, which is the limit. Cut it into parts."
            )
        if steps < 2:
            note(file, "a piece of under two steps is passed over")
            continue
        check_size(f"The piano rolls up to {file}", size := size + steps * KEYS)
        roll = np.zeros((steps, KEYS), np.uint8)
        for start, stop, pitch in playable:
            roll[start - first : stop - first, pitch - LOWEST] = 1
        split = split_of(" ".join(file.parts[:-1])) or "train"
        splits.setdefault(split, []).append(Example(roll, "", str(file)))
    if not splits:
        raise LonglagError(f"{files[0]} has no notes that last two steps, nor has any other file.")
    return splits if len(splits) > 1 else {"train": next(iter(splits.values()))}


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
        for pitch in notes:
            if pitch in (-1, 0, None) or pitch != pitch:  # a voice that rests; only NaN differs from itself
                continue
            if pitch not in range(LOWEST, LOWEST + KEYS):
                raise LonglagError(
                    f"{place}, step {step + 1}: {pitch!r} is not a piano's MIDI note, 21 to 108."
                )
            roll[step, int(pitch) - LOWEST] = 1
    return roll
