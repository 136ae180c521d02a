"""Runs a model's own `forward` on a float64 copy, and records its recurrent layers."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from longlag.cell import State, describe
from longlag.errors import LonglagError
from longlag.flow.isolation import frozen_copy
from longlag.flow.network.calls import Calls
from longlag.flow.network.takeover import take_over
from longlag.flow.precision import Promoting, widened
from longlag.models.layers import Lengths, Recurrent, Stack
from longlag.models.network import Network
from longlag.nested import map_leaves
from longlag.nn.layers import REPLACEMENTS

States = State | Sequence[State | None] | Tensor | None
OWN = Recurrent, Stack, Network
TORCH = *REPLACEMENTS, *REPLACEMENTS.values()


@dataclass(frozen=True)
class ModelRun:
    """One forward pass of `copy`, `model` in float64. Of longlag's layers, `output` omits the state."""

    model: nn.Module
    copy: nn.Module
    record: Calls
    output: Any


def run_model(
    model: nn.Module,
    x: Any,
    lengths: Lengths = None,
    state: States = None,
    *,
    keywords: dict[str, Any] | None = None,
    prefix: str = "",
    taps: bool = True,
    kernels: bool = False,
    before: Callable[[nn.Module, Calls, tuple[Any, ...]], tuple[Any, ...]] | None = None,
) -> ModelRun:
    """Call it, and use its result, inside `isolated`. A plain tuple `x` holds several arguments.

    `before` may change the copy, and gives the arguments to use. `prefix` and `taps` are `take_over`'s,
    and `kernels` is that of `Calls`.
    """
    model = unwrapped(model)
    if not any(isinstance(part, (*OWN, nn.RNNBase)) for part in model.modules()):
        raise LonglagError(
            f"{type(model).__name__} holds no nn.LSTM, nn.GRU, nn.RNN or longlag.Recurrent, so there are no "
            "steps to probe. Wrap a cell in Recurrent, and give a scripted model as it was before."
        )
    copy, record = frozen_copy(model), Calls(kernels=kernels)
    entered = take_over(copy, record, prefix, taps)
    args, state, keywords = map_leaves(_constant, (x if type(x) is tuple else (x,), state, keywords or {}))
    if before is not None:
        args = before(copy, record, args)
    with torch.compiler.set_stance("force_eager"), Promoting():
        output = _called(model, copy, args, keywords, map_leaves(_constant, lengths), state)
    record.finished = True
    if missed := entered - record.paths:
        layer = model.get_submodule(min(missed))
        raise LonglagError(
            f"Cannot probe {min(missed) or 'the model'}: {type(layer).__name__}.forward never calls "
            "super().forward, so its steps cannot be seen."
        )
    if not record.calls and not any(isinstance(part, Network) for part in copy.modules()):
        raise LonglagError(f"{type(model).__name__} called none of its recurrent layers with gradients on.")
    own = isinstance(model, OWN) and type(output) is tuple
    return ModelRun(model, copy, record, output[0] if own else output)


def unwrapped(model: object) -> nn.Module:
    """The model inside a data-parallel wrapper, whose copy would join the other processes' collectives."""
    if not isinstance(model, nn.Module):
        raise LonglagError(f"Expected a torch.nn.Module, got {describe(model)}.")
    parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return unwrapped(model.module) if parallel else model


def _constant(value: Any) -> Any:
    """A float64 copy, since `forward` may write to its arguments."""
    return widened(value.detach().clone()) if isinstance(value, Tensor) else value


def _called(
    model: nn.Module,
    copy: nn.Module,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    lengths: Any,
    state: Any,
) -> Any:
    if type(model) in TORCH:
        return _called_torch(copy, args if state is None else (*args, state), keywords, lengths)
    accepted = inspect.signature(model.forward).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    for name, value in ("lengths", lengths), ("state", state):
        if value is not None:
            if name not in accepted and not open_ended:
                raise LonglagError(
                    f"{type(model).__name__}.forward has no argument {name!r}. "
                    "Give all of its arguments as a tuple in the place of x."
                )
            keywords[name] = value
    return copy(*args, **keywords)


def _called_torch(layer: Any, args: tuple[Any, ...], keywords: dict[str, Any], lengths: Any) -> Any:
    """torch's layers have no `lengths`, so the batch is packed for them and padded again."""
    if lengths is None:
        return layer(*args, **keywords)
    x, lengths = args[0], torch.as_tensor(lengths).cpu()
    if isinstance(x, PackedSequence) or x.dim() != 3:
        raise LonglagError("lengths go with a padded batch, and x is packed or a single sequence.")
    batch, time = x.shape[:2] if layer.batch_first else x.shape[1::-1]
    if lengths.shape != (batch,) or not 1 <= int(lengths.min()) <= int(lengths.max()) <= time:
        raise LonglagError(f"Expected {batch} lengths between 1 and {time}, got {lengths.tolist()}.")
    packed = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    y, last = layer(packed, *args[1:], **keywords)
    return pad_packed_sequence(y, layer.batch_first, total_length=time)[0], last
