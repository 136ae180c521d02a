"""The forward pass of a probe: a float64 copy of each layer, run in blocks of steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.cell import State, describe
from longlag.errors import LonglagError
from longlag.flow.isolation import Model, Promoting, frozen_copy, layers_of, widened
from longlag.flow.scaled import rows
from longlag.layers import Lengths, Recurrent

BLOCK = 128
"""Steps in one autograd graph: enough to hide the cost of a call, few enough to stay in range as a rule."""

GRAPH_BYTES = 2**29
"""Roughly what a layer's graphs may hold. The blocks beyond it are run again when the sweep gets to them."""

States = State | Sequence[State | None] | None


class Block(NamedTuple):
    """The graph of some steps. `states[k]` goes into step k of them, and `states[k + 1]` comes out."""

    inputs: list[Tensor]
    states: list[State]
    outputs: list[Tensor]


class Trajectory:
    """One layer's run over `x`, `[batch, time, input]`, with its outputs in `y`.

    Samples are independent and the weights are frozen, so a finished sample simply runs on over zeros. Its
    gradient is cut once, where it ends, which is far cheaper than masking every step.
    """

    def __init__(
        self,
        layer: Recurrent,
        x: Tensor,
        state: State | None,
        lengths: Lengths,
        *,
        input_gradient: bool,
        graphs: bool = True,
    ) -> None:
        self.cell = frozen_copy(layer.cell)
        first, checked = Recurrent(self.cell).checked(x, state, lengths)
        batch, time, _ = x.shape
        if batch == 0 or time == 0:
            raise LonglagError(f"A probe needs at least one sample and one step, got {describe(x)}.")
        self.lengths = torch.full((batch,), time, device=x.device) if checked is None else checked
        self.live = torch.arange(time, device=x.device) < self.lengths[:, None]
        self.x = widened(x).detach().where(self.live[..., None], 0)
        self.input_gradient = input_gradient
        self._ends = set(self.lengths.tolist())
        first = tuple(widened(part).detach().to(x.device) for part in first)
        self.differentiable = [k for k, part in enumerate(first) if _continuous(part)]
        self.precision = self._precision(first)
        self.y = self.x.new_empty(batch, time, self.cell.output_size)
        self._firsts: dict[int, tuple[State, Tensor]] = {}
        self._blocks: dict[int, Block] = {}
        # A step saves some ten tensors of the state's size, and its nodes take about as much as 1,000 numbers.
        step_bytes = 8 * 10 * (sum(part.numel() for part in first) + 200)
        for start in self.starts:
            self._firsts[start] = first, _rng_state(x.device)
            keep = graphs and (time - start) * step_bytes <= GRAPH_BYTES
            with torch.set_grad_enabled(keep):
                block = self._run(start)
            if keep:
                self._blocks[start] = block
            with torch.no_grad():
                self.y[:, start : start + BLOCK] = torch.stack(block.outputs, 1)
            first = tuple(part.detach() for part in block.states[-1])
        self.y.masked_fill_(~self.live[..., None], 0)

    @property
    def starts(self) -> range:
        """The first step of each block."""
        return range(0, self.x.shape[1], BLOCK)

    def block(self, start: int) -> Block:
        """The block that begins at step `start`."""
        if start in self._blocks:
            return self._blocks[start]
        # A cell that draws noise must draw the same again.
        _set_rng_state(self._firsts[start][1], self.x.device)
        return self._run(start)

    @torch.no_grad()
    def states(self) -> State:
        """Each part of the state before every step and after the last, `[batch, time + 1, ...]`."""
        pieces = [tuple(part[:, None] for part in self._firsts[0][0])]
        for start in self.starts:
            after = self.block(start).states[1:]
            pieces.append(tuple(torch.stack(part, 1) for part in zip(*after, strict=True)))
        return tuple(torch.cat(part, 1) for part in zip(*pieces, strict=True))

    def _precision(self, state: State) -> AbstractContextManager[Any]:
        """Check one step's shapes, and find whether the cell makes float32 constants that need promoting."""
        with torch.no_grad():
            try:
                self.cell(self.x[:, 0].clone(), tuple(part.clone() for part in state))
            except RuntimeError:
                with Promoting():
                    self.cell(self.x[:, 0], state)
                return Promoting()
        return nullcontext()

    def _run(self, start: int) -> Block:
        step, output = self.cell.step, self.cell.output
        tracked = torch.is_grad_enabled()
        inputs = list(self.x[:, start : start + BLOCK].transpose(0, 1).contiguous().unbind())
        if tracked and self.input_gradient:
            inputs = [x.detach().requires_grad_() for x in inputs]
        state = self._firsts[start][0]
        if tracked:
            state = _boundary(state)
        states, outputs = [state], []
        with self.precision:
            for t, x in enumerate(inputs, start):
                if t in self._ends:
                    state = tuple(part.where(rows(self.live[:, t], part), part.detach()) for part in state)
                state = _boundary(step(x, state)) if tracked else step(x, state)
                states.append(state)
                outputs.append(output(x, state))
        return Block(inputs, states, outputs)


def run_layers(
    model: Model,
    x: Tensor,
    lengths: Lengths = None,
    state: States = None,
    *,
    input_gradient: bool = False,
    graphs: bool = True,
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
        runs.append(Trajectory(layer, x, first, lengths, input_gradient=input_gradient, graphs=graphs))
        x, input_gradient = runs[-1].y, True
    return runs


def _boundary(state: State) -> State:
    """A node of its own for each part, so that its gradient leaves out routes inside the step that made it."""
    return tuple(
        [
            part[...] if part.requires_grad else part.detach().requires_grad_(_continuous(part))
            for part in state
        ]
    )


def _continuous(part: Tensor) -> bool:
    return part.is_floating_point() or part.is_complex()


def _rng_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_rng_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
