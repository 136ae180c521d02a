"""An ordinary classifier of sentences: a bidirectional layer over packed batches.

    python scripts/examples/sentence_classifier.py FOLDER [--accelerate]

The folder has train.tsv and dev.tsv, whose lines are a sentence, a tab and 0 or 1, as in SST-2.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

EMBEDDING, WIDTH, BATCH = 64, 128, 50
Examples = list[tuple[Tensor, int]]


class Classifier(nn.Module):
    def __init__(self, kind: str, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, EMBEDDING)
        self.rnn = getattr(nn, kind)(EMBEDDING, WIDTH, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(2 * WIDTH, 2))

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        _, state = self.rnn(pack_padded_sequence(self.embedding(words), lengths, True, enforce_sorted=False))
        h = state[0] if isinstance(state, tuple) else state
        return self.head(torch.cat([h[-2], h[-1]], -1))


def read(folder: Path) -> tuple[Examples, Examples, int]:
    """Training and validation examples, and the number of words. Unseen words share number 0."""
    train, val = (
        [line.rsplit("\t", 1) for line in (folder / name).read_text("utf-8").splitlines()]
        for name in ("train.tsv", "dev.tsv")
    )
    numbers = {word: n for n, word in enumerate(sorted({w for text, _ in train for w in text.split()}), 1)}

    def encoded(rows: list[list[str]]) -> Examples:
        return [(torch.tensor([numbers.get(w, 0) for w in text.split()]), int(label)) for text, label in rows]

    return encoded(train), encoded(val), len(numbers) + 1


def losses(model: nn.Module, examples: Examples) -> Iterator[Tensor]:
    for rows in torch.randperm(len(examples)).split(BATCH):
        sentences, labels = zip(*(examples[row] for row in rows.tolist()), strict=True)
        logits = model(pad_sequence(list(sentences), True), torch.tensor(list(map(len, sentences))))
        yield nn.functional.cross_entropy(logits, torch.tensor(labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the folder")
    parser.add_argument("--layer", choices=["LSTM", "GRU"], default="LSTM")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--accelerate", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    train, val, words = read(arguments.path)
    model = Classifier(arguments.layer, words)
    if arguments.accelerate:
        import longlag

        longlag.accelerate(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    for epoch in range(arguments.epochs):
        seen = []
        for loss in losses(model.train(), train):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(loss.detach())
        with torch.no_grad():
            held_out = torch.stack(list(losses(model.eval(), val))).mean()
        print(f"epoch {epoch} train {torch.stack(seen).mean():.6f} val {held_out:.6f}")


if __name__ == "__main__":
    main()
