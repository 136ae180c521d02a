"""Float64 copies of a model, and the context in which probing them disturbs nothing."""

import copy
import pickle
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from longlag.flow.precision import widened
from longlag.nested import leaves

Module = TypeVar("Module", bound=nn.Module)


class Stream(NamedTuple):
    """How to read and to set the state of a generator of random numbers."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]

    def is_at(self, state: Any) -> bool:
        now = self.get()
        return now.equal(state) if isinstance(now, Tensor) else pickle.dumps(now) == pickle.dumps(state)


def torch_streams(device: torch.device) -> list[Stream]:
    streams = [Stream(torch.get_rng_state, torch.set_rng_state)]
    if device.type == "cuda":
        get, set_ = torch.cuda.get_rng_state, torch.cuda.set_rng_state
        streams.append(Stream(partial(get, device), partial(set_, device=device)))
    return streams


def other_streams(module: nn.Module | None = None) -> list[Stream]:
    """Python's and NumPy's global generators, and those that `module` holds."""
    streams = [Stream(random.getstate, random.setstate), Stream(np.random.get_state, np.random.set_state)]
    for value in [] if module is None else _held(module):
        if isinstance(value, torch.Generator | np.random.RandomState):
            streams.append(Stream(value.get_state, value.set_state))
        elif isinstance(value, random.Random):
            streams.append(Stream(value.getstate, value.setstate))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            streams.append(Stream(partial(getattr, bits, "state"), partial(setattr, bits, "state")))
    return streams


@contextmanager
def isolated(inputs: Any) -> Iterator[None]:
    """Autograd on and autocast off, whatever the caller set; random streams are put back afterwards."""
    device = next(
        (value.device for value in leaves(inputs) if isinstance(value, Tensor)), torch.device("cpu")
    )
    states = [(stream, stream.get()) for stream in (*torch_streams(device), *other_streams())]
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for stream, state in states:
            stream.set(state)


def frozen_copy(module: Module) -> Module:
    """A copy in float64 and evaluation mode whose weights take no gradient."""
    copies: dict[int, Any] = {}
    # Walking the attributes also finds tensors that were never registered, which `.double()` would miss.
    held = _held(module)
    for tensor in held:
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            wide = widened(tensor.detach()).clone()
            copies[id(tensor)] = nn.Parameter(wide, False) if isinstance(tensor, nn.Parameter) else wide
    module = _copied(module, held, copies)
    module.eval()
    return module


def copied(module: Module) -> Module:
    """A deep copy in which a stored function that uses `self`, such as a lambda, uses the copy."""
    return _copied(module, _held(module), {})


def _held(module: nn.Module) -> list[Any]:
    """What the attributes of the module and its submodules hold, also inside lists and dictionaries."""
    values = (value for part in module.modules() for value in vars(part).values())
    # Most are empty tables of hooks, which take long to flatten.
    return leaves([value for value in values if not isinstance(value, dict) or value])


def _copied(module: Module, held: list[Any], copies: dict[int, Any]) -> Module:
    functions = [value for value in held if isinstance(value, FunctionType) and value.__closure__]
    for function in functions:
        closure = tuple(CellType() for _ in function.__closure__ or ())
        twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        copies[id(function)] = twin
    # Copying the empty tables of hooks one by one would take most of the time.
    tables = (value for part in module.modules() for value in vars(part).values())
    copies |= {id(table): OrderedDict() for table in tables if type(table) is OrderedDict and not table}
    try:
        module = copy.deepcopy(module, made := dict(copies))
    except (TypeError, RuntimeError, pickle.PicklingError):
        # An open file, a lock or a logger cannot be copied, so the copy shares it.
        others = (value for value in held if id(value) not in copies and not isinstance(value, nn.Module))
        shared = {id(value): value for value in others if not _can_copy(value)}
        module = copy.deepcopy(module, made := copies | shared)
    for function in functions:
        for old, new in zip(function.__closure__ or (), made[id(function)].__closure__, strict=True):
            with suppress(ValueError):  # a variable that was never assigned
                new.cell_contents = made.get(id(old.cell_contents), old.cell_contents)
    return module


def _can_copy(value: Any) -> bool:
    try:
        copy.deepcopy(value)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return False
    return True
