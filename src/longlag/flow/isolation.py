"""Float64 copies of a model, and the context in which probing them disturbs nothing."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from longlag.cell import describe
from longlag.errors import LonglagError
from longlag.models.layers import Recurrent, Stack

Model = Recurrent | Stack
Module = TypeVar("Module", bound=nn.Module)


def layers_of(model: Model) -> list[Recurrent]:
    if not isinstance(model, Recurrent | Stack):
        raise LonglagError(
            f"Expected a longlag.Recurrent or Stack, got {describe(model)}. "
            "Wrap a cell in Recurrent, or convert one of torch's layers with from_torch."
        )
    return [model] if isinstance(model, Recurrent) else list(model)


@contextmanager
def isolated(x: Tensor) -> Iterator[None]:
    """Autograd on and autocast off, whatever the caller set; random streams are put back afterwards."""
    if not isinstance(x, Tensor):
        raise LonglagError(f"Expected x of shape [batch, time, input], got {describe(x)}.")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(x.device.type, enabled=False),
        torch.random.fork_rng(devices=[x.device] if x.is_cuda else []),
    ):
        yield


def widened(tensor: Tensor) -> Tensor:
    """The tensor in double precision. Integers and booleans stay as they are."""
    if tensor.is_inference():
        tensor = tensor.clone()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def frozen_copy(module: Module) -> Module:
    """A copy in float64 and evaluation mode whose weights take no gradient."""
    copies: dict[int, Any] = {}
    # Walking the attributes also finds tensors that were never registered, which `.double()` would miss.
    held = _held(module)
    for tensor in held:
        if isinstance(tensor, Tensor):
            wide = widened(tensor).detach().clone()
            copies[id(tensor)] = nn.Parameter(wide, False) if isinstance(tensor, nn.Parameter) else wide
    return _copied(module, held, copies).eval()


def copied(module: Module) -> Module:
    """A deep copy in which a stored function that uses `self`, such as a lambda, uses the copy."""
    return _copied(module, _held(module), {})


def _held(module: nn.Module) -> list[Any]:
    """What the attributes of the module and its submodules hold, also inside lists and dictionaries."""
    values = (value for part in module.modules() for value in vars(part).values())
    # Most are empty tables of hooks, which take long to flatten.
    return tree_leaves([value for value in values if not isinstance(value, dict) or value])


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
    module = copy.deepcopy(module, copies)
    for function in functions:
        for old, new in zip(function.__closure__ or (), copies[id(function)].__closure__, strict=True):
            with suppress(ValueError):  # a variable that was never assigned
                new.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)
    return module


class Promoting(TorchFunctionMode):
    """Lets code that holds float32 tensors, such as a loss with a read-out in it, take float64 ones."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        wide = [tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors]
        if any(wide) and (not all(wide) or any(tensor.is_inference() for tensor in tensors)):
            name = getattr(func, "__name__", "")
            # What is written to must stay the caller's own tensor.
            written = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
            rest, kwargs = tree_map_only(Tensor, widened, (args[written:], kwargs))
            args = (*args[:written], *rest)
        return func(*args, **kwargs)
