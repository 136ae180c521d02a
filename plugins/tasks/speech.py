from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from longlag import LonglagError, data, register_task
from longlag.data import Example, Labelled, Scale, Splits


@register_task("speech")
class Speech(Labelled):
    """Name the word in a recording at its last frame.

    `path` holds WAV or FLAC files named LABEL_SPEAKER_TAKE, as in the Free Spoken Digit Dataset (takes 0 to 4
    are the test split), or a folder per class. A step is the log energy in `bands` mel bands of a 25 ms
    window, every `hop_ms`, at `sample_rate`. Each band is scaled by its training mean and deviation.
    """

    def __init__(
        self,
        path: str,
        sample_rate: int = 8000,
        bands: int = 20,
        hop_ms: int = 10,
        labels: Literal["folders", "names"] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self.labels = labels
        self.sample_rate = self.in_range("sample_rate", sample_rate, 1000, 192_000)
        self.window = np.hanning(sample_rate // 40)
        self.input_size = self.in_range("bands", bands, 1, len(self.window) // 2)
        self.hop = self.in_range("hop_ms", hop_ms, 1, 1000) * sample_rate // 1000

    def read(self, path: Path) -> Splits:
        return data.read_recording_set(path, self.sample_rate, self.labels)

    def read_new(self, path: Path) -> list[Example]:
        return data.read_new_recordings(path, self.sample_rate)

    def fit(self) -> dict[str, Any]:
        return {**super().fit(), "scale": Scale.of(map(self._log_mel, self.examples["train"]))._asdict()}

    def encode(self, example: Example) -> np.ndarray:
        return Scale(**self.fitted["scale"]).apply(self._log_mel(example))

    @cached_property
    def _filters(self) -> np.ndarray:
        """Triangles evenly spaced in mel, `[frequencies, bands]`."""
        mel = np.log1p(np.fft.rfftfreq(2 * len(self.window), 1 / self.sample_rate) / 700)
        centres, width = np.linspace(0, mel[-1], self.input_size + 2, retstep=True)
        return (1 - np.abs(mel[:, None] - centres[1:-1]) / width).clip(0)

    def _log_mel(self, example: Example) -> np.ndarray:
        if len(example.value) < len(self.window):
            raise LonglagError(f"{example.place} is shorter than one window of 25 ms.")
        self.check_length(example.place, (len(example.value) - len(self.window)) // self.hop + 1)
        frames = np.lib.stride_tricks.sliding_window_view(example.value, len(self.window))[:: self.hop]
        power = np.abs(np.fft.rfft(frames * self.window, 2 * len(self.window))) ** 2
        return np.log(power @ self._filters + 1e-6)
