"""A probe's tables as wandb's charts and images."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import wandb

from longlag.report.draw.lag_map import heat_map

MAX_POINTS = 2000
"""Of one line in a chart. Longer ones are thinned evenly and keep both ends; the files keep every point."""
MAX_ROWS = 10_000
"""Of one chart: wandb cuts a table here without a word."""


def profile_charts(profile: pa.Table) -> Iterator[tuple[str, Any]]:
    """A chart for each source, with a line for each layer and part of the state."""
    for (source,), table in _split(profile, "source"):
        lines = {f"layer {layer} {state}": part for (layer, state), part in _split(table, "layer", "state")}
        title = f"log10 gradient norm against lag (source: {source})"
        yield f"gradient_flow/{source}", chart(lines, "lag", "log10_norm", title)


def diagnostic_charts(curves: pa.Table) -> Iterator[tuple[str, Any]]:
    for (name, x, y), table in _split(curves, "curve", "x_label", "y_label"):
        lines = {line: part for (line,), part in _split(table, "line")}
        yield f"diagnostics/{name}", chart(lines, "x", "y", f"{name}: {y} against {x}")


def profile_heat_map(profiles: Mapping[int, pa.Table]) -> wandb.Image:
    return wandb.Image(heat_map({step: _largest_part(table) for step, table in profiles.items()}))


def _split(table: pa.Table, *names: str) -> Iterator[tuple[tuple[str, ...], pa.Table]]:
    """The runs of rows that agree in the named columns."""
    start = 0
    for key, rows in itertools.groupby(zip(*(table[name].to_pylist() for name in names), strict=True)):
        count = len(list(rows))
        yield key, table.slice(start, count)
        start += count


def _largest_part(profile: pa.Table) -> np.ndarray:
    parts = _split(profile, "source", "layer", "state")
    return np.fmax.reduce([part["log10_norm"].to_pylist() for key, part in parts if key[0] == "unit"])


def chart(lines: dict[str, pa.Table], x: str, y: str, title: str) -> Any:
    rows: list[Any] = []
    for name, table in lines.items():
        points = list(zip(table[x].to_pylist(), table[y].to_pylist(), strict=True))
        points = [point for point in points if math.isfinite(point[1])]
        kept = np.linspace(0, len(points) - 1, min(len(points), MAX_POINTS, MAX_ROWS // len(lines)))
        rows += [[*points[round(index)], name] for index in kept]
    # Given as `data`, the rows would make wandb import pandas. It learns the columns' types from the first
    # row: checking each of the others would take as long as the probe did.
    drawn = wandb.Table(columns=[x, y, "line"], rows=rows[:1])
    drawn.data += rows[1:]
    return wandb.plot.line(drawn, x, y, stroke="line", title=title)
