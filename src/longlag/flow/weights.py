"""The weight gradient split by timestep, and what truncated backpropagation would lose of it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.flow.gradient import LayerGradients, Loss, layer_gradients, output_gradient
from longlag.flow.isolation import Model, isolated, layers_of
from longlag.flow.profile import at_step, scored_prefix, unit_loss
from longlag.flow.scaled import Scaled, common_exponent, rows, total
from longlag.flow.step import cloned, continuous, dense, pulled_back
from longlag.flow.trajectory import Trajectory, run_layers
from longlag.models.layers import Lengths, Recurrent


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


def weight_gradient(model: Model, x: Tensor, loss: Loss, lengths: Lengths = None) -> dict[str, Tensor]:
    """By the name of each trainable parameter, what each step adds to its gradient: `[time, *shape]`.

    The arguments are `gradient_flow`'s. The parts sum to the gradient of the loss summed over the batch; a
    learned initial state counts towards the first step.
    """
    with isolated(x):
        runs = run_layers(model, x, lengths, keep_states=True)
        gradients = layer_gradients(runs, output_gradient(runs[-1], loss))
        steps = torch.arange(x.shape[1], device=x.device)[:, None].expand(-1, len(x))
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        found: dict[str, Tensor] = {}
        for layer, run, gradient in zip(layers_of(model), runs, gradients, strict=True):
            weights = _trainable(layer, run)
            if not weights:
                continue
            parts = torch.cat(
                [part.plain()[0] for part in _parts(run, gradient, list(weights.values()), steps)]
            )
            for original, part in zip(weights, parts.split([w.numel() for w in weights], 1), strict=True):
                name, part = names[id(original)], part if original.is_complex() else part.real
                found[name] = found.get(name, 0) + part.reshape(-1, *original.shape)
        return found


def truncation(model: Model, x: Tensor, mask: Tensor | None = None, loss: Loss = unit_loss) -> Truncation:
    """The weight gradient by lag from each sample's last scored step. The arguments are `lag_profile`'s."""
    with isolated(x):
        x, last = scored_prefix(x, mask)
        runs = run_layers(model, x, last + 1, keep_states=True)
        gradients = layer_gradients(runs, output_gradient(runs[-1], at_step(loss, last)))
        # The far end comes first: the tail is then a sum, not a difference that rounding would swamp.
        steps = last - torch.arange(x.shape[1], device=x.device).flip(0)[:, None]
        copies = [_trainable(layer, run) for layer, run in zip(layers_of(model), runs, strict=True)]
        # Layers may share a weight, so each one's part is laid out over all weights, and the parts are added.
        every = {original: copy for weights in copies for original, copy in weights.items()}
        if not every:
            raise LonglagError("The model has no trainable weights, so there is no weight gradient to split.")
        layers = [
            _parts(run, gradient, list((every | weights).values()), steps)
            for run, gradient, weights in zip(runs, gradients, copies, strict=True)
        ]
        tail, norms = None, []
        for part in map(total, zip(*layers, strict=True)):
            tail = part if tail is None else total([tail, part])
            norms.append(torch.cat([part.log10_norm(), tail.log10_norm()]))
        parts, tails = torch.cat(norms, 1).flip(1)
        return Truncation(parts - tails[0], tails - tails[0])


def _trainable(layer: Recurrent, run: Trajectory) -> dict[nn.Parameter, Tensor]:
    """The probe's copy of each trainable parameter, made to take a gradient."""
    pairs = zip(layer.cell.parameters(), run.cell.parameters(), strict=True)
    return {original: copy.requires_grad_() for original, copy in pairs if original.requires_grad}


def _parts(
    run: Trajectory, gradient: LayerGradients, weights: list[Tensor], steps: Iterable[Tensor]
) -> Iterator[Scaled]:
    """For each `[batch]` of `steps`, the gradient from that step of each sample, `[1, 1, weights]`."""
    with run.precision:
        initial = [
            part.to(first) for part, first in zip(run.cell.initial_state(len(run.x)), run.first, strict=True)
        ]
    sources = [*gradient.states, gradient.outputs]
    for t in steps:
        (samples,) = ((t >= 0) & (t < run.lengths)).nonzero(as_tuple=True)
        at = samples, t[samples]
        if not len(samples):
            yield Scaled.zeros(run.x.new_empty(1, 1, sum(weight.numel() for weight in weights)))
            continue
        x, old = run.x[at], [part[at] for part in run.before]
        for k, first in enumerate(initial):
            if first.requires_grad:
                old[k] = first[samples].where(rows(at[1] == 0, old[k]), old[k])
        with run.precision:
            new = tuple(run.cell.step(x, cloned(old)))
            y = run.cell.output(x, tuple(part.detach() for part in new))
        here = [Scaled(source.values[at], source.exponent[at]) for source in sources]
        unit = common_exponent(torch.cat([source.exponent for source in here]), 0)
        found = pulled_back([*continuous(new), y], [source.plain(unit) for source in here], weights)
        yield Scaled.of(torch.cat([part.flatten() for part in dense(found, weights)])[None, None], unit)
