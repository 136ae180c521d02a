"""The Jacobian of one step, as a map between flat real vectors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longlag.cell import State
from longlag.errors import LonglagError
from longlag.flow.autograd import cloned, leaves, or_zeros, vjp
from longlag.flow.layer.trajectory import Trajectory

ENTRIES = 2**22
"""How many entries of Jacobians are held at a time, unless a single one has more."""


class Points(NamedTuple):
    """Step `steps[k]` of sample `samples[k]`, for each k."""

    samples: Tensor
    steps: Tensor

    def take(self, chosen: Tensor | slice) -> "Points":
        return Points(self.samples[chosen], self.steps[chosen])

    def split(self, count: int) -> Iterator["Points"]:
        return (self.take(slice(k, k + count)) for k in range(0, len(self.steps), count))


class Linearised(NamedTuple):
    """A step at some points: `new`, `[points, size]`, was computed from the parts `old`."""

    old: list[Tensor]
    new: Tensor

    def backward(self, gradient: Tensor, create_graph: bool = False) -> Tensor:
        """`gradient`, `[points, size]`, times the Jacobian at each point."""
        return flat(or_zeros(vjp([self.new], [gradient], self.old, create_graph), self.old))


def every_nth(live: Tensor, every: int) -> Points:
    """The steps 0, `every`, ... that are not padding, ordered by step."""
    if every < 1:
        raise LonglagError(f"every must be at least 1, got {every}.")
    steps, samples = live[:, ::every].T.nonzero(as_tuple=True)
    return Points(samples, steps * every)


def one_step(run: Trajectory, x: Tensor, before: State) -> tuple[Linearised, Tensor]:
    """The step of a run's cell from `before`, over the parts that hold memory, and its output."""
    run.step.require_deterministic("the Jacobian of a step")
    before = leaves(before)
    with run.step.trial.precision:
        y, after = run.cell(x.clone(), cloned(before))
    return Linearised([before[k] for k in run.step.memory], flat([after[k] for k in run.step.memory])), y


def memory_size(run: Trajectory) -> int:
    """How many real numbers of memory one sample has."""
    return flat([run.first[k][:1] for k in run.step.memory]).shape[1]


def flat(parts: Sequence[Tensor]) -> Tensor:
    """The parts as one real `[batch, size]`."""
    real = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
    pieces = [part.reshape(len(part), math.prod(part.shape[1:])) for part in real]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def shaped(vectors: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `flat`."""
    pieces = vectors.split([part[0].numel() * (1 + part.is_complex()) for part in like], 1)
    return [
        (torch.complex(piece[:, ::2], piece[:, 1::2]) if part.is_complex() else piece).reshape(part.shape)
        for piece, part in zip(pieces, like, strict=True)
    ]
