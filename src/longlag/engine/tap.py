"""Makes the gradient at every state come out of an ordinary backward pass, as that of some more inputs.

A tap hands on a value unchanged. Backwards it hands on the gradient too, and gives its square to a meter,
which is a column of the input. So any kernel can measure the gradient's norm at each step.
"""

import math
from typing import Any

import torch
from torch import Tensor

from longlag.cell import Cell, State

# A square has twice the exponent. Of these two scalings one stays in range for norms of 1e-270 to 1e270.
_DECADES = 120


@torch.library.custom_op("longlag::tap", mutates_args=())
def tap(value: Tensor, meter: Tensor, scale: Tensor) -> Tensor:
    return value.clone()


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.meter_shape = inputs[1].shape
    ctx.save_for_backward(inputs[2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    return gradient, (gradient * ctx.saved_tensors[0]).square().sum_to_size(ctx.meter_shape), None


tap.register_autograd(_backward, setup_context=_remember)


class Tapped(Cell):
    """A float64 cell whose input is followed by two meters for each part of its state.

    What the meters hold does not matter. Without `input_gradient`, none is computed for the cell's own input.
    """

    def __init__(self, cell: Cell, input_gradient: bool) -> None:
        self.state_names = cell.state_names
        super().__init__(cell.input_size + 2 * len(cell.state_names), cell.hidden_size)
        self.cell, self.input_gradient, self.output_size = cell, input_gradient, cell.output_size

    def initial_state(self, batch_size: int) -> State:
        return self.cell.initial_state(batch_size)

    def step(self, x: Tensor, state: State) -> State:
        meters, new = iter(x[:, self.cell.input_size :].unbind(1)), []
        for part in self.cell.step(self._own(x), state):
            for decades in (_DECADES, -_DECADES):
                part = tap(
                    part, next(meters).view(-1, *[1] * (part.dim() - 1)), x.new_full((), 10.0**decades)
                )
            new.append(part)
        return tuple(new)

    def output(self, x: Tensor, state: State) -> Tensor:
        return self.cell.output(self._own(x), state)

    def with_meters(self, x: Tensor) -> Tensor:
        """The input, `[batch, time, input]`, as this cell takes it."""
        return torch.nn.functional.pad(x, (0, self.input_size - self.cell.input_size))

    def log10_norms(self, input_gradient: Tensor) -> Tensor:
        """`[batch, time, parts]`, from the gradient at this cell's input. A gradient of zero gives -inf."""
        small, large = (
            (input_gradient[..., self.cell.input_size :].log10() / 2).unflatten(-1, (-1, 2)).unbind(-1)
        )
        return torch.where(small < math.inf, small - _DECADES, large + _DECADES)

    def _own(self, x: Tensor) -> Tensor:
        own = x[:, : self.cell.input_size]
        return own if self.input_gradient else own.detach()
