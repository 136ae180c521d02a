"""The base of tasks that give each sequence in some files one class."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag.data.bases.stored import Sequences
from longlag.data.examples import Example, label_key
from longlag.errors import LonglagError
from longlag.objectives import Classification
from longlag.task import SPLITS, Batch, Forward

log = logging.getLogger(__name__)


class Labelled(Classification, Sequences):
    """Scored at each sequence's last step. The baseline answers with the classes' training frequencies."""

    @cached_property
    def output_size(self) -> int:  # type: ignore[override]
        return len(self.fitted["classes"])

    def read_new(self, path: Path) -> list[Example]:
        """The examples to predict, in the files' order. They need no labels."""
        return [example for examples in self.read(path).values() for example in examples]

    def words(self, example: Example) -> list[str] | None:
        """What each step shows on a page, if the example is a text."""
        return None

    def fit(self) -> dict[str, Any]:
        spellings = Counter(example.label for example in self.examples["train"])
        names: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for label, count in spellings.most_common():
            names.setdefault(label_key(label), label)
            counts[label_key(label)] += count
        keys = sorted(names)
        if len(keys) < 2:
            raise LonglagError(f"The training split of {self.source} has one class only, {names[keys[0]]!r}.")
        lone = [e for e in self.examples["train"] if counts[label_key(e.label)] == 1]
        if lone:
            log.warning(
                "%s: no other training example has the label %r. Is it a slip?", lone[0].place, lone[0].label
            )
        for split in SPLITS[1:]:
            for example in self.examples[split]:
                if label_key(example.label) not in names:
                    raise _unknown_label(example, [names[key] for key in keys])
        return {"classes": [names[key] for key in keys], "counts": [counts[key] for key in keys]}

    def collate(self, steps: Sequence[np.ndarray], examples: Sequence[Example]) -> Batch:
        inputs, lengths = self.pad(steps)
        return Batch.at_end(inputs, self._targets(examples), lengths)

    def output_bias(self) -> Tensor:
        counts = torch.tensor(self.fitted["counts"])
        return (counts / counts.sum()).log()

    def baseline(self) -> float:
        return self._by_frequency(self._targets(self.examples["test"]))["loss"]

    def baseline_metrics(self) -> dict[str, float]:
        return {"accuracy": self._by_frequency(self._targets(self.examples["test"]))["accuracy"]}

    def baseline_on(self, batches: Iterable[Batch]) -> dict[str, float]:
        return self._by_frequency(np.concatenate([batch.targets[batch.mask] for batch in batches]))

    def _by_frequency(self, targets: np.ndarray) -> dict[str, float]:
        return {
            "loss": -self.output_bias()[targets].mean().item(),
            "accuracy": float((targets == np.argmax(self.fitted["counts"])).mean()),
        }

    def predict(self, model: Forward, path: Path) -> dict[str, list[Any]]:
        """Each example's most probable class, beside its text and its own label where it has them."""
        examples = self.read_new(path)
        logits = torch.empty(len(examples), self.output_size)
        for chosen, inputs, lengths in self.new_batches(examples):
            logits[chosen] = model(inputs, lengths)[torch.arange(len(chosen)), lengths - 1]
        probability, best = logits.softmax(-1).max(-1)
        table: dict[str, list[Any]] = {
            "source": [example.place for example in examples],
            "prediction": [self.fitted["classes"][i] for i in best.tolist()],
            "probability": probability.tolist(),
        }
        if any(example.label for example in examples):
            spelling = {key: self.fitted["classes"][i] for key, i in self._classes.items()}
            table["label"] = [spelling.get(label_key(e.label), e.label) for e in examples]
            if strange := sorted({*table["label"]} - {"", *self.fitted["classes"]}):
                log.warning(
                    "%s has labels that the run cannot match: %s.", path, ", ".join(map(repr, strange[:5]))
                )
        if isinstance(examples[0].value, str):
            table["text"] = [example.value for example in examples]
        return table

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {label_key(name): i for i, name in enumerate(self.fitted["classes"])}

    def _targets(self, examples: Sequence[Example]) -> np.ndarray:
        targets = [self._classes.get(label_key(example.label), -1) for example in examples]
        if -1 in targets:
            raise _unknown_label(examples[targets.index(-1)], self.fitted["classes"])
        return np.array(targets)


def _unknown_label(example: Example, classes: list[str]) -> LonglagError:
    shown = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    return LonglagError(f"{example.place}: the training split has no label {example.label!r}, only {shown}.")
