"""Backpropagation through time for one layer: the total derivative at every step, at any magnitude.

Many steps are taken at once, in units that suit each sample. The result is checked afterwards, and a span in
which a gradient came near the limits of float64 is taken again in halves.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.flow.autograd import contiguous, differentiable
from longlag.flow.layer.trajectory import Trajectory
from longlag.flow.scaled import RANGE, LayerGradient, Scaled, common_exponent, decades_moved, rows, total

APART = 100
"""Gradients that are more decades apart than this are sent back separately, and added afterwards."""

_DIRECT = -1
Sources = dict[int, Scaled]
"""What enters a span: gradients at the parts of its last state, by index, and at its outputs (`_DIRECT`)."""


class Span(NamedTuple):
    """For steps `start` to `stop`, the gradients at the state's differentiable parts and at the outputs."""

    start: int
    stop: int
    states: list[Scaled]
    outputs: Scaled | None


def layer_backward(
    run: Trajectory,
    at_outputs: Scaled | None,
    at_last: Sequence[Scaled | None],
    visit: Callable[[Span], None] | None = None,
) -> LayerGradient:
    """Send back the gradients at a layer's outputs and at each part of its last state, `[batch, 1, ...]`.

    `visit` sees the gradients themselves, from the last steps to the first. It may miss steps where all are
    zero.
    """
    if run.fused is not None and visit is None and (by_kernel := run.fused.backward(at_outputs, at_last)):
        return by_kernel
    norms = [run.x.new_full(run.x.shape[:2], -math.inf) for _ in run.step.parts]
    inputs = Scaled.zeros(run.x) if run.step.input_gradient else None
    last = {k: gradient for k, gradient in enumerate(at_last) if gradient is not None}
    # A gradient at the last state enters where each sample ends, so a span must end there too.
    ends = set(run.lengths.tolist()) if last else set()
    carried: Sources = {}
    size, stop = run.block_size, run.x.shape[1]
    while True:
        if stop in ends:
            ends.remove(stop)
            carried = _joined(carried, last, run.lengths == stop)
        if not stop:
            return LayerGradient(norms, [carried.get(k) for k in range(len(norms))], inputs)
        start = max(
            (stop - 1) // run.block_size * run.block_size, stop - size, *(e for e in ends if e < stop)
        )
        direct = {} if at_outputs is None else _nonzero({_DIRECT: at_outputs.span(start, stop)})
        if not carried and not direct:
            stop = start
            continue
        results = [_send_back(run, start, stop, group) for group in _groups(carried | direct)]
        moved = max(decades for _, decades in results)
        if moved > RANGE and stop - start > 1:
            size = (stop - start) // 2
            continue
        if moved < RANGE / 3 and stop - start == size:
            size = min(2 * size, run.block_size)
        found = [total(terms) for terms in zip(*(gradients for gradients, _ in results), strict=True)]
        own = [gradient.span(1, stop - start + 1) for gradient in found]
        for norm, gradient in zip(norms, own, strict=False):
            norm[:, start:stop] = gradient.log10_norm()
        if inputs is not None:
            inputs.put(start, own[-1])
        if visit is not None:
            visit(Span(start, stop, own[: len(norms)], direct.get(_DIRECT)))
        carried = _nonzero({k: gradient.span(0, 1) for k, gradient in enumerate(found[: len(norms)])})
        stop = start


def _joined(carried: Sources, last: Sources, ending: Tensor) -> Sources:
    """`carried`, plus `last` for the samples that are `ending`."""
    entering = {k: gradient.only(ending[:, None]) for k, gradient in last.items()}
    return _nonzero(carried | {k: total([g, carried[k]]) if k in carried else g for k, g in entering.items()})


def _nonzero(sources: Sources) -> Sources:
    return {key: gradient for key, gradient in sources.items() if (gradient.exponent != -math.inf).any()}


def _groups(sources: Sources) -> list[Sources]:
    if len(sources) > 1:
        peaks = torch.stack([gradient.exponent.amax(1) for gradient in sources.values()])
        if ((peaks.amax(0) - peaks > APART) & peaks.isfinite()).any():
            return [{key: gradient} for key, gradient in sources.items()]
    return [sources]


def _send_back(run: Trajectory, start: int, stop: int, sources: Sources) -> tuple[list[Scaled], float]:
    """Gradients from the step before `start` to that before `stop`, and how many decades they moved."""
    saved = run.saved(start, stop)
    batch, time = len(run.x), len(saved) + 1
    entering = run.x.new_full((batch, time), -math.inf)
    for gradient in sources.values():
        latest = entering[:, time - gradient.exponent.shape[1] :]
        latest.copy_(latest.maximum(gradient.exponent))
    unit = common_exponent(entering, 1)[:, None]
    like = enumerate(differentiable(run.first))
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
    return found, decades_moved(torch.stack([part.exponent for part in found]) - unit, entering - unit)


def _walk(
    run: Trajectory,
    saved: Sequence[Any],
    start: int,
    carried: tuple[Tensor, ...],
    direct: list[Tensor | None],
) -> list[Tensor]:
    backward, ends = run.step.functions.backward, set(run.lengths.tolist())
    states, inputs = [], []
    with run.step.functions.context():
        for k in reversed(range(len(saved))):
            here, carried, at_input = backward(saved[k], carried, direct[k])
            states.append(here)
            inputs.append(at_input)
            if start + k in ends:
                carried = tuple(part.masked_fill(rows(~run.live[:, start + k], part), 0) for part in carried)
    series: list[Any] = list(zip(*states, carried, strict=True))
    if run.step.input_gradient:
        series.append([*inputs, torch.zeros_like(run.x[:, 0])])
    return [torch.stack(steps[::-1]).transpose(0, 1) for steps in series]
