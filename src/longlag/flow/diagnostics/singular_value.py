"""The largest singular value of one step of the whole model."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from longlag.flow.autograd import or_zeros, vjp
from longlag.flow.diagnostics.jacobian import ENTRIES, Linearised, Points, every_nth, memory_size, one_step
from longlag.flow.isolation import isolated
from longlag.flow.layer.step import NotMeasurable
from longlag.flow.network.calls import Call, Calls
from longlag.flow.network.forward import run_model
from longlag.models.layers import Lengths

DENSE = 128
"""Up to this size of state the Jacobian is written out. Beyond it, Lanczos' method uses its products."""

ITERATIONS, TOLERANCE = 400, 1e-12


def jacobian_norm(model: nn.Module, x: Any, lengths: Lengths = None, every: int = 1) -> Tensor:
    """The largest singular value of the derivative of the whole state by the one before, `[batch, time]`.

    It is `nan` on padding, and `every` thins the steps. What lies between layers counts as far as it
    connects them within the step: a convolution's or attention's other steps are held constant.
    """
    with isolated(x):
        return largest_singular_values(run_model(model, x, lengths, taps=False).record, every)


def largest_singular_values(record: Calls, every: int) -> Tensor:
    """`jacobian_norm` of a run that was recorded without taps."""
    calls = record.whole_calls("the Jacobian's norm")
    if not calls or not all(call.run.live.equal(calls[0].run.live) for call in calls):
        raise NotMeasurable("The Jacobian's norm needs layers that have a state and run over the same steps.")
    live, size = calls[0].run.live, sum(memory_size(call.run) for call in calls)
    points = every_nth(live, every)
    norms = calls[0].run.x.new_full(live[:, ::every].shape, math.nan)
    widest = max(call.run.x.shape[2] * call.run.y.shape[2] for call in calls)
    for chunk in points.split(max(1, ENTRIES // max(size * min(size, DENSE // 4), widest))):
        step = _whole_step(calls, chunk)
        norms[chunk.samples, chunk.steps // every] = _dense(step) if size <= DENSE else _lanczos(step)
    return norms


def _whole_step(calls: list[Call], points: Points) -> Linearised:
    steps: list[Linearised] = []
    changes: dict[Call, Tensor] = {}
    for call in calls:
        own = _own(call, points)
        x = call.run.x[own]
        below = [other for other in changes if call.x and other.y in call.x.cuts]
        if below and call.x and len(call.x.nodes) == 1 and call.place.reverse == below[0].place.reverse:
            x = x + changes[below[0]]
        elif below:
            for other, coupling in zip(below, _couplings(call, below, points), strict=True):
                x = x + (coupling @ changes[other][..., None])[..., 0]
        step, y = one_step(call.run, x, call.run.states_at(*own))
        steps.append(step)
        changes[call] = y - y.detach()
    return Linearised(
        [part for step in steps for part in step.old], torch.cat([step.new for step in steps], 1)
    )


def _own(call: Call, points: Points) -> tuple[Tensor, Tensor]:
    samples, steps = points
    return samples, call.run.lengths[samples] - 1 - steps if call.place.reverse else steps


def _couplings(call: Call, below: list[Call], points: Points) -> list[Tensor]:
    """The derivative of the call's input by each output `below` it at the same step, `[points, in, out]`."""
    link, like = call.x, call.run.x
    assert link is not None

    def back(rows: Tensor) -> list[Tensor]:
        seed = like.new_zeros(like.shape).index_put_(_own(call, points), rows)
        found = dict(zip(link.cuts, link.vjp(seed), strict=True))
        outputs = or_zeros([found[other.y] for other in below], [other.run.y for other in below])
        return [gradient[_own(other, points)] for other, gradient in zip(below, outputs, strict=True)]

    # All points can share a backward pass if none reaches another. Scaling each by its own factor shows that.
    count = len(points.steps)
    rows, factors = torch.rand(count, like.shape[2]).to(like), 1 + torch.rand(count, 1).to(like)
    pairs = zip(back(rows * factors), back(rows), strict=True)
    if all(
        torch.allclose(a, b * factors, 1e-9, 1e-13 * b.nan_to_num().abs().max().item(), True)
        for a, b in pairs
    ):
        units = torch.eye(like.shape[2]).to(like)
        return [
            torch.stack(found, 1)
            for found in zip(*(back(unit.expand_as(rows)) for unit in units), strict=True)
        ]
    times, ranks = points.steps.unique(return_inverse=True)
    if len(times) == 1:
        raise NotMeasurable(
            f"Cannot measure the Jacobian's norm: the samples are mixed or sorted before {call.name}."
        )
    couplings = [like.new_empty(count, like.shape[2], other.run.y.shape[2]) for other in below]
    for half in ranks % 2 == 0, ranks % 2 == 1:
        for whole, part in zip(couplings, _couplings(call, below, points.take(half)), strict=True):
            whole[half] = part
    return couplings


def _dense(step: Linearised) -> Tensor:
    units = torch.eye(step.new.shape[1]).to(step.new)
    jacobians = torch.stack([step.backward(unit.expand_as(step.new)) for unit in units], 1)
    finite = jacobians.isfinite().flatten(1).all(1)
    return torch.linalg.matrix_norm(jacobians.nan_to_num(0, 0, 0), 2).where(finite, math.nan)


def _lanczos(step: Linearised) -> Tensor:
    """The root of the largest eigenvalue of J J^T, which is that of a small tridiagonal matrix in the end."""
    # The product with J^T is linear in its vector, so its own derivative is the product with J.
    vector = torch.zeros_like(step.new, requires_grad=True)
    transposed = step.backward(vector, create_graph=True)
    generator = torch.Generator().manual_seed(0)
    v = nn.functional.normalize(
        torch.randn(vector.shape[1], generator=generator).to(vector), dim=0
    ).expand_as(vector)
    previous, beta, largest = torch.zeros_like(v), v.new_zeros(len(v), 1), v.new_zeros(len(v))
    alphas, betas = [], []
    for iteration in range(1, ITERATIONS + 1):
        (w,) = or_zeros(vjp([transposed], [step.backward(v)], [vector]), [vector])
        alpha = (w * v).sum(1, keepdim=True)
        w = w - alpha * v - beta * previous
        beta = w.norm(dim=1, keepdim=True)
        previous, v = v, (w / beta).where(beta > TOLERANCE * alpha, 0)
        alphas.append(alpha)
        betas.append(beta)
        if iteration % (10 if iteration < 100 else 50) == 0:
            matrix = torch.cat(alphas, 1).diag_embed() + torch.cat(betas[:-1], 1).diag_embed(-1)
            finite = matrix.isfinite().flatten(1).all(1)
            before, largest = (
                largest,
                torch.linalg.eigvalsh(matrix.nan_to_num(0, 0, 0))[:, -1].where(finite, math.nan),
            )
            if not (largest - before > TOLERANCE * largest).any():
                break
    return largest.sqrt()
