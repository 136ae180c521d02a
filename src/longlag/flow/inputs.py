"""The gradient at each input step."""

import math
from dataclasses import dataclass

from torch import Tensor

from longlag.flow.gradient import Loss, output_gradient, sweep_layers
from longlag.flow.isolation import Model, isolated
from longlag.flow.scaled import Scaled
from longlag.flow.trajectory import run_layers
from longlag.models.layers import Lengths


@dataclass(frozen=True)
class InputGradient:
    """`log10_norm`, `[batch, time]`, is `nan` on padding and never underflows; `values` is like `x`."""

    log10_norm: Tensor
    values: Tensor

    def share(self, steps: Tensor) -> Tensor:
        """The part of each sample's summed norms that falls on `steps`, booleans `[batch, time]`."""
        logs = self.log10_norm.masked_fill(self.log10_norm.isnan(), -math.inf) * math.log(10)
        return (logs.softmax(1) * steps.to(logs)).sum(1)


def input_gradient(model: Model, x: Tensor, loss: Loss, lengths: Lengths = None) -> InputGradient:
    """The derivative of each sample's loss by each step of `x`. The arguments are `gradient_flow`'s."""
    with isolated(x):
        runs = run_layers(model, x, lengths, input_gradient=True)
        found = Scaled.zeros(runs[0].x)
        for index, span in sweep_layers(runs, output_gradient(runs[-1], loss)):
            if index == 0 and span.inputs is not None:
                found.put(span.start, span.inputs)
        return InputGradient(found.log10_norm().masked_fill(~runs[0].live, math.nan), found.plain())
