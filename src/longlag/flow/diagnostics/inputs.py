"""The gradient at each input step."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from longlag.flow.gradient import Loss, loss_backward
from longlag.flow.isolation import isolated
from longlag.flow.layer.step import NotMeasurable
from longlag.flow.network.backward import INPUT, Backward
from longlag.flow.network.calls import Calls
from longlag.flow.network.forward import ModelRun, run_model
from longlag.flow.precision import without_promotion
from longlag.models.layers import Lengths

_NAME = "the input"


@dataclass(frozen=True)
class InputGradient:
    """`log10_norm`, `[batch, time]`, is `nan` on padding and never underflows; `values` is like `x`."""

    log10_norm: Tensor
    values: Tensor

    def share(self, steps: Tensor) -> Tensor:
        """The part of each sample's summed norms that falls on `steps`, booleans `[batch, time]`."""
        logs = self.log10_norm.masked_fill(self.log10_norm.isnan(), -math.inf) * math.log(10)
        return (logs.softmax(1) * steps.to(logs)).sum(1)


def input_gradient(model: nn.Module, x: Any, loss: Loss, lengths: Lengths = None) -> InputGradient:
    """The derivative of each sample's loss by each step of `x`. The arguments are `gradient_flow`'s.

    Of several arguments it takes the first. Of integers, it takes what the first embedding makes of them.
    """
    with isolated(x):
        run = run_model(model, x, lengths, kernels=True, before=tap_input)
        return at_input(run, loss_backward(run, loss))


def tap_input(model: nn.Module, record: Calls, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`run_model`'s `before`, which makes the model's input the first tap."""

    def tapped(x: Tensor) -> Tensor:
        return record.tap(_NAME, x[None])[0] if x.dim() == 2 else record.tap(_NAME, x)

    def embedded(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output if record.events else without_promotion(partial(tapped, output))

    x = args[0]
    if isinstance(x, PackedSequence):
        padded, lengths = pad_packed_sequence(x, batch_first=True)
        return pack_padded_sequence(tapped(padded), lengths, True, enforce_sorted=False), *args[1:]
    if isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1:
        return tapped(x), *args[1:]
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(embedded)
    return args


def at_input(run: ModelRun, found: Backward) -> InputGradient:
    """The result of a run that was tapped by `tap_input`."""
    tap, *later = run.record.events
    if not later or tap.name != _NAME or found.first_tap is None:
        raise NotMeasurable(
            "The model's input is neither a sequence of floats nor embedded by an nn.Embedding."
        )
    norm, live = found.log10_norm[_NAME, INPUT], run.record.live(later[0])
    if norm.shape not in (live.shape, live.T.shape):
        raise NotMeasurable(
            f"The input begins with the sizes {list(norm.shape)}, and layer {later[0].name} ran "
            f"{len(live)} sequences of {live.shape[1]} steps, so the input's own steps are not known."
        )
    time_first = norm.shape != live.shape
    if norm.shape == live.T.shape == live.shape and (link := later[0].x) and tap.y in link.cuts:
        seed = torch.zeros(link.shape, dtype=torch.float64, device=live.device)
        seed[0] = torch.rand_like(seed[0])
        reached = link.vjp(seed)[link.cuts.index(tap.y)]
        time_first = reached is not None and bool(reached[1:].any())
    norm = norm.T if time_first else norm
    # Padding that the model reads, or samples that it sorts, can have a gradient where the layer has none.
    return InputGradient(norm.masked_fill(~live & (norm == -math.inf), math.nan), found.first_tap.plain())
