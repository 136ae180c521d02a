"""The forward pass of one layer in float64, in blocks of steps that can be run again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.cell import State
from longlag.engine.graph import Unsupported
from longlag.flow.autograd import cloned, contiguous
from longlag.flow.layer import fused
from longlag.flow.layer.step import Step
from longlag.flow.layer.trial import Snapshot

BLOCK = 128
"""Steps between two rescalings: enough to hide their cost, and few enough to stay in range as a rule."""

BLOCK_NUMBERS = 2**21
"""The states of a block hold about this many numbers at most, so a large state has shorter blocks."""

SAVED_BYTES = 2**30
"""Roughly what a layer may keep for the backward pass. Blocks beyond it are run again on demand."""


class Block(NamedTuple):
    """For each of some steps: its new state, and what its derivative needs."""

    states: Sequence[State]
    saved: Sequence[Any]


class Trajectory:
    """A run over `x`, `[batch, time, input]`, from the state `first`, to the outputs `y` and `last`.

    Samples are independent and the weights are constant, so a finished sample simply runs on over zeros. The
    backward pass cuts its gradient once, where it ends, which is far cheaper than masking every step.

    With `kernel`, a long sequence goes to the engine if it can, and single steps are only taken if asked for.
    """

    def __init__(self, step: Step, x: Tensor, first: State, lengths: Tensor, kernel: bool = False) -> None:
        batch, time, _ = x.shape
        self.step, self.cell, self.lengths = step, step.cell, lengths
        self.live = torch.arange(time, device=x.device) < lengths[:, None]
        self.x = x.new_empty(time, batch, x.shape[2]).transpose(0, 1).copy_(x.detach())
        self.first = contiguous([part.detach().clone() for part in first])
        if lengths.min() < time:
            self.x.masked_fill_(~self.live[..., None], 0)
        numbers = sum(part.numel() for part in first)
        self.block_size = min(BLOCK, max(BLOCK_NUMBERS // max(numbers, 1), 8))
        self._checkpoints: dict[int, tuple[State, Snapshot]] = {}
        self._kept: dict[int, Block] = {}
        self._latest: dict[int, Block] = {}
        # A large state is computed again about as fast as it is written to fresh memory and read back.
        budget = SAVED_BYTES if self.block_size == BLOCK else SAVED_BYTES // 8
        # A step saves some five tensors of the state's size, each with a header worth about 100 numbers.
        self._kept_steps = budget // (8 * 5 * (numbers + 100 * len(first)))
        self.fused: fused.FusedRun | None = None
        if kernel and time >= fused.MIN_LENGTH and step.fusable:
            with suppress(Unsupported):
                arguments = self.x, self.first, lengths, step.input_gradient, self._kept_steps
                self.fused, step.traced = fused.FusedRun(self.cell, *arguments), True
        self.y, self.last = self._take_steps() if self.fused is None else (self.fused.y, self.fused.last)

    def _take_steps(self) -> tuple[Tensor, State]:
        """The outputs and the last state. A checkpoint is kept of each block."""
        (batch, time), lengths, state = self.live.shape, self.lengths, self.first
        y, last, ends = (
            self.x.new_empty(batch, time, self.cell.output_size),
            cloned(state),
            set(lengths.tolist()),
        )
        for start in range(0, time, self.block_size):
            self._checkpoints[start] = state, self.step.snapshot()
            outputs, block = self._run(start)
            if time - start <= self._kept_steps:
                self._kept[start] = block
            y[:, start : start + len(outputs)] = torch.stack(outputs).transpose(0, 1)
            for end in ends.intersection(range(start + 1, start + len(outputs) + 1)):
                for part, new in zip(last, block.states[end - start - 1], strict=True):
                    part[lengths == end] = new.detach()[lengths == end]
            state = block.states[-1]
        return y if ends == {time} else y.masked_fill_(~self.live[..., None], 0), last

    def saved(self, start: int, stop: int) -> Sequence[Any]:
        """What the derivatives of these steps need. They lie in one block."""
        first = start - start % self.block_size
        return self._block(first).saved[start - first : stop - first]

    def state_before(self, t: int) -> State:
        """The state that goes into step `t`, or that comes out of the step before."""
        if t == 0:
            return self.first
        if t in self._checkpoints:
            return self._checkpoints[t][0]
        return self._block((t - 1) // self.block_size * self.block_size).states[(t - 1) % self.block_size]

    def states_before(self, steps: Sequence[int]) -> State:
        """Each part of the state that goes into each of `steps`, `[batch, steps, ...]`."""
        found = tuple(part.new_empty(len(part), len(steps), *part.shape[1:]) for part in self.first)
        for start in range(0, len(steps), self.block_size):
            states = map(self.state_before, steps[start : start + self.block_size])
            for whole, parts in zip(found, zip(*states, strict=True), strict=True):
                whole[:, start : start + len(parts)] = torch.stack(parts, 1).detach()
        return found

    def states_at(self, samples: Tensor, steps: Tensor) -> State:
        """Each part of the state that goes into step `steps[k]` of sample `samples[k]`."""
        found = tuple(part.new_empty(len(samples), *part.shape[1:]) for part in self.first)
        for t in steps.unique().tolist():
            (chosen,) = (steps == t).nonzero(as_tuple=True)
            for whole, part in zip(found, self.state_before(t), strict=True):
                whole[chosen] = part.detach()[samples[chosen]]
        return found

    def inputs_again(self) -> Iterator[Tensor]:
        """Each step's input, after setting the random streams and the cell as they were at the start."""
        if self._checkpoints:
            self._checkpoints[0][1].restore()
        return iter(self.x.unbind(1))

    def _block(self, start: int) -> Block:
        if not self._checkpoints:
            self._take_steps()
        if start not in self._kept and start not in self._latest:
            self._latest.clear()
            self._checkpoints[start][1].restore()  # a cell that draws noise must draw the same again
            self._latest[start] = self._run(start)[1]
        return self._kept.get(start) or self._latest[start]

    def _run(self, start: int) -> tuple[tuple[Tensor, ...], Block]:
        state, results = self._checkpoints[start][0], []
        forward = self.step.functions.forward
        with self.step.functions.context():
            for x in self.x[:, start : start + self.block_size].unbind(1):
                results.append(forward(x, state))
                state = results[-1][1]
        outputs, states, saved = zip(*results, strict=True)
        return outputs, Block(states, saved)
