"""The weight gradient split by timestep, and what truncated backpropagation would lose of it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from longlag.cell import State
from longlag.flow.autograd import cloned, differentiable, nodes_below, or_zeros, vjp
from longlag.flow.gradient import Loss, loss_backward
from longlag.flow.isolation import isolated
from longlag.flow.lags import run_scored, unit_loss
from longlag.flow.layer.backward import Span
from longlag.flow.layer.step import NotMeasurable
from longlag.flow.layer.trajectory import Trajectory
from longlag.flow.network.calls import Call, Calls
from longlag.flow.network.forward import ModelRun, run_model
from longlag.flow.scaled import Scaled, common_exponent, rows, total
from longlag.models.layers import Lengths


@dataclass(frozen=True)
class Truncation:
    """Both are `[lags]`, as log10 of a norm relative to that of the whole weight gradient.

    `log10_part[k]` is what the step at lag k adds. `log10_error[k]` is what is lost when only k steps, the
    lags below k, are taken back.
    """

    log10_part: Tensor
    log10_error: Tensor

    def steps_needed(self, tolerance: float = 0.01) -> int:
        """The fewest steps from which on the relative error stays within `tolerance`."""
        above = (self.log10_error > math.log10(tolerance)).nonzero()
        return int(above.max()) + 1 if len(above) else 0


def weight_gradient(model: nn.Module, x: Any, loss: Loss, lengths: Lengths = None) -> dict[str, Tensor]:
    """By the name of each trainable weight of a cell, what each step adds to its gradient: `[time, *shape]`.

    The arguments are `gradient_flow`'s. The parts sum to the gradient of the loss summed over the batch; a
    learned initial state counts towards the first step.
    """
    with isolated(x):
        run = run_model(model, x, lengths, before=partial(_unfreeze, model))
        found: dict[str, Tensor] = {}
        weights = {call: _weights(run, call) for call in run.record.calls}
        for call, own in weights.items():
            time = run.record.live(call).shape[1]
            for name, weight in own.items():
                if name not in found or len(found[name]) < time:
                    found[name] = weight.new_zeros(time, *weight.shape)

        def visit(call: Call, span: Span) -> None:
            own, lengths = weights[call], call.run.lengths
            gradients = [*span.states, span.outputs]
            before = call.run.states_before(range(span.start, span.stop))
            # Under padding, a layer in reverse is at another time in each length of sequence.
            for length in lengths.unique().tolist() if call.place.reverse else [span.stop]:
                for t in range(span.start, min(span.stop, length) if own else 0):
                    chosen = lengths == length if call.place.reverse else t < lengths
                    (samples,) = chosen.nonzero(as_tuple=True)
                    at = samples, torch.full_like(samples, t)
                    part = _part(call, at, before, gradients, span.start, list(own.values())).plain()[0, 0]
                    time = length - 1 - t if call.place.reverse else call.start + t
                    for (name, weight), piece in zip(own.items(), _split(part, own.values()), strict=True):
                        found[name][time] += piece if weight.is_complex() else piece.real

        loss_backward(run, loss, visit)
        return found


def truncation(model: nn.Module, x: Any, mask: Tensor | None = None, loss: Loss = unit_loss) -> Truncation:
    """The cells' weight gradient by lag from each sample's last scored step. Arguments as `lag_profile`'s."""
    with isolated(x):
        scored = run_scored(model, x, mask, before=partial(_unfreeze, model))
        calls = scored.run.record.whole_calls("the error of truncation")
        # Layers may share a weight, so each one's part is laid out over all weights, and the parts are added.
        weights = list({n: w for call in calls for n, w in _weights(scored.run, call).items()}.values())
        if not weights:
            raise NotMeasurable("No cell has trainable weights, so there is no weight gradient to split.")
        gradients = {call: _zeros(call.run) for call in calls}

        def visit(call: Call, span: Span) -> None:
            for whole, piece in zip(gradients[call], (*span.states, span.outputs), strict=True):
                if piece is not None:
                    whole.put(span.start, piece)

        origin = scored.backward(loss, visit=visit).origin
        # Samples that keep in step read the states in order, which are then computed again and not all held.
        before = {
            call: call.run.states_before(range(call.run.x.shape[1]))
            if len(origin[call.name].unique()) > 1
            else None
            for call in calls
        }
        tail, norms = None, []
        # The far end comes first: the tail is then a sum, not a difference that rounding would swamp.
        for lag in reversed(range(max(int(origin[call.name].max()) for call in calls) + 1)):
            parts = []
            for call in calls:
                steps = origin[call.name] - lag
                (samples,) = ((steps >= 0) & (steps < call.run.lengths)).nonzero(as_tuple=True)
                parts.append(
                    _part(call, (samples, steps[samples]), before[call], gradients[call], 0, weights)
                )
            part = total(parts)
            tail = part if tail is None else total([tail, part])
            norms.append(torch.cat([part.log10_norm(), tail.log10_norm()]))
        shares, tails = torch.cat(norms, 1).flip(1)
        return Truncation(shares - tails[0], tails - tails[0])


def _unfreeze(model: nn.Module, copy: nn.Module, _: Calls, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Before the run, so that weights which are computed from the parameters stay connected to them."""
    for original, weight in zip(model.parameters(), copy.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    return args


def _weights(run: ModelRun, call: Call) -> dict[str, Tensor]:
    """The copy's trainable weights that the call's cell holds or was computed from."""
    call.run.step.require_deterministic("the weight gradient by step")
    cell = call.run.cell
    computed = [
        value for part in cell.modules() for value in vars(part).values() if isinstance(value, Tensor)
    ]
    below = {node for value in computed for node in nodes_below(value.grad_fn)}
    own = set(cell.parameters())
    return {
        name: weight
        for name, weight in run.copy.named_parameters()
        if weight.requires_grad and (weight in own or (below and get_gradient_edge(weight).node in below))
    }


def _zeros(run: Trajectory) -> list[Scaled]:
    parts = [part[:, None].expand(*run.live.shape, *part.shape[1:]) for part in differentiable(run.first)]
    return [Scaled.zeros(like) for like in (*parts, run.y.detach())]


def _split(flat: Tensor, weights: Iterable[Tensor]) -> list[Tensor]:
    shapes = [weight.shape for weight in weights]
    return list(map(Tensor.view, flat.split([shape.numel() for shape in shapes]), shapes))


def _part(
    call: Call,
    at: tuple[Tensor, Tensor],
    before: State | None,
    gradients: Sequence[Scaled | None],
    start: int,
    weights: list[Tensor],
) -> Scaled:
    """The weight gradient of the samples and steps `at`, `[1, 1, weights]`.

    `gradients` are at the new states and the outputs. They begin at step `start`, as do the states `before`,
    if those are given.
    """
    run, (samples, steps) = call.run, at
    if not len(samples):
        return Scaled.zeros(run.x.new_empty(1, 1, sum(weight.numel() for weight in weights)))
    here = samples, steps - start
    x, old = run.x[at], [*run.states_at(*at)] if before is None else [part[here] for part in before]
    for k, first in enumerate(call.initial or ()):
        if first.requires_grad:
            old[k] = first[samples].where(rows(steps == 0, old[k]), old[k])
    with run.step.trial.precision:
        new = tuple(run.cell.step(x, cloned(old) if run.step.trial.writes else tuple(old)))
        results = [*differentiable(new)]
        if gradients[-1] is not None:
            results.append(run.cell.output(x, tuple(part.detach() for part in new)))
    sources = [
        Scaled(source.values[here], source.exponent[here]) for source in gradients if source is not None
    ]
    unit = common_exponent(torch.cat([source.exponent for source in sources]), 0)
    found = vjp(results, [source.plain(unit) for source in sources], weights)
    return Scaled.of(torch.cat([part.flatten() for part in or_zeros(found, weights)])[None, None], unit)
