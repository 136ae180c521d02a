import hashlib
import math
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag import Batch, Classification, Forward, LonglagError, Split, data, register_task
from longlag.data import Stored

CHUNK = 4096
"""The characters that a trained model reads at a time, if it carries its state."""


@register_task("language_model")
class LanguageModel(Classification, Stored):
    """Predict each next character of a text.

    `path` is a text file, whose end is held out, or a folder of train, valid and test files. A split is cut
    into `batch_size` rows that are read `length` characters at a time, with the state carried on unless
    `carry` is false, as attention needs. Symbol 0 stands for any character that training did not have. The
    baseline sees only the character before.
    """

    public_sets = ("tinyshakespeare",)
    score_names = ("bits_per_character", "accuracy")
    headline = "bits_per_character"

    def __init__(
        self,
        path: str,
        length: int = 100,
        encoding: str | None = None,
        val_share: float = 0.05,
        test_share: float = 0.05,
        batch_size: int = 32,
        carry: bool = True,
    ) -> None:
        super().__init__(path, batch_size, val_share, test_share)
        self.length, self.encoding = self.in_range("length", length, 2), encoding
        self.carry = carry

    @cached_property
    def input_size(self) -> int:  # type: ignore[override]
        return len(self.fitted["characters"]) + 1

    @cached_property
    def output_size(self) -> int:  # type: ignore[override]
        return self.input_size

    @cached_property
    def texts(self) -> dict[Split, str]:
        with data.gathering_notes():
            files = data.split_files(data.list_files(self.source, (".txt", ""), self.encoding))
            texts = {split: file.text().strip() for split, file in files.items()}
        size = len(texts["train"])
        held_out: Split
        for held_out in ("test", "val"):
            if held_out not in texts:
                cut = len(texts["train"]) - round(size * self.shares[held_out])
                texts["train"], texts[held_out] = texts["train"][:cut], texts["train"][cut:]
        for split, text in texts.items():
            if len(text) < 2:
                raise LonglagError(f"{self.source} is too short: its {split} split has under two characters.")
        return texts

    def fit(self) -> dict[str, Any]:
        codes, counts = np.unique(_code_points(self.texts["train"]), return_counts=True)
        return {"characters": "".join(map(chr, codes)), "counts": counts.tolist()}

    def fingerprint(self) -> str:
        return hashlib.sha256("\0".join(text for _, text in sorted(self.texts.items())).encode()).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        symbols = np.zeros(0x110000, np.int32)
        symbols[_code_points(self.fitted["characters"])] = np.arange(1, self.input_size)
        return symbols[_code_points(text)]

    @cached_property
    def _symbols(self) -> dict[Split, np.ndarray]:
        return {split: self.encode(text) for split, text in self.texts.items()}

    def _layout(self, split: Split) -> tuple[np.ndarray, int]:
        """Where the rows of a split begin and end, and the number of chunks in each."""
        size = len(self._symbols[split]) - 1
        rows = min(self.batch_size, max(1, size // self.length))
        return np.arange(rows + 1) * size // rows, -(-size // (rows * self.length))

    def batch(self, split: Split, seed: int, step: int) -> Batch:
        edges, chunks = self._layout(split)
        chunk = step % chunks
        # Rows differ in size by one, and a short row still keeps a character for its last chunk.
        start, stop = (
            np.minimum(edges[:-1] + k * self.length, edges[1:] - chunks + k) for k in (chunk, chunk + 1)
        )
        lengths = stop - start
        steps = np.arange(lengths.max() + 1)
        window = self._symbols[split].take(start[:, None] + steps, mode="clip").astype(np.int64)
        mask = steps[:-1] < lengths[:, None]
        batch = Batch.of(window[:, :-1], window[:, 1:], None if mask.all() else lengths, mask)
        return batch._replace(continues=self.carry and chunk > 0)

    def evaluation_batches(self, split: Split) -> int:
        return self._layout(split)[1]

    def epoch_batches(self) -> int:
        return self._layout("train")[1]

    def scores(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        bits = self.loss(outputs, batch.targets)[batch.mask] / math.log(2)
        return {**super().scores(outputs, batch), "bits_per_character": bits}

    def output_bias(self) -> Tensor:
        counts = torch.tensor([1, *self.fitted["counts"]])
        return (counts / counts.sum()).log()

    def baseline(self) -> float:
        test = self._symbols["test"].astype(np.int64)
        return self._bigram_loss(test[:-1], test[1:])

    def baseline_metrics(self) -> dict[str, float]:
        return {"bits_per_character": self.baseline() / math.log(2)}

    def baseline_on(self, batches: Iterable[Batch]) -> dict[str, float]:
        before, after = np.hstack([[b.inputs[b.mask].numpy(), b.targets[b.mask].numpy()] for b in batches])
        loss = self._bigram_loss(before, after)
        return {"loss": loss, "bits_per_character": loss / math.log(2)}

    def _bigram_loss(self, before: np.ndarray, after: np.ndarray) -> float:
        train = self._symbols["train"].astype(np.int64)
        pairs, counts = np.unique(train[:-1] * self.input_size + train[1:], return_counts=True)
        asked = before * self.input_size + after
        at = np.searchsorted(pairs, asked).clip(max=len(pairs) - 1)
        # One extra observation after each character, shared out by frequency, covers unseen pairs.
        seen = counts[at] * (pairs[at] == asked) + self.output_bias().exp().numpy()[after]
        return float(-np.log(seen / (np.bincount(train[:-1], minlength=self.input_size)[before] + 1)).mean())

    def predict(self, model: Forward, path: Path) -> dict[str, list[Any]]:
        """Each text's bits per character, and the character that is most likely to follow it."""
        rows = []
        for file in data.list_files(path, (".txt",), self.encoding):
            symbols = torch.from_numpy(self.encode(file.text().strip())).long()[None]
            size, nats = symbols.shape[1], 0.0
            if size < 2:
                raise LonglagError(f"{file} has under two characters, so there is nothing to predict.")
            chunk = CHUNK if self.carry else self.length
            for start in range(0, size, chunk):
                outputs = model(symbols[:, start : start + chunk], None, continues=self.carry and start > 0)
                targets = symbols[:, start + 1 : start + chunk + 1]
                nats += self.loss(outputs[:, : targets.shape[1]], targets).sum().item()
            bits = nats / (size - 1) / math.log(2)
            following = self.fitted["characters"][
                (outputs[0, -1] if self.carry else self._after(model, symbols))[1:].argmax()
            ]
            rows.append({"source": str(file), "bits_per_character": bits, "next_character": following})
        return {name: [row[name] for row in rows] for name in rows[0]}

    def continue_text(
        self, model: Forward, text: str, count: int, temperature: float = 1.0, seed: int = 0
    ) -> str:
        """`count` characters to follow `text`, drawn one by one. Temperature 0 takes the likeliest."""
        if not text:
            raise LonglagError("The text to continue is empty. Give at least one character.")
        symbols = self.encode(unicodedata.normalize("NFC", text)).tolist()
        if unknown := symbols.count(0):
            data.note(
                "The text to continue", "a character that training did not have is read as unknown", unknown
            )
        logits, generator = self._after(model, torch.tensor([symbols])), torch.Generator().manual_seed(seed)
        for _ in range(count):
            known = logits[1:].double()
            if not known.isfinite().all():
                raise LonglagError("The model's outputs are not finite, so it cannot continue the text.")
            if temperature:
                chances = ((known - known.max()) / temperature).softmax(0)
                symbols.append(1 + int(torch.multinomial(chances, 1, generator=generator)))
            else:
                symbols.append(1 + int(known.argmax()))
            if self.carry:
                logits = model(torch.tensor([symbols[-1:]]), None, continues=True)[0, -1]
            else:
                logits = self._after(model, torch.tensor([symbols[-self.length :]]))
        return "".join(self.fitted["characters"][symbol - 1] for symbol in symbols[len(symbols) - count :])

    def _after(self, model: Forward, symbols: Tensor) -> Tensor:
        """The logits of what follows a text, `[1, time]`. Without `carry`, only its last `length` count."""
        if not self.carry:
            return model(symbols[:, -self.length :], None)[0, -1]
        for number, chunk in enumerate(symbols.split(CHUNK, 1)):
            outputs = model(chunk, None, continues=number > 0)
        return outputs[0, -1]


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
