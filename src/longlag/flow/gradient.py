"""The gradient of a per-sample loss at every timestep."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from longlag.cell import describe
from longlag.errors import LonglagError
from longlag.flow.isolation import isolated
from longlag.flow.network.backward import Backward, Visit, backward
from longlag.flow.network.calls import Calls
from longlag.flow.network.forward import ModelRun, States, run_model
from longlag.flow.precision import Promoting
from longlag.flow.scaled import Scaled, joint_log10_norm
from longlag.models.layers import Lengths

Loss = Callable[[Any], Tensor]


@dataclass(frozen=True)
class GradientFlow:
    """`log10_norm[layer, state]` is `[batch, time]`: `-inf` where the gradient is zero, `nan` on padding.

    `constant` lists the parts that no input reaches, such as a dropout mask.
    """

    log10_norm: dict[tuple[str, str], Tensor]
    constant: set[tuple[str, str]] = field(default_factory=set)

    def whole_state(self) -> Tensor:
        """log10 of the norm over all layers and parts together, but for the `constant` ones."""
        norms = [norm for key, norm in self.log10_norm.items() if key not in self.constant]
        if len({norm.shape for norm in norms}) > 1:
            raise LonglagError("The layers ran over batches of different shapes, so they share no step.")
        return joint_log10_norm(norms)


def gradient_flow(
    model: nn.Module, x: Any, loss: Loss, lengths: Lengths = None, *, state: States = None
) -> GradientFlow:
    """The norm of the total derivative of each sample's loss by each part of the state, at every step.

    `model` is any module that holds torch's recurrent layers or longlag's. `x` is its input, or a tuple of
    its arguments. `loss` maps its output to `[batch]`; of a `Recurrent` or a `Stack`, that is the outputs
    alone, `[batch, time, output]`. The probe runs on a float64 copy in evaluation mode, and leaves the model
    and the random streams as they were.
    """
    with isolated(x):
        run = run_model(model, x, lengths, state, kernels=True)
        norms = loss_backward(run, loss).log10_norm
        flipped = {call.name: call for call in run.record.calls if call.place.reverse}
        in_order = {
            (layer, part): flipped[layer].in_time_order(norm) if layer in flipped else norm
            for (layer, part), norm in norms.items()
        }
        return GradientFlow(in_order, constant_parts(run.record))


def loss_backward(run: ModelRun, loss: Loss, visit: Visit | None = None) -> Backward:
    """The backward pass of a loss on the model's output."""
    batch = (run.record.calls or run.record.events[::-1])[0].y.shape[0]
    value = _loss_value(run, loss, batch)
    ones = Scaled.of(torch.ones_like(value)[:, None])
    return backward(run.record, run.record.graph.link(value), ones, visit)


def _loss_value(run: ModelRun, loss: Loss, batch: int) -> Tensor:
    try:
        return per_sample(loss, run.output, batch)
    except (TypeError, AttributeError, LonglagError):
        # One of torch's layers gives a pair, and a loss that cannot take it may be meant for the outputs.
        if isinstance(run.model, nn.RNNBase):
            with suppress(Exception):
                return per_sample(loss, run.output[0], batch)
        raise


def per_sample(loss: Loss, output: Any, batch: int) -> Tensor:
    """The loss, `[samples]`. A layer's `batch` may hold several sequences of each sample."""
    with Promoting():
        value = loss(output)
    if isinstance(value, Tensor) and value.dim() == 0 and batch == 1:
        value = value[None]
    if not isinstance(value, Tensor) or value.dim() != 1 or batch % len(value) or len(value) == 1 < batch:
        raise LonglagError(
            f"The loss must give one value per sample, shape [{batch}], got {describe(value)}. "
            "Do not reduce over the batch."
        )
    return value


def constant_parts(record: Calls) -> set[tuple[str, str]]:
    """Their gradient adds up over all later steps, and would pass for memory."""
    return {
        (call.name, call.run.cell.state_names[k])
        for call in record.calls
        for k in call.run.step.parts
        if k not in call.run.step.memory
    }
