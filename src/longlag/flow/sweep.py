"""The reverse sweep: the total derivative at every step of a layer, at any magnitude.

Autograd takes many steps in one call, in units that suit each sample. The result is checked afterwards, and
a span in which a gradient came near the limits of float64 is taken again in halves.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longlag.flow.scaled import Scaled, common_exponent, rows, total
from longlag.flow.trajectory import BLOCK, Block, Trajectory

RANGE = 240
"""Decades that a gradient may move within a span. What lies 50 more below it is still a normal float64."""

APART = 100
"""Parts of the state that are more decades apart than this are sent back separately."""


class Span(NamedTuple):
    """The gradients at steps `start` to `stop`: at each differentiable part of the state, and at the input."""

    start: int
    stop: int
    states: list[Scaled]
    inputs: Scaled | None


def sweep(run: Trajectory, incoming: Scaled) -> Iterator[Span]:
    """Spans from the last step to the first, given the direct gradient at the outputs.

    Spans where the gradient is zero throughout are left out.
    """
    carried: dict[int, Scaled] = {}
    size = BLOCK
    for first in reversed(run.starts):
        stop = min(first + BLOCK, run.x.shape[1])
        if not carried and _zero(incoming.span(first, stop)):
            continue
        block = run.block(first)
        while stop > first:
            start = max(first, stop - size)
            found, moved = _span(run, block, first, start, stop, carried, incoming.span(start, stop))
            if moved > RANGE and stop - start > 1:
                size = (stop - start) // 2
                continue
            if moved < RANGE / 3 and stop - start == size:
                size = min(2 * size, BLOCK)
            states = found[: len(run.differentiable)]
            inputs = found[-1].span(1, stop - start + 1) if run.input_gradient else None
            yield Span(start, stop, [part.span(1, stop - start + 1) for part in states], inputs)
            before = {k: part.span(0, 1) for k, part in zip(run.differentiable, states, strict=True)}
            carried = {k: part for k, part in before.items() if not _zero(part)}
            stop = start


def _zero(gradient: Scaled) -> bool:
    return bool((gradient.exponent == -math.inf).all())


def _span(
    run: Trajectory,
    block: Block,
    first: int,
    start: int,
    stop: int,
    carried: dict[int, Scaled],
    direct: Scaled,
) -> tuple[list[Scaled], float]:
    """Gradients from the step before `start` to the one before `stop`, and how many decades they moved."""
    low, high = start - first, stop - first
    sources = [(block.states[high][k][:, None], gradient) for k, gradient in carried.items()]
    if not _zero(direct):
        sources.append((torch.stack(block.outputs[low:high], 1), direct))
    targets = [[state[k] for state in block.states[low : high + 1]] for k in run.differentiable]
    if run.input_gradient:
        # The first entry stands in for the step before the span, so that all results have one shape.
        targets.append([block.inputs[low].detach().requires_grad_(), *block.inputs[low:high]])
    live = torch.arange(start - 1, stop, device=run.x.device) < run.lengths[:, None]
    sources = [(tensor, gradient) for tensor, gradient in sources if tensor.requires_grad]
    groups = [[source] for source in sources] if _far_apart(sources) else [sources]
    results = [_send_back(group, targets, live) for group in groups]
    found = [total(terms) for terms in zip(*(gradients for gradients, _ in results), strict=True)]
    return found, max(moved for _, moved in results)


def _far_apart(sources: Sequence[tuple[Tensor, Scaled]]) -> bool:
    if len(sources) < 2:
        return False
    peaks = torch.stack([gradient.exponent.amax(1) for _, gradient in sources])
    return bool(((peaks.amax(0) - peaks > APART) & peaks.isfinite()).any())


def _send_back(
    sources: Sequence[tuple[Tensor, Scaled]], targets: list[list[Tensor]], live: Tensor
) -> tuple[list[Scaled], float]:
    """One call of autograd. `targets` are lists over time, and `live`, `[batch, time]`, is false on padding."""
    time = live.shape[1]
    entering = torch.full(live.shape, -math.inf, dtype=torch.float64, device=live.device)
    for _, gradient in sources:
        latest = entering[:, time - gradient.exponent.shape[1] :]
        latest.copy_(latest.maximum(gradient.exponent))
    unit = common_exponent(entering, 1)[:, None]
    flat = [tensor for target in targets for tensor in target]
    roots = [tensor for tensor, _ in sources]
    seeds = [gradient.plain(unit) for _, gradient in sources]
    raw = torch.autograd.grad(roots, flat, seeds, retain_graph=True, allow_unused=True) if roots else ()
    filled = [
        torch.zeros_like(t) if g is None else g for t, g in zip(flat, raw or [None] * len(flat), strict=True)
    ]
    stacked = [torch.stack(filled[k : k + time], 1) for k in range(0, len(flat), time)]
    if not live.all():
        stacked = [values.where(rows(live, values), 0) for values in stacked]
    found = [Scaled.of(values, unit) for values in stacked]
    return found, _decades_moved(torch.stack([part.exponent for part in found]) - unit, entering - unit)


def _decades_moved(found: Tensor, entering: Tensor) -> float:
    """How far exponents, `[targets, batch, time]`, lie from the span's unit; infinite if one may be lost.

    A gradient that is zero everywhere although something has entered may have underflowed in a single step,
    and one that is not finite may have overflowed. A sample that was not finite on entry is past help.
    """
    sound = (entering < math.inf).all(1, keepdim=True)
    expected = (entering > -math.inf).flip(1).cummax(1).values.flip(1)
    zero = found == -math.inf
    distance = found.abs().nan_to_num(math.inf, math.inf).masked_fill(zero, 0).amax(0)
    distance = distance.masked_fill(zero.all(0) & expected, math.inf)
    return float(distance.masked_fill(~sound, 0).max())
