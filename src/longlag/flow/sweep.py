"""The reverse sweep: the total derivative at every step of a layer, at any magnitude.

Many steps are taken at once, in units that suit each sample. The result is checked afterwards, and a span in
which a gradient came near the limits of float64 is taken again in halves.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.flow.scaled import Scaled, common_exponent, rows, total
from longlag.flow.step import contiguous, continuous
from longlag.flow.trajectory import BLOCK, Trajectory

RANGE = 240
"""Decades that a gradient may move within a span. What lies 50 more below it is still a normal float64."""

APART = 100
"""Gradients that are more decades apart than this are sent back separately, and added afterwards."""

_DIRECT = -1
Sources = dict[int, Scaled]
"""What enters a span: gradients at the parts of its last state, by index, and at its outputs (`_DIRECT`)."""


class Span(NamedTuple):
    """For steps `start` to `stop`, the gradients at the state's differentiable parts and at the input."""

    start: int
    stop: int
    states: list[Scaled]
    inputs: Scaled | None


def sweep(run: Trajectory, incoming: Scaled) -> Iterator[Span]:
    """Spans from the last step to the first, given the direct gradient at the outputs.

    Blocks where the gradient is zero throughout are left out.
    """
    carried: Sources = {}
    size, parts = BLOCK, len(run.differentiable)
    for first in reversed(run.starts):
        stop = min(first + BLOCK, run.x.shape[1])
        if not carried and not _nonzero({_DIRECT: incoming.span(first, stop)}):
            continue
        saved = run.saved(first)
        while stop > first:
            start = max(first, stop - size)
            sources = carried | _nonzero({_DIRECT: incoming.span(start, stop)})
            results = [
                _send_back(run, saved[start - first : stop - first], start, g) for g in _groups(sources)
            ]
            moved = max(decades for _, decades in results)
            if moved > RANGE and stop - start > 1:
                size = (stop - start) // 2
                continue
            if moved < RANGE / 3 and stop - start == size:
                size = min(2 * size, BLOCK)
            found = [total(terms) for terms in zip(*(gradients for gradients, _ in results), strict=True)]
            own = [gradient.span(1, stop - start + 1) for gradient in found]
            yield Span(start, stop, own[:parts], own[-1] if run.input_gradient else None)
            carried = _nonzero({k: gradient.span(0, 1) for k, gradient in enumerate(found[:parts])})
            stop = start


def _nonzero(sources: Sources) -> Sources:
    return {key: gradient for key, gradient in sources.items() if (gradient.exponent != -math.inf).any()}


def _groups(sources: Sources) -> list[Sources]:
    if len(sources) > 1:
        peaks = torch.stack([gradient.exponent.amax(1) for gradient in sources.values()])
        if ((peaks.amax(0) - peaks > APART) & peaks.isfinite()).any():
            return [{key: gradient} for key, gradient in sources.items()]
    return [sources]


def _send_back(
    run: Trajectory, saved: Sequence[Any], start: int, sources: Sources
) -> tuple[list[Scaled], float]:
    """Gradients at the step before `start` and at each of `saved`, and how many decades they moved."""
    batch, time = len(run.x), len(saved) + 1
    entering = run.x.new_full((batch, time), -math.inf)
    for gradient in sources.values():
        latest = entering[:, time - gradient.exponent.shape[1] :]
        latest.copy_(latest.maximum(gradient.exponent))
    unit = common_exponent(entering, 1)[:, None]
    like = enumerate(continuous(run.first))
    carried = contiguous(
        [sources[k].plain(unit)[:, 0] if k in sources else torch.zeros_like(p) for k, p in like]
    )
    direct: list[Tensor | None] = [None] * len(saved)
    if _DIRECT in sources:
        steps = (sources[_DIRECT].exponent != -math.inf).any(0).nonzero()[:, 0].tolist()
        values = sources[_DIRECT].span(steps[0], steps[-1] + 1).plain(unit)
        each = values.transpose(0, 1).contiguous().unbind()
        for k in steps:
            direct[k] = each[k - steps[0]]
    stacked = _walk(run, saved, start, carried, direct)
    live = torch.arange(start - 1, start + len(saved), device=run.x.device) < run.lengths[:, None]
    if not live.all():
        for values in stacked:
            values.masked_fill_(rows(~live, values), 0)
    found = [Scaled.of(values, unit) for values in stacked]
    return found, _decades_moved(torch.stack([part.exponent for part in found]) - unit, entering - unit)


def _walk(
    run: Trajectory,
    saved: Sequence[Any],
    start: int,
    carried: tuple[Tensor, ...],
    direct: list[Tensor | None],
) -> list[Tensor]:
    backward, ends = run.step.backward, set(run.lengths.tolist())
    states, inputs = [], []
    with run.step.context():
        for k in reversed(range(len(saved))):
            here, carried, at_input = backward(saved[k], carried, direct[k])
            states.append(here)
            inputs.append(at_input)
            if start + k in ends:
                carried = tuple(part.masked_fill(rows(~run.live[:, start + k], part), 0) for part in carried)
    series: list[Any] = list(zip(*states, carried, strict=True))
    if run.input_gradient:
        series.append([*inputs, torch.zeros_like(run.x[:, 0])])
    return [torch.stack(steps[::-1]).transpose(0, 1) for steps in series]


def _decades_moved(found: Tensor, entering: Tensor) -> float:
    """How far exponents, `[gradients, batch, time]`, lie from the span's unit; infinite if one may be lost.

    A gradient that is zero everywhere although something has entered may have underflowed in a single step,
    and one that is not finite may have overflowed. A sample that was not finite on entry is past help.
    """
    sound = (entering < math.inf).all(1, keepdim=True)
    expected = (entering > -math.inf).flip(1).cummax(1).values.flip(1)
    zero = found == -math.inf
    distance = found.abs().nan_to_num(math.inf, math.inf).masked_fill(zero, 0).amax(0)
    distance = distance.masked_fill(zero.all(0) & expected, math.inf)
    return float(distance.masked_fill(~sound, 0).max())
