"""Finds the axes and strides behind a table of indices."""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from longlag.engine.graph import Indices, Shape


def strides(table: Indices) -> Shape | None:
    """The step along each axis of the table, if it is the same everywhere."""
    first = table.flat[0]
    found = tuple(
        int(table[(0,) * axis + (1,) + (0,) * (table.ndim - axis - 1)] - first) if size > 1 else 0
        for axis, size in enumerate(table.shape)
    )
    return found if np.array_equal(table, strided(table.shape, found, int(first))) else None


def strided(shape: Shape, steps: Shape, first: int = 0) -> Indices:
    """The table with those strides."""
    table = np.array(first)
    for size, step in zip(shape, steps, strict=True):
        table = table[..., None] + step * np.arange(size)
    return table


def places(shape: Shape) -> Indices:
    """The table that leaves a tensor as it is."""
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def blocks(table: Indices) -> list[int]:
    """The sizes of the nested blocks within which the flat table has even strides, from the innermost on."""
    sizes, flat = [1], table.ravel()
    while len(flat) > 1:
        steps = np.diff(flat)
        size = int(np.argmax(steps != steps[0])) + 1
        if size == 1 or len(flat) % size or (np.diff(flat.reshape(-1, size)) != steps[0]).any():
            break
        sizes.append(sizes[-1] * size)
        flat = flat[::size]
    return sizes[1:]


def refined(size: int, block_sizes: Iterable[int]) -> Shape:
    """A shape whose last axes make up blocks of those sizes, as far as they nest with earlier ones."""
    nested = {1, size}
    for block in block_sizes:
        if all(block % other == 0 or other % block == 0 for other in nested):
            nested.add(block)
    return tuple(outer // inner for outer, inner in itertools.pairwise(sorted(nested, reverse=True)))


def factorised(*tables: Indices) -> list[tuple[int, ...]] | None:
    """Axes in which flat tables of one length all have strides: each axis's size, and then those strides."""
    shape = refined(tables[0].size, (size for table in tables for size in blocks(table))) or (1,)
    found = [steps for table in tables if (steps := strides(table.reshape(shape))) is not None]
    return list(zip(shape, *found, strict=True)) if len(found) == len(tables) else None


def squeezed(table: Indices) -> Indices:
    """Without axes of one element, but with at least one axis."""
    return np.atleast_1d(table.squeeze())


def without_repeats(table: Indices) -> Indices:
    """The table with one element along each axis on which it does not change."""
    for axis, size in enumerate(table.shape):
        first = table.take([0], axis)
        if size > 1 and np.array_equal(first, table.take([1], axis)) and (table == first).all():
            table = first
    return table


def has_repeats(table: Indices) -> bool:
    return bool(np.bincount(table.ravel()).max() > 1)


def box(chosen: NDArray[np.bool_]) -> Indices:
    """The places of the true elements: with their axes if they fill a box, and else flat."""
    others = [tuple(other for other in range(chosen.ndim) if other != axis) for axis in range(chosen.ndim)]
    inside = places(chosen.shape)[np.ix_(*(chosen.any(axes) for axes in others))]
    return squeezed(inside) if inside.size == chosen.sum() else np.flatnonzero(chosen)


def coverage(found: Iterable[Indices], size: int) -> tuple[bool, bool]:
    """Whether the tables name one of `size` places twice, and whether they leave one out."""
    counts = np.bincount(
        np.concatenate([np.zeros(0, int), *(table.ravel() for table in found)]), minlength=size
    )
    return bool(counts.max() > 1), bool(counts.min() < 1)
