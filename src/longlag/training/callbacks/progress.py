"""A progress bar that costs next to nothing for each step."""

import io
import sys
from typing import Any

import pytorch_lightning as pl
from tqdm import tqdm

from longlag.runs.history import History

LOG_SECONDS = 30


class _WholeLines(io.TextIOBase):
    """A log file cannot redraw a bar, and what comes next would continue the bar's line."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


class Progress(pl.Callback):
    """Counts steps, beside the latest losses. In a log file it shows twice a minute."""

    bar: tqdm | None = None

    def __init__(self, title: str, history: History) -> None:
        self.title = title
        self.history = history
        self._shown: dict[str, str] = {}

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        pause = 0 if sys.stderr.isatty() else LOG_SECONDS
        self.bar = tqdm(
            desc=self.title,
            file=_WholeLines() if pause else None,
            initial=trainer.global_step,
            total=trainer.max_steps if trainer.max_steps > 0 else None,
            unit="step",
            leave=False,
            delay=pause,
            mininterval=pause or 0.2,
            dynamic_ncols=True,
        )

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        assert self.bar is not None
        row = self.history.row(trainer.global_step)
        if "train/loss" in row:
            self._show(row)
        self.bar.update(trainer.global_step - self.bar.n)

    def on_validation_end(self, trainer: pl.Trainer, _: Any) -> None:
        self._show(self.history.row(trainer.global_step))

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _show(self, row: dict[str, float]) -> None:
        self._shown |= {name: f"{row[name]:.4g}" for name in ("train/loss", "val/loss") if name in row}
        if self.bar is not None:
            self.bar.set_postfix(self._shown, refresh=False)
