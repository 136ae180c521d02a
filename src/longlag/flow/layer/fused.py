"""One layer's forward and backward pass on the engine's float64 kernel, many steps a call."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.engine.tap import Tapped
from longlag.flow.autograd import leaves, or_zeros, vjp
from longlag.flow.scaled import RANGE, LayerGradient, Scaled, common_exponent, decades_moved
from longlag.models.layers import Recurrent

MIN_LENGTH = 256
"""Shorter sequences would not repay compiling a kernel."""

STEPS, FEWEST_STEPS = 512, 32
"""Steps in a call. Where the gradient leaves float64's range in so many, they are halved."""


class _Piece(NamedTuple):
    """Steps `start` to `stop`, with autograd's graph from `x` and `first` to `y` and `last`."""

    start: int
    stop: int
    x: Tensor
    first: State
    y: Tensor
    last: State


class FusedRun:
    """A run over `x` to `y` and `last`. Raises `Unsupported` for a cell that the engine cannot fuse.

    The graphs of the last `kept_steps` steps are kept, and the others are made again when they are needed.
    """

    def __init__(
        self, cell: Cell, x: Tensor, first: State, lengths: Tensor, input_gradient: bool, kept_steps: int
    ) -> None:
        self._x, self._lengths, self._cell = x, lengths, Tapped(cell, input_gradient)
        self._layer = Recurrent(self._cell, "fused")
        self._pieces: list[_Piece | tuple[int, int, State]] = []
        batch, time, _ = x.shape
        self.y, self.last = x.new_empty(batch, time, cell.output_size), first
        count = math.ceil(time / STEPS)
        for start, stop in ((k * time // count, (k + 1) * time // count) for k in range(count)):
            piece = self._run(start, stop, self.last)
            self._pieces.append(piece if time - stop < kept_steps else (start, stop, self.last))
            self.y[:, start:stop] = piece.y.detach()
            self.last = tuple(part.detach() for part in piece.last)

    def backward(self, at_outputs: Scaled | None, at_last: Sequence[Scaled | None]) -> LayerGradient | None:
        """What `layer_backward` gives, or None if even short pieces take the gradient out of range."""
        norms = self._x.new_full((len(at_last), *self._x.shape[:2]), -math.inf)
        inputs = Scaled.zeros(self._x) if self._cell.input_gradient else None
        carried = [g or Scaled.zeros(part[:, None]) for g, part in zip(at_last, self.last, strict=True)]
        waiting = list(self._pieces)
        while waiting:
            piece = waiting.pop()
            start, stop = piece[:2]
            direct = at_outputs and at_outputs.span(start, stop)
            if all(g is None or g.exponent.isneginf().all() for g in (*carried, direct)):
                continue
            piece = piece if isinstance(piece, _Piece) else self._run(*piece)
            if (found := self._send_back(piece, direct, carried)) is not None:
                norms[:, :, start:stop], carried, at_inputs = found
                if inputs is not None and at_inputs is not None:
                    inputs.put(start, at_inputs)
            elif stop - start > FEWEST_STEPS:
                earlier = self._run(start, (start + stop) // 2, piece.first)
                waiting += [earlier, (earlier.stop, stop, earlier.last)]
            else:
                return None
        return LayerGradient(list(norms), list(carried), inputs)

    def _run(self, start: int, stop: int, state: State) -> _Piece:
        x, first = self._cell.with_meters(self._x[:, start:stop]).requires_grad_(), leaves(state)
        lengths = (self._lengths - start).clamp(0, stop - start)
        y, last = self._layer(x, first, lengths if lengths.min() < stop - start else None)
        return _Piece(start, stop, x, first, y, last)

    def _send_back(
        self, piece: _Piece, direct: Scaled | None, carried: list[Scaled]
    ) -> tuple[Tensor, list[Scaled], Scaled | None] | None:
        """The norms, and the gradients at the first state and the inputs. None if they came out of range."""
        batch, time = piece.y.shape[:2]
        # Column 0 stands for the state before the first step.
        entering = piece.x.new_full((batch, time + 1), -math.inf)
        if direct is not None:
            entering[:, 1:] = direct.exponent
        sources = torch.cat([entering, *(gradient.exponent for gradient in carried)], 1)
        entering[:, -1] = sources[:, time:].amax(1)
        unit = common_exponent(entering, 1)[:, None]
        if ((sources < unit - RANGE) & sources.isfinite()).any():
            return None
        seeds = [torch.zeros_like(piece.y)]
        if direct is not None and len(steps := (direct.exponent != -math.inf).any(0).nonzero()):
            start, stop = int(steps[0]), int(steps[-1]) + 1
            seeds[0][:, start:stop] = direct.span(start, stop).plain(unit)
        seeds += [gradient.plain(unit)[:, 0] for gradient in carried]
        wanted = piece.x, *piece.first
        at_x, *at_first = or_zeros(vjp([piece.y, *piece.last], seeds, wanted), wanted)
        padding = torch.arange(piece.start, piece.stop) >= self._lengths[:, None]
        norms = self._cell.log10_norms(at_x).permute(2, 0, 1)
        first = [Scaled.of(gradient[:, None], unit, copy=True) for gradient in at_first]
        before = torch.stack([gradient.exponent - unit for gradient in first])
        found, inputs = torch.cat([before, norms.masked_fill(padding, 0)], 2), None
        if self._cell.input_gradient:
            inputs = Scaled.of(at_x[..., : self._x.shape[2]], unit, copy=True)
            found = torch.cat(
                [found, torch.nn.functional.pad(inputs.exponent - unit, (1, 0), value=-math.inf)[None]]
            )
        if decades_moved(found, entering - unit) > RANGE:
            return None
        return norms + unit, first, inputs
