"""Finds the axes of batch and time in the output of a model that longlag did not write."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from longlag.errors import LonglagError
from longlag.flow.network.forward import OWN, TORCH, ModelRun
from longlag.models.bidirectional import reverse
from longlag.nested import leaves


class Output(NamedTuple):
    """A model's first output. If `timed`, it is `[batch, time, ...]`, over the `live` steps of `layer`."""

    layer: str
    live: Tensor
    values: Tensor
    timed: bool


def find_output(run: ModelRun) -> Output:
    """By the latest layer whose steps the output has. An output without steps goes by the top layer."""
    layers = {event.name: event for event in reversed(run.record.events)}
    found = []
    for name, event in layers.items():
        live = run.record.live(event)
        found.append(Output(name, live, *_arranged(run, name, last_true(live) + 1, live.shape[1])))
        if found[-1].timed:
            return found[-1]
    y, batch = found[0].values, len(found[0].live)
    if y.dim() == 0 or batch % len(y):
        raise LonglagError(
            f"Cannot find {batch} samples, or their steps, in an output of shape {list(y.shape)}. "
            "Use gradient_flow, whose loss takes the output as it is."
        )
    return found[0]


def last_true(mask: Tensor) -> Tensor:
    """The index of the last true entry in each row, or 0."""
    return (mask * torch.arange(mask.shape[1], device=mask.device)).amax(1)


def _arranged(run: ModelRun, layer: str, lengths: Tensor, time: int) -> tuple[Tensor, bool]:
    model, y, batch = run.model, run.output, len(lengths)
    if type(model) in OWN:
        return y, True
    while type(y) in (tuple, list):
        y = y[0]
    if isinstance(y, PackedSequence):
        y = pad_packed_sequence(y, batch_first=True, total_length=time)[0]
    elif type(model) in TORCH:
        y = y[None] if y.dim() == 2 else y if model.batch_first else y.transpose(0, 1)
    else:
        y = next((value for value in leaves(y) if isinstance(value, Tensor)), None)
        if y is None:
            raise LonglagError(f"The output of {type(model).__name__} holds no tensor.")
        for view in _views(y, batch, time):
            if _has_steps(run, layer, view):
                return view, True
        if y.dim() and len(y) != batch and y.shape[:2] == (1, batch):
            y = y[0]
        if batch == 1 and y.shape[:1] != (1,):
            y = y[None]
        return y, False
    if isinstance(model, nn.RNNBase) and model.bidirectional:
        # Each direction's output is taken where it has read the whole sequence.
        forwards, backwards = y.chunk(2, -1)
        y = torch.cat([forwards, reverse(backwards, lengths)], -1)
    return y, True


def _views(y: Tensor, batch: int, time: int) -> Iterator[Tensor]:
    """Each way in which the sizes allow `y` to be read as `[batch, time, ...]`."""
    if y.shape[:2] == (batch, time):
        yield y
    if y.shape[:2] == (time, batch):
        yield y.transpose(0, 1)
    if y.dim() == 3 and y.shape[::2] == (batch, time):
        yield y.mT
    if y.shape[:1] == (batch * time,):
        yield y.unflatten(0, (batch, time))
        yield y.unflatten(0, (time, batch)).transpose(0, 1)


def _has_steps(run: ModelRun, layer: str, view: Tensor) -> bool:
    """Sizes can agree by chance, so ask autograd: a sample must depend on one sample of the layer at most.
    One number a step differs from as many features in that its first and last depend on other steps."""
    pieces = [call.y for call in run.record.calls if call.name == layer]
    pieces = pieces or [tap.y for tap in run.record.events if tap.name == layer]

    def reached(part: Tensor) -> Tensor:
        link = run.record.graph.link(part)
        found = dict(zip(link.cuts, link.vjp(torch.rand_like(part)), strict=True)) if link else {}
        gradients = [part.new_zeros(cut.shape) if (g := found.get(cut)) is None else g for cut in pieces]
        return (torch.cat(gradients, 1) != 0).flatten(2).any(2)

    if int(reached(view[0]).any(1).sum()) > 1:
        return False
    return view.dim() > 2 or view.shape[1] == 1 or not reached(view[:, 0]).equal(reached(view[:, -1]))
