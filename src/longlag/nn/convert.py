"""Turns the recurrent layers of any model into `longlag.nn`'s."""

import copy
import functools
import warnings
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from longlag.cell import describe
from longlag.errors import LonglagError
from longlag.models.layers import Engine
from longlag.nn.layers import REPLACEMENTS, Accelerated, checked_engine

Module = TypeVar("Module", bound=nn.Module)


def accelerate(model: Module, engine: Engine = "auto") -> Module:
    """Make every `nn.LSTM`, `nn.GRU` and `nn.RNN` in the model, or the model itself, one of `longlag.nn`'s.

    Only each layer's class changes. It stays the same object with the same parameters and hooks, so an
    optimizer that was built before goes on working. Returns `model`.
    """
    checked_engine(engine)
    layers = [module for module in _modules(model) if isinstance(module, tuple(REPLACEMENTS))]
    if not layers:
        warnings.warn(f"{type(model).__name__} holds no nn.LSTM, nn.GRU or nn.RNN to speed up.", stacklevel=2)
    for layer in layers:
        if not isinstance(layer, Accelerated):
            kind = _accelerated_class(parametrize.type_before_parametrizations(layer))
            if parametrize.is_parametrized(layer):
                # torch keeps parametrisations in a class on top, and removes them by returning to its base.
                kind = type(type(layer).__name__, (kind,), dict(vars(type(layer))))
            layer.__class__ = kind
        vars(layer)["engine"] = engine
    return model


def from_torch(module: Module, engine: Engine = "auto") -> Module:
    """`accelerate` on a deep copy. `module` is left as it was."""
    # A weight that is computed before each call, as by `weight_norm`, is a tensor that `deepcopy` refuses.
    held = (value for part in _modules(module) for value in vars(part).values())
    values = (item for value in held for item in (value if isinstance(value, list) else [value]))
    computed = {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and not v.is_leaf}
    return accelerate(copy.deepcopy(module, computed), engine)


def _modules(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise LonglagError(f"Expected a torch.nn.Module, got {describe(model)}.")
    return list(model.modules())


@functools.cache
def _accelerated_class(kind: type[nn.RNNBase]) -> type:
    """Our class for one of torch's. For a user's subclass, one whose `super().forward` leads to ours."""
    ours = next(ours for theirs, ours in REPLACEMENTS.items() if issubclass(kind, theirs))
    if kind in REPLACEMENTS:
        return ours

    def reduce(layer: nn.RNNBase, protocol: int) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this name leads to the user's class.
        return _new_layer, (kind,), layer.__getstate__()

    return type(kind.__name__, (kind, ours), {"__module__": kind.__module__, "__reduce_ex__": reduce})


def _new_layer(kind: type) -> object:
    return object.__new__(_accelerated_class(kind))
