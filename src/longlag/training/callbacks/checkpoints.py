"""Checkpoints from which a run goes on bit for bit.

last.ckpt alone decides where a run stands: it is written last, and holds the best weights too.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.utilities import move_data_to_device

from longlag.runs.directory import RunDirectory
from longlag.runs.format import FORMAT, read_checkpoint
from longlag.training.callbacks.monitor import Monitor
from longlag.training.saved import load_weights


class CheckpointFiles(TorchCheckpointIO):
    """Lightning's own writer goes through the temporary directory, and a kill can then tear the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()  # torch reports a full disk as a bad offset if it writes the file itself
        torch.save(move_data_to_device(checkpoint, "cpu"), content)
        RunDirectory(Path(path).parent).write(Path(path).name, lambda file: file.write(content.getbuffer()))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class Checkpoints(Checkpoint):
    """Saves the run at every validation, then calls `on_saved`.

    Lightning calls a `Checkpoint` after all other callbacks, so their states are saved with that validation.
    """

    def __init__(self, directory: RunDirectory, monitor: Monitor, on_saved: Callable[[], None]) -> None:
        self.directory = directory
        self.monitor = monitor
        self.module = monitor.module
        self.on_saved = on_saved
        self._saved_step: int | None = None
        self._saved_best_step: int | None = None
        self.resumed = False

    def on_validation_end(self, trainer: pl.Trainer, _: Any) -> None:
        # A closing validation between the regular ones stays out of last.ckpt. An extended run then equals
        # one that had the higher limit from the start.
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.save(trainer)

    def save(self, trainer: pl.Trainer) -> None:
        if self._saved_step != trainer.global_step:
            self.monitor.history.save_progress()
            self.save_best(trainer)
            trainer.save_checkpoint(self.directory.checkpoint("last"), weights_only=False)
            self._saved_step = trainer.global_step
            self.on_saved()

    def save_best(self, trainer: pl.Trainer) -> None:
        step = self.monitor.standing.best_step
        if step != self._saved_best_step:
            best = {"global_step": step, "state_dict": self.monitor.best_weights, **self._header()}
            trainer.strategy.save_checkpoint(best, self.directory.checkpoint("best"))
            self._saved_best_step = step

    def on_save_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._header(), row=self.monitor.history.row(trainer.global_step))

    def on_load_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_step = checkpoint["global_step"]
        self.monitor.history.restore(checkpoint["row"])
        self.resumed = True

    def on_fit_start(self, trainer: pl.Trainer, _: Any) -> None:
        self.save_best(trainer)  # a killed run may have written a best.ckpt that is later than last.ckpt

    def resume_from(self) -> Path | None:
        """The checkpoint to go on from, if any, once it is known to fit the model."""
        path = self.directory.checkpoint("last")
        if not path.exists():
            return None
        load_weights(self.module.model, read_checkpoint(path)["state_dict"])
        return path

    def _header(self) -> dict[str, Any]:
        sizes = self.module.model.sizes._asdict()
        return {"format": FORMAT, "sizes": sizes, "pytorch-lightning_version": pl.__version__}
