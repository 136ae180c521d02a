"""Double precision for code that was written for single."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from longlag.nested import map_leaves

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_ANY_TENSOR = torch.empty(0)  # a mode sees only calls that involve one
_CASTS: dict[str, Callable[..., Tensor]] = {
    "float": Tensor.double,
    "half": Tensor.double,
    "bfloat16": Tensor.double,
    "cfloat": lambda tensor: tensor.to(torch.complex128),
}


def widened(tensor: Tensor) -> Tensor:
    """The tensor in double precision. Integers and booleans stay as they are."""
    if tensor.is_inference():
        tensor = tensor.clone()
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


class Promoting(TorchFunctionMode):
    """Runs torch's functions in float64, whatever float32 tensors the code holds, makes or casts to.

    A gradient that passed through one float32 tensor would have only that type's range. `needed` says
    whether anything has been promoted so far.
    """

    needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return func(*args)
        # What is written to must stay the caller's own tensor.
        written = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
        rest, kwargs = map_leaves(self._promoted, (args[written:], kwargs or {}))
        self.needed |= name in _CASTS
        result = _CASTS.get(name, func)(*args[:written], *rest, **kwargs)
        if written or not isinstance(result, Tensor) or result.dtype not in _WIDER:
            return result
        self.needed = True
        if name == "type" and args[0].dtype in _WIDER.values():  # as in x.type(torch.FloatTensor)
            return args[0]
        return widened(result)

    def _promoted(self, value: Any) -> Any:
        if not isinstance(value, Tensor | torch.dtype):
            return value
        wide = widened(value) if isinstance(value, Tensor) else _WIDER.get(value, value)
        self.needed |= wide is not value
        return wide


@wrap_torch_function(lambda function: (_ANY_TENSOR,))
def without_promotion(function: Callable[[], Any]) -> Any:
    """Call `function` from code that runs under `Promoting`, which steps aside for each call that it sees."""
    return function()
