"""Sound in WAV or FLAC files, as one channel of floats between -1 and 1 at one sample rate."""

import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Literal

import numpy as np

from longlag.data.examples import Example, Splits, split_of
from longlag.data.files import File, check_size, leave_out, list_files
from longlag.data.layout import class_files
from longlag.data.notes import gathering_notes
from longlag.errors import LonglagError
from longlag.task import Split

Labels = Literal["folders", "names"]
TAKE = re.compile(r"(?P<label>[^_]+)_[^_]+_(?P<take>\d+)")
TEST_TAKES = 5


@gathering_notes()
def read_recording_set(path: Path, rate: int, labels: Labels | None = None) -> Splits:
    """Recordings in a folder per class, or named LABEL_SPEAKER_TAKE.wav, with takes 0 to 4 as the test."""
    files = _sound_files(path)
    folders = {file.parts[:-1] for file in files}
    by_split = len(folders) > 1 and all(folder and split_of(folder[-1]) for folder in folders)
    if labels is None:
        labels = "folders" if len(folders) > 1 and not by_split else "names"
        digits = {(file.parts[:-1], file.stem[0]) for file in files}
        if (
            labels == "folders"
            and len(digits) > len(folders)
            and all(re.match(r"\d_", f.stem) for f in files)
        ):
            raise LonglagError(
                f"In {path}, both the folders and the digits in the names could be the classes. "
                "Set task.labels to folders or names."
            )
    splits: Splits = {}
    for split, label, file in class_files(files) if labels == "folders" else _named(files, by_split):
        splits.setdefault(split, []).append(Example(_samples(file, rate), label, str(file)))
    return {"train": splits["test"]} if list(splits) == ["test"] else splits


def _named(files: list[File], by_split: bool) -> Iterator[tuple[Split, str, File]]:
    for file in files:
        if not (name := TAKE.fullmatch(file.stem)):
            raise LonglagError(
                f"{file} has no label. Name it LABEL_SPEAKER_TAKE.wav, or use a folder per class."
            )
        own = split_of(file.parts[-2]) if by_split else None
        yield own or ("test" if int(name["take"]) < TEST_TAKES else "train"), name["label"], file


def read_new_recordings(path: Path, rate: int) -> list[Example]:
    """Every recording at `path`, without labels."""
    return [Example(_samples(file, rate), "", str(file)) for file in _sound_files(path)]


def _sound_files(path: Path) -> list[File]:
    files = list_files(path, (".wav", ".flac"))
    waves = {(file.parts[:-1], file.stem) for file in files if file.suffix == ".wav"}
    copies = {file for file in files if file.suffix == ".flac" and (file.parts[:-1], file.stem) in waves}
    leave_out(list(copies), "it is there as a .wav file too")
    return [file for file in files if file not in copies]


def _samples(file: File, rate: int) -> np.ndarray:
    import soundfile

    data = file.read()
    try:
        with soundfile.SoundFile(BytesIO(data)) as stream:
            check_size(file, 2 * stream.frames * stream.channels)
            recorded, samples = stream.samplerate, stream.read(dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise LonglagError(f"{file} is not a whole WAV or FLAC file: {error.error_string}") from None
    # The library reads a WAV file that was cut short as far as it goes, without a word.
    if data.startswith(b"RIFF") and int.from_bytes(data[4:8], "little") + 7 > len(data):
        raise LonglagError(f"{file} is not a whole WAV file: it is shorter than its header says.")
    if not 1000 <= recorded <= 768_000 or not len(samples) or not np.isfinite(samples).all():
        raise LonglagError(f"{file} holds no usable sound: {len(samples):,} samples at {recorded:,} Hz.")
    sound = samples.mean(1)
    if recorded != rate:
        from scipy.signal import resample_poly

        sound = resample_poly(sound, rate, recorded)
    return sound
