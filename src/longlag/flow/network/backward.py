"""The backward pass of a whole model: through each recorded call, and through autograd in between."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from longlag.errors import LonglagError
from longlag.flow.layer.backward import Span, layer_backward
from longlag.flow.network.calls import Call, Calls, Tap, joined
from longlag.flow.network.graph import Gradients, Link
from longlag.flow.scaled import Scaled

INPUT = "input"
"""The name under which the gradient at a layer's input is listed, as if it were a part of the state."""

Visit = Callable[[Call, Span], None]


@dataclass(frozen=True)
class Backward:
    """`log10_norm[layer, state]` is `[batch, time]`, in the order of the layer's own steps.

    `first_tap` is the gradient at the earliest tap.
    """

    log10_norm: dict[tuple[str, str], Tensor]
    first_tap: Scaled | None


def backward(record: Calls, output: Link | None, gradient: Scaled, visit: Visit | None = None) -> Backward:
    """Send back `gradient`, which is at the tensor that `output` stands for."""
    if output is None:
        raise LonglagError("The loss has no gradient by the recurrent layers. Do not detach their outputs.")
    gradients, first_tap = Gradients(), None
    gradients.send(output, gradient)
    pieces: list[tuple[tuple[str, str], Tensor]] = []
    for event in reversed(record.events):
        at_outputs, floor = gradients.take(event.y), gradients.floor
        if isinstance(event, Tap):
            live = record.live(event)
            first_tap = at_outputs or Scaled.zeros(live.new_empty(event.y.shape, dtype=torch.float64))
            norms = {INPUT: first_tap.log10_norm()}
            gradients.send(event.x, at_outputs)
        else:
            live = event.run.live
            norms = _through_call(event, at_outputs, gradients, visit)
        for state, norm in reversed(norms.items()):
            pieces.append(((event.name, state), norm.masked_fill_(~live | (norm < floor), math.nan)))
    tapped = {event.name for event in record.events if isinstance(event, Tap)}
    if any(call.name in tapped and INPUT in call.run.cell.state_names for call in record.calls):
        raise LonglagError(f"In a block, {INPUT!r} names the layer's input. Rename that part of the state.")
    return Backward(joined(pieces[::-1]), first_tap)


def _through_call(
    call: Call, at_outputs: Scaled | None, gradients: Gradients, visit: Visit | None
) -> dict[str, Tensor]:
    run = call.run
    at_last = [gradients.take(cut) for cut in call.last]
    found = layer_backward(
        run, at_outputs and at_outputs.only(run.live), at_last, visit and partial(visit, call)
    )
    gradients.send(call.x, found.inputs)
    for link, gradient in zip(call.first, found.first, strict=True):
        gradients.send(link, gradient)
    norms = dict(zip(run.step.parts, found.log10_norms, strict=True))
    return {
        name: norms[k] if k in norms else run.x.new_full(run.live.shape, -math.inf)
        for k, name in enumerate(run.cell.state_names)
    }
