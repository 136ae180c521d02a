"""Lays out matrices for the shared routines `multiply` and `accumulate`."""

import numpy as np

from longlag.engine.cpu.codegen.target import target
from longlag.engine.graph import ZERO, Indices, aligned

# A panel of about this many floats stays in the first-level cache while all rows pass it.
_PANEL = 4096


def stride(columns: int) -> int:
    """An odd number of cache lines, so that successive rows fall into different cache sets."""
    return aligned(columns) | 16


def vectors(columns: int) -> int:
    return -(-columns // target().lanes)


def stretch(depth: int) -> int:
    """The length of the stretches into which a product's inner axis is best cut."""
    best = max(128, _PANEL // (target().lanes * target().tile_vectors))
    return -(-depth // max(1, round(depth / best)))


def packed(matrix: Indices) -> Indices:
    """The matrix stretch after stretch, and each of those panel after panel."""
    (depth, columns), widths = matrix.shape, target().panels(matrix.shape[1])
    padded = np.pad(matrix, ((0, 0), (0, sum(widths) - columns)), constant_values=ZERO)
    stretches = np.split(padded, range(stretch(depth), depth, stretch(depth)))
    return np.concatenate(
        [panel.ravel() for rows in stretches for panel in np.split(rows, np.cumsum(widths)[:-1], 1)]
    )


def packed_places(height: int, width: int, start: int) -> tuple[Indices, int]:
    """Where the elements of a packed matrix lie if it begins at `start`, and where it ends."""
    panels = []
    for panel in target().panels(width):
        panels.append(start + np.arange(height * panel, dtype=np.int32).reshape(height, panel))
        start += height * panel
    return np.hstack(panels)[:, :width], start
