"""The eigenvalues of each layer's step."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from longlag.flow.diagnostics.jacobian import ENTRIES, Points, every_nth, memory_size, one_step
from longlag.flow.isolation import isolated
from longlag.flow.layer.trajectory import Trajectory
from longlag.flow.network.calls import Call, Calls
from longlag.flow.network.forward import run_model
from longlag.models.layers import Lengths

NUMBERS_A_PASS = 2**18
"""A backward pass finds so many entries of Jacobians, which lets its tensors stay in the cache."""


def jacobian_eigenvalues(
    model: nn.Module, x: Any, lengths: Lengths = None, every: int = 1
) -> dict[str, Tensor]:
    """By layer, the eigenvalues of the derivative of its state by the one before, at every `every`-th step.

    Each entry is complex, `[batch, steps, size]`, in order of falling magnitude, and `nan` on padding.
    """
    with isolated(x):
        return eigenvalues(run_model(model, x, lengths).record, every)


def eigenvalues(record: Calls, every: int) -> dict[str, Tensor]:
    """`jacobian_eigenvalues` of a recorded run."""
    return {call.name: _of_call(call, every) for call in record.whole_calls("the Jacobian's eigenvalues")}


def _of_call(call: Call, every: int) -> Tensor:
    run, size = call.run, memory_size(call.run)
    points = every_nth(run.live, every)
    found = run.x.new_full((*run.live[:, ::every].shape, size), math.nan, dtype=torch.complex128)
    for chunk in points.split(max(1, ENTRIES // size**2)):
        steps = run.lengths[chunk.samples] - 1 - chunk.steps if call.place.reverse else chunk.steps
        values = np.stack(list(map(_of_matrix, _jacobians(run, Points(chunk.samples, steps)))))
        found[chunk.samples, chunk.steps // every] = torch.from_numpy(values).to(found)
    return found


def _jacobians(run: Trajectory, points: Points) -> list[coo_array]:
    """They are kept sparse, since that of a matrix state is large and nearly all zeros."""
    count, size = len(points.steps), memory_size(run)
    # Each copy of a point gives one row of its Jacobian in each backward pass.
    copies = min(max(NUMBERS_A_PASS // (count * size), 1), size)
    repeated = partial(Tensor.repeat_interleave, repeats=copies, dim=0)
    step, _ = one_step(run, repeated(run.x[tuple(points)]), tuple(map(repeated, run.states_at(*points))))
    entries = []
    for first in range(0, size, copies):
        seed = step.new.new_zeros(count, copies, size)
        seed.diagonal(first, 1, 2).fill_(1)
        rows = step.backward(seed.flatten(0, 1)).view(count, copies, size).cpu().numpy()
        point, row, column = np.unravel_index(places := np.flatnonzero(rows != 0), rows.shape)
        entries.append((point, row + first, column, rows.ravel()[places]))
    point, row, column, value = map(np.concatenate, zip(*entries, strict=True))
    row = np.minimum(row, size - 1)  # a copy beyond the last row holds zeros, or NaN if the step does
    groups = np.split(np.argsort(point, kind="stable"), np.bincount(point, minlength=count).cumsum()[:-1])
    return [coo_array((value[own], (row[own], column[own])), shape=(size, size)) for own in groups]


def _of_matrix(matrix: coo_array) -> np.ndarray:
    """Ordered by its strongly connected components, a matrix is block triangular. It then has the
    eigenvalues of the blocks on its diagonal, which for a matrix state are single heads' columns or less."""
    if not np.isfinite(matrix.data).all():
        return np.full(matrix.shape[0], math.nan, complex)
    _, component = connected_components(matrix, connection="strong")
    sizes, order = np.bincount(component), np.argsort(component, kind="stable")
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    inside = component[matrix.row] == component[matrix.col]
    row, column, value = matrix.row[inside], matrix.col[inside], matrix.data[inside]
    found = []
    for size in np.unique(sizes):
        chosen, number = sizes[component[row]] == size, np.cumsum(sizes == size) - 1
        blocks = np.zeros((number[-1] + 1, size, size))
        blocks[number[component[row[chosen]]], place[row[chosen]], place[column[chosen]]] = value[chosen]
        found.append(torch.linalg.eigvals(torch.from_numpy(blocks)).numpy().ravel())
    values = np.concatenate(found)
    return values[np.argsort(-np.abs(values), kind="stable")]
