"""Truncated backpropagation through time."""

import torch
from torch import Tensor

from longlag.cell import State
from longlag.models.layers import Stack
from longlag.models.network import Network
from longlag.task import Batch


def run_truncated(
    stack: Stack | Network, x: Tensor, state: list[State] | None, batch: Batch, steps: int
) -> tuple[Tensor, list[State]]:
    """The stack's outputs and last state, with the gradient cut every `steps` steps.

    Cuts are counted back from each sample's own end, so that a loss there reaches `steps` inputs whatever
    the padding. The state itself crosses each cut, so the outputs are those of one whole pass.
    """
    time, lengths = x.shape[1], batch.lengths
    ends = torch.full((len(x),), time) if lengths is None else lengths
    # Moving each row left by the length of its first, partial chunk lines all cuts up.
    first = (ends - 1) % steps + 1
    index = (first[:, None] + torch.arange(max(time - 1, 0))).clamp(max=time - 1)
    rest = ends - first
    scored = batch.mask.gather(1, index) & (torch.arange(index.shape[1]) < rest[:, None])
    head = torch.arange(int(first.max())) < first[:, None]
    chunks = [(x[:, : head.shape[1]], first, batch.mask[:, : head.shape[1]] & head)]
    shifted = _take(x, index).split(steps, 1)
    for part, start in zip(shifted, range(0, int(rest.max()), steps), strict=False):
        chunks.append((part, (rest - start).clamp(0, steps), scored[:, start : start + steps]))

    outputs = []
    for part, live, mask in chunks:
        with torch.set_grad_enabled(bool(mask.any())):
            y, state = stack(part, state and detached(state), None if lengths is None else live)
        outputs.append(y)
    assert state is not None
    position = torch.arange(time).expand(len(x), time)
    position = torch.where(position < first[:, None], position, position - first[:, None] + head.shape[1])
    y = torch.cat(outputs, 1)
    return _take(y, position.clamp(max=y.shape[1] - 1)), state


def detached(state: list[State]) -> list[State]:
    return [tuple(part.detach() for part in layer) for layer in state]


def _take(x: Tensor, steps: Tensor) -> Tensor:
    """From `x`, `[batch, time, features]`, each row's own `steps`, `[batch, taken]`."""
    return x.gather(1, steps.to(x.device, non_blocking=True).unsqueeze(2).expand(-1, -1, x.shape[2]))
