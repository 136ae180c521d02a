"""The gradient of a per-sample loss at every timestep."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longlag.cell import describe
from longlag.errors import LonglagError
from longlag.flow.isolation import Model, Promoting, isolated
from longlag.flow.scaled import Scaled, joint_log10_norm
from longlag.flow.sweep import Span, sweep
from longlag.flow.trajectory import States, Trajectory, run_layers
from longlag.models.layers import Lengths

Loss = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class GradientFlow:
    """`log10_norm[layer, state]` is `[batch, time]`: `-inf` where the gradient is zero, `nan` on padding."""

    log10_norm: dict[tuple[str, str], Tensor]

    def whole_state(self) -> Tensor:
        """log10 of the norm over all layers and parts together, `[batch, time]`."""
        return joint_log10_norm(list(self.log10_norm.values()))


class LayerGradients(NamedTuple):
    """At every step: the total gradient at each differentiable part of the state, and that at the output."""

    states: list[Scaled]
    outputs: Scaled


def gradient_flow(
    model: Model, x: Tensor, loss: Loss, lengths: Lengths = None, *, state: States = None
) -> GradientFlow:
    """The norm of the total derivative of each sample's loss by each part of the state, at every step.

    `x` is `[batch, time, input]`, and `loss` maps the outputs, `[batch, time, output]`, to `[batch]`. The
    probe runs on a float64 copy in evaluation mode, and leaves the model and the random streams as they were.
    """
    with isolated(x):
        runs = run_layers(model, x, lengths, state)
        return flow_of(runs, output_gradient(runs[-1], loss))


def output_gradient(top: Trajectory, loss: Loss) -> Scaled:
    """The direct derivative of the loss by the top layer's outputs."""
    gradient = loss_gradient(top.y, loss)
    return Scaled.of(gradient if top.live.all() else gradient.masked_fill_(~top.live[..., None], 0))


def loss_gradient(y: Tensor, loss: Loss) -> Tensor:
    """The derivative of each sample's loss by `y`, in a tensor that nothing else holds."""
    y = y.detach().requires_grad_()
    with Promoting():
        value = loss(y)
    if not isinstance(value, Tensor) or value.shape != y.shape[:1]:
        raise LonglagError(
            f"The loss must give one value per sample, shape [{len(y)}], got {describe(value)}. "
            "Do not reduce over the batch."
        )
    if value.requires_grad:
        value.sum().backward(inputs=[y])
    if y.grad is None:
        raise LonglagError("The loss has no gradient by the outputs. Compute it from them without detaching.")
    return y.grad


def flow_of(runs: list[Trajectory], incoming: Scaled) -> GradientFlow:
    """The flow that `incoming`, a gradient at the top layer's outputs, sets off."""
    blank = torch.full_like(incoming.exponent, -math.inf)
    norms = {(str(k), name): blank.clone() for k, run in enumerate(runs) for name in run.cell.state_names}
    for index, span in sweep_layers(runs, incoming):
        run = runs[index]
        for k, part in zip(run.differentiable, span.states, strict=True):
            norms[str(index), run.cell.state_names[k]][:, span.start : span.stop] = part.log10_norm()
    return GradientFlow({key: norm.masked_fill_(~runs[0].live, math.nan) for key, norm in norms.items()})


def layer_gradients(runs: list[Trajectory], incoming: Scaled) -> list[LayerGradients]:
    """The gradients themselves, not only their norms. The runs must have kept their states."""
    outputs = [*(Scaled.zeros(run.x) for run in runs[1:]), incoming]
    states = [[Scaled.zeros(run.before[k]) for k in run.differentiable] for run in runs]
    for index, span in sweep_layers(runs, incoming):
        for whole, piece in zip(states[index], span.states, strict=True):
            whole.put(span.start, piece)
        if index and span.inputs is not None:
            outputs[index - 1].put(span.start, span.inputs)
    return list(map(LayerGradients, states, outputs))


def sweep_layers(runs: list[Trajectory], incoming: Scaled) -> Iterator[tuple[int, Span]]:
    """Each span with the index of its layer, from the top layer down."""
    for index, run in reversed(list(enumerate(runs))):
        below = Scaled.zeros(run.x) if index else incoming
        for span in sweep(run, incoming):
            if index and span.inputs is not None:
                below.put(span.start, span.inputs)
            yield index, span
        incoming = below
