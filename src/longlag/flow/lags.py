"""A gradient that is sent back from one step of each sample, and its steps counted as lags from there."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longlag.cell import describe
from longlag.errors import LonglagError
from longlag.flow.gradient import Loss, per_sample
from longlag.flow.network.backward import Backward, Visit, backward
from longlag.flow.network.forward import OWN, TORCH, ModelRun, run_model, unwrapped
from longlag.flow.network.layout import find_output, last_true, layer_rows
from longlag.flow.scaled import Scaled


@dataclass(frozen=True)
class Lags(Backward):
    """`origin[layer]` is each sample's step at lag 0, counted in the order of the layer's own steps."""

    origin: dict[str, Tensor]


class Scored:
    """A model's run, with its `output` at lag 0, `[batch, ...]`. `last` is each sample's last scored step."""

    def __init__(self, run: ModelRun, last: Tensor | None = None) -> None:
        self.run = run
        top, live, y, self._timed = output = find_output(run)
        if self._timed and y.shape[1] != live.shape[1]:
            if last is not None or not live.all():
                raise LonglagError(
                    f"The output has {y.shape[1]} steps and layer {top} took {live.shape[1]}, so a mask or "
                    "padding does not say where lag 0 is. Let the model return only the scored step, or use "
                    "gradient_flow."
                )
            y, self._timed = y[:, -1], False
        self._rows = layer_rows(run, output)
        self._shape, ends = live.shape, last_true(live)[self._rows]
        if last is not None and (last.shape != ends.shape or (last.to(ends) > ends).any()):
            raise LonglagError(
                f"The mask scores steps that layer {top} did not take: it ran {len(ends)} sequences of "
                f"lengths {(ends + 1).tolist()}. Give the mask in that order, as [batch, time]."
            )
        self.last = last.to(ends) if last is not None else ends if self._timed else None
        self.output = y[torch.arange(len(y), device=y.device), self.last] if self._timed else y
        self._link, self._time = run.record.graph.link(y), y.shape[1] if self._timed else 1

    def backward(self, *losses: Loss, visit: Visit | None = None) -> Lags:
        """Send back a loss on `output`. Of several, each takes an equal share of the batch."""
        gradient = torch.cat(list(map(_loss_gradient, self.output.chunk(len(losses)), losses)))
        if self._timed and self.last is not None:
            entering = Scaled.at_step(gradient, self.last, self._time)
        else:
            entering = Scaled.of(gradient[:, None])
        found = backward(self.run.record, self._link, entering, visit)
        norms = found.log10_norm
        backwards = {call.name for call in self.run.record.calls if call.place.reverse}
        origin = {}
        for layer in dict.fromkeys(layer for layer, _ in norms):
            parts = torch.stack([norm for key, norm in norms.items() if key[0] == layer])
            reached, live = (parts > -math.inf).any(0), ~parts.isnan().all(0)
            if layer not in backwards and (scored := self._scored_steps(reached)) is not None:
                origin[layer] = scored
            else:  # lag 0 is where the gradient enters the layer
                origin[layer] = last_true(reached.where(reached.any(1, keepdim=True), live))
        return Lags(norms, found.first_tap, origin)

    def _scored_steps(self, reached: Tensor) -> Tensor | None:
        """`last` in a layer's rows, unless its steps are not the output's, as when its input is flipped."""
        if self.last is None or reached.shape != self._shape:
            return None
        steps = self.last[self._rows.argsort()]
        missed = reached.any(1) & ~reached.gather(1, steps[:, None])[:, 0]
        return steps if type(self.run.model) in OWN or not missed.any() else None


def run_scored(model: nn.Module, x: Any, mask: Tensor | None, **options: Any) -> Scored:
    """Run the model for a measurement by lag. `options` are `run_model`'s."""
    x, lengths, last = scored_arguments(model, x, mask)
    return Scored(run_model(model, x, lengths, **options), last)


def scored_arguments(
    model: nn.Module, x: Any, mask: Tensor | None
) -> tuple[Any, Tensor | None, Tensor | None]:
    """The `x` and `lengths` to run, and each sample's last scored step.

    For a layer by itself the mask stands in for the lengths. Any other model may read its input as it likes,
    so it is given all of it.
    """
    kind = type(unwrapped(model))
    if kind in OWN and (not isinstance(x, Tensor) or x.dim() != 3 or 0 in x.shape):
        raise LonglagError(f"Expected x of shape [batch, time, input], got {describe(x)}.")
    if mask is None:
        return x, None, None
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise LonglagError(f"Expected a mask of shape [batch, time], got {describe(mask)}.")
    if kind not in (*OWN, *TORCH) or not isinstance(x, Tensor) or x.dim() != 3:
        return x, None, last_scored(mask)
    axis = int(getattr(unwrapped(model), "batch_first", True))
    if list(mask.shape) != (shape := [x.shape[1 - axis], x.shape[axis]]):
        raise LonglagError(f"Expected a mask of shape {shape}, got {describe(mask)}.")
    last = last_scored(mask).to(x.device)
    return x.narrow(axis, 0, int(last.max()) + 1), last + 1, last


def last_scored(mask: Tensor) -> Tensor:
    """The index of the last true entry in each row of `mask`, `[batch, time]`."""
    if not mask.any(1).all():
        raise LonglagError("Every sample needs at least one scored step, but a row of the mask has none.")
    return last_true(mask.bool())


def unit_loss(y: Tensor) -> Tensor:
    """The output, `[batch, ...]`, along a fixed direction: a random one, since layer norm ignores ones."""
    y, generator = y.reshape(len(y), -1), torch.Generator().manual_seed(0)
    direction = torch.randn(y.shape[-1], dtype=torch.float64, generator=generator, device="cpu")
    return y @ (direction / direction.norm()).to(y)


def by_lag(values: Tensor, last: Tensor) -> Tensor:
    """`values`, `[batch, time]`, indexed by the lag before step `last[b]`; `nan` before the first step."""
    steps = last[:, None] - torch.arange(values.shape[1], device=last.device)
    return values.gather(1, steps.clamp(min=0)).masked_fill(steps < 0, math.nan)


def _loss_gradient(y: Tensor, loss: Loss) -> Tensor:
    y = y.detach().requires_grad_()
    value = per_sample(loss, y, len(y))
    (gradient,) = torch.autograd.grad(value.sum(), y, allow_unused=True) if value.requires_grad else (None,)
    if gradient is None:
        raise LonglagError("The loss has no gradient by the outputs. Compute it from them without detaching.")
    return gradient
