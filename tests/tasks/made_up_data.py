"""Small data sets of each kind, written by formula."""

import gzip
import json
import struct
import wave

import numpy as np


def reviews(count=80):
    rng = np.random.default_rng(0)
    filler = ["the", "film", "was", "long", "and", "it", "ran", "on"]
    return [
        (
            " ".join([["dull", "lovely"][i % 2], *rng.choice(filler, 2 + i % 5), f"only{i}"]),
            ["Bad", "Good"][i % 2],
        )
        for i in range(count)
    ]


def text_classification(folder):
    path = folder / "reviews.csv"
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in reviews()))
    return path


def language_model(folder):
    path = folder / "verse.txt"
    path.write_text("".join(np.random.default_rng(0).choice(["row ", "your ", "boat\n"], 300)) + "é")
    return path


def pieces():
    rng = np.random.default_rng(0)
    return [[sorted({*rng.integers(60, 66, t % 3).tolist()}) for t in range(4 + i % 9)] for i in range(30)]


def music(folder):
    path = folder / "pieces.json"
    path.write_text(json.dumps({"train": pieces()[:20], "valid": pieces()[20:25], "test": pieces()[25:]}))
    return path


def write_idx(path, array):
    data = (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def pixel_mnist(folder):
    rng = np.random.default_rng(0)
    for name, count in (("train", 40), ("t10k", 10)):
        labels = np.arange(count) % 2
        write_idx(
            folder / f"{name}-images-idx3-ubyte.gz",
            rng.integers(99, size=(count, 3, 4)) + 150 * labels[:, None, None],
        )
        write_idx(folder / f"{name}-labels-idx1-ubyte", labels)
    return folder


def write_tone(path, hertz, seconds, rate=8000, channels=1, width=2):
    sound = 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate).repeat(channels)
    numbers = np.round(sound * 2 ** (8 * width - 1)).astype("<i4") + 128 * (width == 1)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(numbers.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())


def speech(folder):
    for digit in range(2):
        for take in range(12):
            write_tone(folder / f"{digit}_ann_{take}.wav", 400 + 1500 * digit + 7 * take, 0.1 + take / 100)
    return folder


def series_classification(folder):
    rng = np.random.default_rng(0)
    for name, count in (("TRAIN", 30), ("TEST", 8)):
        cases = [
            (rng.normal(50 + 9 * (i % 2), 2, (2, 5 + i % 4)).round(3), "ab"[i % 2]) for i in range(count)
        ]
        lines = [":".join([*(",".join(map(str, channel)) for channel in x), label]) for x, label in cases]
        (folder / f"Toy_{name}.ts").write_text("# toy\n@classLabel true a b\n@data\n" + "\n".join(lines))
    return folder


def forecast(folder):
    path = folder / "sales.csv"
    days = np.datetime64("2023-12-01") + np.arange(100)
    path.write_text(
        "date,sales\n"
        + "".join(f"{day},{100 + i + 20 * (i % 2) + i % 7 // 6}\n" for i, day in enumerate(days))
    )
    return path
