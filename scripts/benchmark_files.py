"""Made-up data for benchmark.py, in every format that a task reads. `scale` multiplies the amount."""

import json
import wave
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import mido
import numpy as np
import pandas as pd
import soundfile
from scipy.io import savemat

Writer = Callable[[Path, int], object]


def _rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _write(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", "utf-8")


def _texts(count: int) -> Iterator[tuple[str, str]]:
    rng = _rng()
    for row in range(count):
        words = rng.zipf(1.3, rng.integers(5, 60)) % 30_000
        yield " ".join(f"w{word}" for word in words.tolist()), ("good", "bad")[row % 2]


def text_table(path: Path, scale: int) -> None:
    _write(path, ["text,label", *map(",".join, _texts(1000 * scale))])


def text_folders(path: Path, scale: int) -> None:
    for number, (text, label) in enumerate(_texts(300 * scale)):
        _write(path / label / f"{number}.txt", [text])


def text_archive(path: Path, scale: int) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, (text, label) in enumerate(_texts(300 * scale)):
            archive.writestr(f"{label}/{number}.txt", text)


def typed_texts(path: Path, scale: int) -> None:
    frame = pd.DataFrame(_texts(1000 * scale), columns=["text", "label"])
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_parquet if path.suffix == ".parquet" else frame.to_excel)(path, index=False)


def text_lines(path: Path, scale: int) -> None:
    _write(path, (f"{label} {text}" for text, label in _texts(1000 * scale)))


def text_classes(path: Path, scale: int) -> None:
    for name in ("good", "bad"):
        _write(path / f"{name}.txt", (text for text, label in _texts(1000 * scale) if label == name))


def corpus(path: Path, scale: int) -> None:
    _write(path, (text for text, _ in _texts(1000 * scale)))


def images(path: Path, scale: int) -> None:
    path.mkdir()
    parts = {"images-idx3": _rng().integers(256, size=(500 * scale, 28, 28))}
    parts["labels-idx1"] = np.arange(500 * scale) % 10
    for name, values in parts.items():
        header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
        (path / f"train-{name}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())


def recordings(path: Path, scale: int) -> None:
    path.mkdir()
    rng = _rng()
    for number in range(60 * scale):
        with wave.open(str(path / f"{number % 3}_voice_{number // 3}.wav"), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(rng.integers(-3000, 3000, rng.integers(4000, 9000), np.int16).tobytes())


def flac_recordings(path: Path, scale: int) -> None:
    recordings(path, scale)
    for file in list(path.iterdir()):
        soundfile.write(file.with_suffix(".flac"), *soundfile.read(file, dtype="int16"))
        file.unlink()


def _pieces(scale: int) -> dict[str, list[np.ndarray]]:
    rng, counts = _rng(), {"train": 80, "valid": 10, "test": 10}
    return {
        split: [rng.integers(40, 90, (rng.integers(30, 120), 4)) for _ in range(count * scale)]
        for split, count in counts.items()
    }


def music_json(path: Path, scale: int) -> None:
    _write(path, [json.dumps(_pieces(scale), default=np.ndarray.tolist)])


def music_matlab(path: Path, scale: int) -> None:
    keys = np.eye(88, dtype=np.uint8)
    rolls = {
        f"{split}data": np.array([keys[notes - 21].max(1) for notes in pieces], object)
        for split, pieces in _pieces(scale).items()
    }
    savemat(path, rolls)


def music_midi(path: Path, scale: int) -> None:
    path.mkdir()
    for number, piece in enumerate(_pieces(scale)["train"]):
        track = mido.MidiTrack(
            mido.Message(kind, note=note, time=120 * (kind == "note_off"))
            for note in piece[:, 0].tolist()
            for kind in ("note_on", "note_off")
        )
        mido.MidiFile(tracks=[track]).save(path / f"{number}.mid")


def _series(scale: int) -> Iterator[tuple[str, str]]:
    for row, values in enumerate(_rng().normal(size=(200 * scale, 100)).round(4).tolist()):
        yield ",".join(map(str, values)), "ab"[row % 2]


def series_ts(path: Path, scale: int) -> None:
    _write(path, ["@problemName made", "@classLabel true a b", "@data", *map(":".join, _series(scale))])


def series_arff(path: Path, scale: int) -> None:
    header = ["@relation made", *(f"@attribute t{t} numeric" for t in range(100)), "@attribute class {a,b}"]
    _write(path, [*header, "@data", *map(",".join, _series(scale))])


def series_table(path: Path, scale: int) -> None:
    _write(path, (f"{label},{values}" for values, label in _series(scale)))


def history(path: Path, scale: int) -> None:
    hours = np.datetime64("2020-01-01T00:00") + 60 * np.arange(3000 * scale)
    levels = _rng().normal(size=len(hours)).cumsum()
    _write(path, ["date,level", *(f"{hour},{level:.3f}" for hour, level in zip(hours, levels, strict=True))])


def shops(path: Path, scale: int) -> None:
    """Many series in one table, with gaps."""
    days, rng = np.datetime64("2020-01-01") + np.arange(100), _rng()
    rows = ((day, shop, rng.integers(50)) for day in days for shop in range(30 * scale))
    _write(path, ["date,shop,sales", *(f"{day},s{shop},{sales or 'NA'}" for day, shop, sales in rows)])


FORMATS: dict[str, tuple[str, Writer]] = {
    "texts.csv": ("text_classification", text_table),
    "texts.parquet": ("text_classification", typed_texts),
    "texts.jsonl": ("text_classification", typed_texts),
    "texts.xlsx": ("text_classification", typed_texts),
    "text_lines.txt": ("text_classification", text_lines),
    "text_classes": ("text_classification", text_classes),
    "text_folders": ("text_classification", text_folders),
    "texts.zip": ("text_classification", text_archive),
    "corpus.txt": ("language_model", corpus),
    "idx_images": ("pixel_mnist", images),
    "wav_files": ("speech", recordings),
    "flac_files": ("speech", flac_recordings),
    "midi_files": ("music", music_midi),
    "music.json": ("music", music_json),
    "music.mat": ("music", music_matlab),
    "series_TRAIN.ts": ("series_classification", series_ts),
    "series_TRAIN.arff": ("series_classification", series_arff),
    "series_TRAIN.csv": ("series_classification", series_table),
    "history.csv": ("forecast", history),
    "shops.csv": ("forecast", shops),
}
"""The task and the writer of each file."""


def made(name: str, scale: int) -> str:
    """The path of that file, which is written at the first call."""
    path = Path(f"data{scale}", name)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        FORMATS[name][1](path, scale)
    return str(path)
