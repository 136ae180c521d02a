from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longlag import Batch, Forward, LonglagError, data, register_task
from longlag.data import Example, Sequences, Splits


@register_task("music")
class Music(Sequences):
    """Predict the next step of a piano roll (Boulanger-Lewandowski, Bengio and Vincent 2012).

    The loss is the negative log likelihood of a step in nats, summed over the 88 keys. The first step of a
    piece is not predicted. The baseline plays each key with its frequency in the training split.
    MIDI files are put on a grid of `steps_per_beat` steps to a quarter note.
    """

    input_size = output_size = 88
    public_sets = ("jsb", "nottingham", "musedata", "piano_midi")

    def __init__(self, path: str, steps_per_beat: int = 4, **options: Any) -> None:
        super().__init__(path, **options)
        self.steps_per_beat = self.in_range("steps_per_beat", steps_per_beat, 1, 96)

    def read(self, path: Path) -> Splits:
        return data.read_rolls(path, self.steps_per_beat)

    def fit(self) -> dict[str, Any]:
        played, steps = self._count(self.examples["train"])
        return {"frequencies": ((played + 0.5) / (steps + 1)).tolist()}

    def encode(self, example: Example) -> np.ndarray:
        if len(example.value) < 2:
            raise LonglagError(f"{example.place} has under two steps, so there is nothing to predict.")
        return example.value

    def collate(self, steps: Sequence[np.ndarray], examples: Sequence[Example]) -> Batch:
        inputs, lengths = self.pad([roll[:-1] for roll in steps])
        targets, _ = self.pad([roll[1:] for roll in steps])
        return Batch.at_each_step(inputs, targets, lengths)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(-1)

    def output_bias(self) -> Tensor:
        return torch.tensor(self.fitted["frequencies"]).logit()

    def baseline(self) -> float:
        return self._by_frequency(*self._count(self.examples["test"]))

    def baseline_on(self, batches: Iterable[Batch]) -> dict[str, float]:
        steps = torch.cat([batch.targets[batch.mask] for batch in batches])
        return {"loss": self._by_frequency(steps.sum(0, dtype=torch.float64).numpy(), len(steps))}

    def _by_frequency(self, played: np.ndarray, steps: int) -> float:
        p = np.array(self.fitted["frequencies"])
        return float(-(played @ np.log(p) + (steps - played) @ np.log1p(-p)) / steps)

    def predict(self, model: Forward, path: Path) -> dict[str, list[Any]]:
        """Each piece's loss per step, and the MIDI notes that are more likely than not to come next."""
        pieces = [piece for split in self.read(path).values() for piece in split]
        losses, notes = [0.0] * len(pieces), [""] * len(pieces)
        for chosen, rolls, lengths in self.new_batches(pieces):
            for i, roll, outputs, length in zip(chosen, rolls, model(rolls, lengths), lengths, strict=True):
                losses[i] = self.loss(outputs[: length - 1], roll[1:length]).mean().item()
                notes[i] = " ".join(str(21 + key) for key in np.flatnonzero(outputs[length - 1] > 0))
        return {"source": [piece.place for piece in pieces], "loss": losses, "next_notes": notes}

    def _count(self, pieces: Sequence[Example]) -> tuple[np.ndarray, int]:
        predicted = [self.encode(piece)[1:] for piece in pieces]
        return np.sum([roll.sum(0) for roll in predicted], 0), sum(map(len, predicted))
