"""An ordinary word-level language model, with tied weights and a state carried from batch to batch.

python scripts/examples/language_model.py input.txt [--accelerate]
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

VOCABULARY, WIDTH, BATCH, WINDOW = 2000, 128, 32, 70


class LanguageModel(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(VOCABULARY, WIDTH), nn.Dropout(0.1)
        self.rnn = getattr(nn, kind)(WIDTH, WIDTH, num_layers=2, dropout=0.1)
        self.decoder = nn.Linear(WIDTH, VOCABULARY)
        self.decoder.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, words: Tensor, state: Any) -> tuple[Tensor, Any]:
        y, state = self.rnn(self.embedding(words), state)
        return self.decoder(self.dropout(y).view(-1, WIDTH)), state


def read(path: Path) -> tuple[Tensor, Tensor]:
    """Training and validation words, `[time, batch]`. Rare words share number 0."""
    words = re.findall(r"[\w']+|[^\w\s]", path.read_text("utf-8").lower())
    numbers = {word: n for n, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), 1)}
    text = torch.tensor([numbers.get(word, 0) for word in words])
    train, val = (part[: len(part) // BATCH * BATCH] for part in text.tensor_split([len(text) * 9 // 10]))
    return train.view(BATCH, -1).T, val.view(BATCH, -1).T


def losses(model: nn.Module, text: Tensor) -> Iterator[Tensor]:
    state = None
    for words, targets in zip(text[:-1].split(WINDOW), text[1:].split(WINDOW), strict=True):
        logits, state = model(words, state)
        state = tuple(part.detach() for part in state) if isinstance(state, tuple) else state.detach()
        yield nn.functional.cross_entropy(logits, targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a text file")
    parser.add_argument("--layer", choices=["LSTM", "GRU"], default="LSTM")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--accelerate", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    train, val = read(arguments.path)
    model = LanguageModel(arguments.layer)
    if arguments.accelerate:
        import longlag

        longlag.accelerate(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for epoch in range(arguments.epochs):
        seen = []
        for loss in losses(model.train(), train):
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            seen.append(loss.detach())
        with torch.no_grad():
            held_out = torch.stack(list(losses(model.eval(), val))).mean()
        print(f"epoch {epoch} train {torch.stack(seen).mean():.6f} val {held_out:.6f}")


if __name__ == "__main__":
    main()
