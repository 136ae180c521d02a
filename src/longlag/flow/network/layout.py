"""Finds the axes of batch and time in the output of a model that longlag did not write."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from longlag.errors import LonglagError
from longlag.flow.network.forward import OWN, TORCH, ModelRun
from longlag.models.bidirectional import reverse
from longlag.nested import leaves


def output_steps(run: ModelRun, lengths: Tensor, time: int) -> tuple[Tensor, bool]:
    """The model's first output as `[batch, time, ...]` and True, or if it has no steps, itself and False.

    `lengths` and `time` are the top layer's.
    """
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
            if _has_steps(run, view):
                return view, True
        if y.dim() and len(y) != batch and y.shape[:2] == (1, batch):
            y = y[0]
        if batch == 1 and y.shape[:1] != (1,):
            y = y[None]
        if y.dim() == 0 or batch % len(y):
            raise LonglagError(
                f"Cannot find {batch} samples, or their {time} steps, in an output of shape {list(y.shape)}. "
                "Use gradient_flow, whose loss takes the output as it is."
            )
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


def _has_steps(run: ModelRun, view: Tensor) -> bool:
    """Sizes can agree by chance, so ask autograd. A sample must depend on one sample of the top layer, and
    its first step on other steps than its last."""
    graph, top = run.record.graph, run.record.events[-1].y

    def reached(part: Tensor) -> Tensor:
        link = graph.link(part)
        found = dict(zip(link.cuts, link.vjp(torch.rand_like(part)), strict=True)) if link else {}
        gradient = found.get(top)
        return torch.zeros(top.shape[:2]).bool() if gradient is None else (gradient != 0).flatten(2).any(2)

    if int(reached(view[0]).any(1).sum()) > 1:
        return False
    return view.shape[1] == 1 or not reached(view[:, 0]).equal(reached(view[:, -1]))
