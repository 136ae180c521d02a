"""Predictions in the terminal, and texts on a page that shades each word by its gradient."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from longlag.report.text import clipped
from longlag.report.write.folder import write_files
from longlag.report.write.page import render_page
from longlag.report.write.table import as_csv

SHOWN = 20


class Reading(NamedTuple):
    """One run's answer to text `number`, with each word's gradient and whether the run knows it."""

    number: int
    source: str
    run: str
    answer: str
    probability: float
    words: list[str]
    known: list[bool]
    log10_norms: list[float]

    @property
    def shares(self) -> list[float]:
        """Each word's gradient norm as a share of the largest."""
        top = max(self.log10_norms)
        return [10 ** (norm - top) if math.isfinite(top) else 0.0 for norm in self.log10_norms]

    @property
    def first_half(self) -> float:
        """The part of the summed norms that reaches the first half of the text."""
        shares = self.shares
        return sum(shares[: len(shares) // 2]) / (sum(shares) or 1)


def write_predictions(
    folder: Path, name: str, rows: Sequence[dict[str, Any]], readings: Sequence[Reading], total: int
) -> list[Path]:
    """Write the answers to file `name`, which has `total` examples, and a page if there are `readings`."""
    files = {f"{name}.predictions.csv": as_csv(rows)}
    if readings:
        ordered = sorted(readings, key=lambda reading: reading.number)
        texts = [list(group) for _, group in groupby(ordered, lambda reading: reading.number)]
        files[f"{name}.predictions.html"] = render_page(
            "predictions.html", title=f"Predictions for {name}", texts=texts, total=total
        )
    write_files(folder, files)
    return [folder / name for name in files]


def print_predictions(rows: Sequence[Mapping[str, Any]], files: Sequence[Path]) -> None:
    """The first and last rows, each run's accuracy if there are labels, and where the rest is."""
    console = Console(highlight=False)
    table = Table(*(Column(Text(name), overflow="fold") for name in rows[0]), box=None, pad_edge=False)
    for i, row in enumerate(rows):
        if i < SHOWN // 2 or i >= len(rows) - SHOWN // 2:
            table.add_row(*(Text(_brief(name, value)) for name, value in row.items()))
        elif i == SHOWN // 2:
            table.add_row("...")
    # In a pipe, a row stays on one line.
    console.width = console.width if console.is_terminal else 1000
    console.print(table)
    for run, group in groupby((row for row in rows if row.get("label")), lambda row: row.get("run")):
        right = [row["label"] == row.get("prediction") for row in group]
        prefix = f"{run}: " if run else ""
        print(f"{prefix}{sum(right):,} of {len(right):,} labels matched ({sum(right) / len(right):.1%})")
    print(f"Wrote {len(rows):,} row{'s' * (len(rows) != 1)}: {', '.join(map(str, files))}")


def _brief(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if name == "probability" else f"{value:.7g}"
    text = "" if value is None else str(value)
    return clipped(Path(text).name if name == "source" else text, 60)
