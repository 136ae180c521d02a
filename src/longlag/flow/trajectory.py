"""The forward pass of a probe: a float64 copy of each layer, run in blocks of steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.cell import State, check_state_names, describe
from longlag.errors import LonglagError
from longlag.flow.isolation import Model, frozen_copy, layers_of, widened
from longlag.flow.step import autograd_step, continuous, replayed_step, trial
from longlag.models.layers import Lengths, Recurrent

BLOCK = 128
"""Steps between two rescalings: enough to hide their cost, and few enough to stay in range as a rule."""

SAVED_BYTES = 2**30
"""Roughly what a layer may keep for the way back. Blocks beyond it are run again on demand."""

States = State | Sequence[State | None] | None


class Block(NamedTuple):
    """For each of some steps: its output, its new state, and what its derivative needs."""

    outputs: Sequence[Tensor]
    states: Sequence[State]
    saved: Sequence[Any]


class Trajectory:
    """One layer's run over `x`, `[batch, time, input]`, with its outputs in `y`.

    With `keep_states`, `before` holds each part of the state that goes into each step, `[batch, time, ...]`.

    Samples are independent and the weights are frozen, so a finished sample simply runs on over zeros. The
    sweep cuts its gradient once, where it ends, which is far cheaper than masking every step.
    """

    def __init__(
        self,
        layer: Recurrent,
        x: Tensor,
        state: State | None,
        lengths: Lengths,
        input_gradient: bool,
        keep_states: bool,
    ) -> None:
        self.cell = frozen_copy(layer.cell)
        check_state_names(self.cell)
        state, checked = Recurrent(self.cell).checked(x, state, lengths)
        batch, time, _ = x.shape
        if batch == 0 or time == 0:
            raise LonglagError(f"A probe needs at least one sample and one step, got {describe(x)}.")
        self.lengths = torch.full((batch,), time, device=x.device) if checked is None else checked
        self.live = torch.arange(time, device=x.device) < self.lengths[:, None]
        self.x = (
            widened(x).detach() if checked is None else widened(x).detach().where(self.live[..., None], 0)
        )
        self.input_gradient = input_gradient
        self.first = state = tuple(widened(part).detach().to(x.device).contiguous() for part in state)
        self.differentiable = [k for k, part in enumerate(state) if continuous((part,))]
        self.precision, writes = trial(self.cell, self.x[:, 0], state)
        reference = autograd_step(self.cell, self.precision, writes, input_gradient)
        self.step = replayed_step(reference, self.cell, self.x[:, 0], state)
        self.starts = range(0, time, BLOCK)
        self.y = self.x.new_empty(batch, time, self.cell.output_size)
        self._checkpoints: dict[int, tuple[State, Tensor]] = {}
        self._saved: dict[int, Sequence[Any]] = {}
        # A step saves some five tensors of the state's size, each with a header worth about 100 numbers.
        step_bytes = 8 * 5 * sum(part.numel() + 100 for part in state)
        self.before: State = ()
        if keep_states:
            self.before = tuple(part.new_empty(batch, time, *part.shape[1:]) for part in state)
        for start in self.starts:
            self._checkpoints[start] = state, _rng_state(x.device)
            block = self._run(start)
            if (time - start) * step_bytes <= SAVED_BYTES:
                self._saved[start] = block.saved
            self.y[:, start : start + BLOCK] = torch.stack(list(block.outputs)).transpose(0, 1)
            for k, kept in enumerate(self.before):
                old = [parts[k].detach() for parts in (state, *block.states[:-1])]
                kept[:, start : start + BLOCK] = torch.stack(old, 1)
            state = block.states[-1]
        if checked is not None:
            self.y.masked_fill_(~self.live[..., None], 0)

    def saved(self, start: int) -> Sequence[Any]:
        """What the derivative of each step needs, in the block that begins at `start`."""
        return self._saved.get(start) or self._run(start).saved

    def _run(self, start: int) -> Block:
        state, rng_state = self._checkpoints[start]
        # A cell that draws noise must draw the same again.
        _set_rng_state(rng_state, self.x.device)
        forward, results = self.step.forward, []
        with self.step.context():
            for x in self.x[:, start : start + BLOCK].transpose(0, 1).contiguous().unbind():
                results.append(forward(x, state))
                state = results[-1][1]
        return Block(*zip(*results, strict=True))


def run_layers(
    model: Model,
    x: Tensor,
    lengths: Lengths = None,
    state: States = None,
    *,
    input_gradient: bool = False,
    keep_states: bool = False,
) -> list[Trajectory]:
    """The trajectory of each layer, from the bottom up. Call it, and use them, inside `isolated`."""
    layers = layers_of(model)
    firsts: Any = (
        [None] * len(layers) if state is None else [state] if isinstance(model, Recurrent) else state
    )
    if not isinstance(firsts, tuple | list) or len(firsts) != len(layers):
        raise LonglagError(f"Expected a list of {len(layers)} states, one per layer, got {describe(state)}.")
    runs: list[Trajectory] = []
    for layer, first in zip(layers, firsts, strict=True):
        runs.append(Trajectory(layer, x, first, lengths, input_gradient, keep_states))
        x, input_gradient = runs[-1].y, True
    return runs


def _rng_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_rng_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
