"""The effective rank of a matrix state: how many of its directions are in use."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from longlag.flow.diagnostics.jacobian import ENTRIES, every_nth
from longlag.flow.isolation import isolated
from longlag.flow.network.calls import Call, Calls
from longlag.flow.network.forward import run_model
from longlag.models.layers import Lengths


def effective_rank(
    model: nn.Module, x: Any, lengths: Lengths = None, every: int = 1
) -> dict[tuple[str, str], Tensor]:
    """By layer and part of the state, its effective rank after every `every`-th step, `[batch, steps, ...]`.

    The matrix is the part's last two axes, and further ones such as heads are kept. Its effective rank is
    the exponential of the entropy of its singular values, scaled to a sum of 1. It is 0 for a matrix of
    zeros, and `nan` on padding. Parts that are vectors are left out.
    """
    with isolated(x):
        return ranks(run_model(model, x, lengths).record, every)


def ranks(record: Calls, every: int) -> dict[tuple[str, str], Tensor]:
    """`effective_rank` of a recorded run."""
    calls = record.whole_calls("the effective rank")
    return {(call.name, name): rank for call in calls for name, rank in _of_call(call, every).items()}


def _of_call(call: Call, every: int) -> dict[str, Tensor]:
    run = call.run
    points, shape = every_nth(run.live, every), run.live[:, ::every].shape
    matrices = [k for k in run.step.memory if run.first[k].dim() > 2]
    found = {k: run.x.new_full((*shape, *run.first[k].shape[1:-2]), math.nan) for k in matrices}
    steps = run.lengths[points.samples] - 1 - points.steps if call.place.reverse else points.steps
    size = sum(part[0].numel() for part in run.first)
    for chunk in steps.argsort().split(max(1, ENTRIES // size)) if matrices else ():
        after = run.states_at(points.samples[chunk], steps[chunk] + 1)
        for k in matrices:
            found[k][points.samples[chunk], points.steps[chunk] // every] = _rank(after[k])
    return {run.cell.state_names[k]: rank for k, rank in found.items()}


def _rank(matrices: Tensor) -> Tensor:
    finite = matrices.isfinite().flatten(-2).all(-1)
    values = torch.linalg.svdvals(matrices.where(finite[..., None, None], 0))
    total = values.sum(-1)
    rank = torch.special.entr(values / total[..., None]).sum(-1).exp()
    return rank.where(total > 0, 0).where(finite, math.nan)
