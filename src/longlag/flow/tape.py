"""Records the operations that torch runs, and replays them without modules or autograd in between.

On the small tensors of one timestep, that bookkeeping costs more than the arithmetic.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_ALIASES = {aten.detach.default, aten.alias.default}
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
# Whether a view is possible depends on strides, which differ between steps.
_REPLACED = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}


class Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Tape(TorchDispatchMode):
    """The operations run while it is open. `inputs` are the tensors that will differ between replays.

    `replayable` turns false if the choice of operations may have depended on their values.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.replayable = True
        self._writes = False
        self._varying = {id(tensor): tensor for tensor in inputs}
        self._same: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would spend seconds importing the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A literal, `torch.tensor(...)`, is new at every step.
        function = aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func
        operation = Operation(function, args, kwargs or {}, function(*args, **(kwargs or {})))
        self.operations.append(operation)
        if func in _ALIASES and operation.result is not args[0]:
            self._same[id(operation.result)] = self._source(args[0])
        if func._schema.is_mutable and not self._writes:
            # A write can reach any tensor through a view, so beside one nothing counts as constant or unused.
            self._writes = True
            self.add_inputs(_tensors([earlier.result for earlier in self.operations]))
        if self._writes or torch.Tag.nondeterministic_seeded in func.tags or self._varies(operation):
            self.add_inputs(_tensors(operation.result))
            self.replayable &= not _unrepeatable(operation)
        return operation.result

    def add_inputs(self, tensors: Iterable[Tensor]) -> None:
        self._varying.update((id(tensor), tensor) for tensor in tensors)

    def guard(self) -> TorchFunctionMode:
        """A context that notices values leaving torch by the routes that no operation shows."""
        return _Guard(self)

    def needed(self, operations: Sequence[Operation], outputs: Any) -> list[Tensor]:
        """The varying tensors from before `operations` that it takes to compute `outputs`."""
        kept = self._kept(operations, outputs)
        made = {id(tensor) for operation in kept for tensor in _tensors(operation.result)}
        used = map(self._source, _tensors([outputs, [(o.args, o.kwargs) for o in kept]]))
        return [tensor for tensor in used if id(tensor) in self._varying and id(tensor) not in made]

    def function(self, operations: Sequence[Operation], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """A function from the nested tuple `inputs` to `outputs`. Constants are not computed again."""
        kept = self._kept(operations, outputs)
        local = {id(self._source(t)) for t in _tensors([inputs, [operation.result for operation in kept]])}
        constants: dict[str, Any] = {}

        def text(value: Any, nothing: str = "None") -> str:
            if value is None:
                return nothing
            if isinstance(value, tuple | list):
                return f"({''.join(text(item, nothing) + ', ' for item in value)})"
            if isinstance(value, Tensor) and id(value := self._source(value)) in local:
                return f"v{id(value)}"
            constants[f"c{id(value)}"] = value
            return f"c{id(value)}"

        lines = [f"{text(inputs, '_')} = inputs"]
        for function, args, kwargs, result in map(_faster, kept):
            arguments = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs.items())]
            lines.append(f"{text(result, '_')} = {text(function)}({', '.join(arguments)})")
        lines.append(f"return {text(outputs)}")
        exec("\n    ".join(["def replay(*inputs):", *lines]), constants)
        return constants.pop("replay")

    def _source(self, tensor: Tensor) -> Tensor:
        return self._same.get(id(tensor), tensor)

    def _varies(self, operation: Operation) -> bool:
        return any(id(tensor) in self._varying for tensor in _tensors((operation.args, operation.kwargs)))

    def _kept(self, operations: Sequence[Operation], outputs: Any) -> list[Operation]:
        operations = [operation for operation in operations if operation.function not in _ALIASES]
        if self._writes:
            return operations
        wanted, kept = {id(self._source(tensor)) for tensor in _tensors(outputs)}, []
        for operation in reversed(operations):
            if any(
                id(tensor) in wanted and id(tensor) in self._varying for tensor in _tensors(operation.result)
            ):
                kept.append(operation)
                wanted.update(id(self._source(t)) for t in _tensors((operation.args, operation.kwargs)))
        return kept[::-1]


class _Guard(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("numpy", "tolist", "__array__", "__dlpack__", "data_ptr"):
            self.tape.replayable = False
        return func(*args, **(kwargs or {}))


def _unrepeatable(operation: Operation) -> bool:
    function = operation.function
    if function is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(operation.args[1]))
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
    return bool(tags.intersection(function.tags)) or "as_strided" in function.name()


def _faster(operation: Operation) -> Operation:
    function, args, kwargs, result = operation
    if function is aten.rsub.Scalar and len(args) == 2:
        function, args = aten.sub.Tensor, args[::-1]
    if function in _ARITHMETIC and {tensor.dtype for tensor in _tensors(args)} == {result.dtype} == {
        torch.float64
    }:
        # Wrapping a number in a tensor takes longer than the operation.
        args = tuple(
            arg if isinstance(arg, Tensor) else torch.tensor(arg, dtype=result.dtype) for arg in args
        )
    return Operation(_REPLACED.get(function, function), args, kwargs, result)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in _tensors(item)]
