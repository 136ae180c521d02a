"""Runs a very long batch without keeping the top layer's output at every step."""

import itertools

import torch
from torch import Tensor

from longlag.cell import State
from longlag.models.layers import Stack
from longlag.models.model import SequenceModel
from longlag.training.batches import ScoredBatch

# Over fewer steps than this, the outputs are too small to be worth a second call.
LONG = 8192


def scored_outputs(
    model: SequenceModel, x: Tensor, state: list[State] | None, scored: ScoredBatch
) -> tuple[Tensor, list[State]]:
    """The top layer's outputs at the scored steps, `[scored, width]`, and the last state."""
    stack, batch = model.stack, scored.batch
    # One step more is kept, since a call of a single step would run eagerly.
    start = int(batch.mask.any(0).byte().argmax()) - 1 if x.shape[1] > LONG else 0
    if start < LONG or type(stack) is not Stack:
        y, state = stack(x, state, batch.lengths)
        return scored.pick(y), state
    state = stack.advance(x[:, :start], state, _within(batch.lengths, 0, start))
    y, state = stack(x[:, start:], state, _within(batch.lengths, start, x.shape[1]))
    return y[scored.rows, scored.steps - start], state


def read_outputs(
    model: SequenceModel, x: Tensor, state: list[State] | None, lengths: Tensor | None
) -> tuple[Tensor, list[State]]:
    """The task's outputs at every step, and the last state. They are read out a stretch at a time."""
    time, outputs = x.shape[1], []
    count = max(1, time // LONG) if type(model.stack) is Stack else 1
    for start, stop in itertools.pairwise(time * k // count for k in range(count + 1)):
        y, state = model.stack(x[:, start:stop], state, _within(lengths, start, stop))
        outputs.append(model.read(y))
    return torch.cat(outputs, 1) if count > 1 else outputs[0], state or []


def _within(lengths: Tensor | None, start: int, stop: int) -> Tensor | None:
    return None if lengths is None else lengths.clamp(start, stop) - start
