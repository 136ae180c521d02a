"""Finds the axes of batch and time in the output of a model that longlag did not write."""

import itertools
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
    """A model's first output. If `timed`, it is `[batch, time, ...]`, over the `live` steps of `layer`.

    A model that crops or resamples the layer's steps has another number of them.
    """

    layer: str
    live: Tensor
    values: Tensor
    timed: bool


def find_output(run: ModelRun) -> Output:
    """By the latest layer whose steps the output has. An output without steps goes by the top layer."""
    layers = {event.name: event for event in reversed(run.record.events)}
    found: list[Output] = []
    for name, event in layers.items():
        live = run.record.live(event)
        if found and found[0].timed:
            found.append(found[0]._replace(layer=name, live=live))
        else:
            found.append(Output(name, live, *_arranged(run, name, last_true(live) + 1, live.shape[1])))
        if found[-1].timed and found[-1].values.shape[:2] == live.shape:
            return found[-1]
    y, batch = found[0].values, len(found[0].live)
    if y.dim() == 0 or batch % len(y):
        raise LonglagError(
            f"Cannot find {batch} samples, or their steps, in an output of shape {list(y.shape)}. "
            "Use gradient_flow, whose loss takes the output as it is."
        )
    return found[0]


def layer_rows(run: ModelRun, output: Output) -> Tensor:
    """The layer's row for each row of the output. They differ where a model sorts its batch to pack it."""
    rows = torch.arange(len(output.live), device=output.live.device)
    if not output.timed or type(run.model) in (*OWN, *TORCH) or (output.live == output.live[0]).all():
        return rows
    # One backward pass tells each row of the layer one binary digit of its row in the output.
    sources = torch.zeros_like(rows)
    for digit in range((len(rows) - 1).bit_length()):
        chosen = output.values[(rows >> digit) % 2 == 1]
        sources += _reached(run, output.layer, chosen).any(1).long() << digit
    return sources.argsort() if sources.sort().values.equal(rows) else rows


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
        if (view := _with_steps(run, layer, y, batch, time)) is not None:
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


def _with_steps(run: ModelRun, layer: str, y: Tensor, batch: int, time: int) -> Tensor | None:
    """`y` as `[batch, steps, ...]`. Sizes can agree by chance, so autograd is asked: a sample must depend on
    one sample of the layer at most, and steps differ from features in that they depend on different steps."""
    by_size = None
    for view in _views(y, batch, time):
        if int(_reached(run, layer, view[0]).any(1).sum()) > 1:
            continue
        steps = view.shape[1]
        early, late = (_span(_reached(run, layer, view[:, t])) for t in (0, min(steps, time) - 1))
        if early and late and early != late:
            only_padding_follows = steps > time and not _reached(run, layer, view[:, time:]).any()
            return view[:, :time] if only_padding_follows else view
        # Behind attention over the whole sequence, say, every step of the output depends on all steps.
        if by_size is None and steps == time and (view.dim() > 2 or time == 1):
            by_size = view
    return by_size


def _views(y: Tensor, batch: int, time: int) -> Iterator[Tensor]:
    """Each way in which the sizes allow `y` to be read as `[batch, steps, ...]`."""
    for axes in itertools.permutations(range(y.dim()), 2):
        samples, steps = (y.shape[axis] for axis in axes)
        if samples == batch and (steps == time or (y.dim() > 2 and steps > 1)):
            yield y.movedim(axes, (0, 1))
    if y.shape[:1] == (batch * time,):
        yield y.unflatten(0, (batch, time))
        yield y.unflatten(0, (time, batch)).transpose(0, 1)


def _reached(run: ModelRun, layer: str, part: Tensor) -> Tensor:
    """Booleans, `[batch, time]`: the outputs of `layer` that `part` is computed from."""
    pieces = [call.y for call in run.record.calls if call.name == layer]
    pieces = pieces or [tap.y for tap in run.record.events if tap.name == layer]
    link = run.record.graph.link(part)
    found = dict(zip(link.cuts, link.vjp(torch.rand_like(part)), strict=True)) if link else {}
    gradients = [part.new_zeros(cut.shape) if (g := found.get(cut)) is None else g for cut in pieces]
    return (torch.cat(gradients, 1) != 0).flatten(2).any(2)


def _span(reached: Tensor) -> list[int]:
    """The first and the last step that is reached in any sample, if there is one."""
    steps = reached.any(0).nonzero()[:, 0].tolist()
    return steps[:1] + steps[-1:]
