"""Records the operations that torch runs, and replays them without modules or autograd in between.

On the small tensors of one timestep, that bookkeeping costs more than the arithmetic.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from longlag.cell import State
from longlag.flow.autograd import cloned, differentiable
from longlag.flow.layer.functions import Functions
from longlag.flow.layer.operations import Operation, aten, cheaper, tensors, with_sums_joined
from longlag.flow.layer.scratch import with_scratch

_ALIASES = {aten.detach.default, aten.alias.default}


def replayed(reference: Functions, x: Tensor, state: State) -> tuple[Functions, State]:
    """A replay of what `reference` does on this example, or `reference` if it may differ on another.

    The example's output and new state come with it.
    """
    x, state = x.clone(), cloned(state)
    recorder = Recorder([x, *state])
    with recorder, recorder.guard():
        y, new, saved = reference.forward(x, state)
    forward = list(recorder.operations)
    recordings = []
    for derivative, results in (
        (reference.through_output, (y,)),
        (reference.through_step, differentiable(new)),
    ):
        gradients, start = tuple(part.new_zeros(part.shape) for part in results), len(recorder.operations)
        recorder.add_inputs(gradients)
        with recorder:
            found = derivative(saved, gradients)
        recordings.append((recorder.operations[start:], gradients, found))
    # A tensor made from outside data on the way back comes from a derivative that was written without torch.
    imported = any(o.function is aten.lift_fresh_copy.default for o in recorder.operations[len(forward) :])
    if imported or not recorder.replayable:
        return reference, (y, *new)
    kept = tuple({id(t): t for recording in recordings for t in recorder.needed(*recording)}.values())
    through_output, through_step = (
        recorder.function(operations, (kept, given), found) for operations, given, found in recordings
    )
    step = recorder.function(forward, (x, state), (y, new, kept))
    return Functions(step, through_output, through_step, torch.inference_mode), (y, *new)


class Recorder(TorchDispatchMode):
    """The operations run while it is open. `inputs` are the tensors that will differ between replays.

    `replayable` turns false if the choice of operations may have depended on their values. It also depends
    on their shapes and strides, which the caller must keep the same.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.replayable = True
        self._writes = False
        self._varying = {id(tensor): tensor for tensor in inputs}
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A literal, `torch.tensor(...)`, is new at every step.
        function = aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func
        result = function(*args, **(kwargs or {}))
        if function in _ALIASES:
            self._aliases[id(result)] = result, self._source(args[0])
            return result
        named = {key: self._source(value) for key, value in kwargs.items()} if kwargs else {}
        operation = Operation(function, self._source(args), named, result)
        if function._schema.is_mutable:
            # A write can reach any tensor through a view, so beside one nothing counts as constant or unused.
            self._writes = True
            self.add_inputs(tensor for earlier in self.operations for tensor in earlier.makes)
            # One that no operation made, such as a buffer, is no variable of a replay.
            self.replayable &= all(id(tensor) in self._varying for tensor in operation.makes)
        self.operations.append(operation)
        random = torch.Tag.nondeterministic_seeded in function.tags
        if self._writes or random or any(id(tensor) in self._varying for tensor in operation.reads):
            self.add_inputs(operation.makes)
            self.replayable &= operation.repeatable()
        return result

    def add_inputs(self, tensors: Iterable[Tensor]) -> None:
        self._varying.update((id(tensor), tensor) for tensor in tensors)

    def guard(self) -> TorchFunctionMode:
        """A context that notices values leaving torch by the routes that no operation shows."""
        return _Guard(self)

    def needed(self, operations: Sequence[Operation], inputs: Any, outputs: Any) -> list[Tensor]:
        """The varying tensors from before `operations` that it takes, beside `inputs`, to get `outputs`."""
        outputs = tensors(self._source(outputs))
        kept = self._kept(operations, outputs)
        known = set(map(id, tensors([inputs, *(operation.makes for operation in kept)])))
        used = {id(tensor) for tensor in tensors([outputs, *(operation.reads for operation in kept)])}
        return [tensor for key, tensor in self._varying.items() if key in used and key not in known]

    def function(self, operations: Sequence[Operation], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """A function from the nested tuple `inputs` to `outputs`. Constants are not computed again."""
        outputs = self._source(outputs)
        results = tensors(outputs)
        kept = [cheaper(operation) for operation in self._kept(operations, results)]
        if not self._writes:
            kept = with_scratch(with_sums_joined(kept, results), results)
        local = set(map(id, tensors([inputs, *(operation.makes for operation in kept)])))
        constants: dict[str, Any] = {}
        names: dict[int, str] = {}

        def text(value: Any, nothing: str = "None") -> str:
            if value is None:
                return nothing
            if isinstance(value, (tuple, list)):
                return f"({''.join([text(item, nothing) + ', ' for item in value])})"
            name = names.setdefault(id(value), f"v{len(names)}")
            if id(value) not in local:
                constants[name] = value
            return name

        lines = ["def replay(*inputs):", f"{text(inputs, '_')} = inputs"]
        for o in kept:
            arguments = [*map(text, o.args), *(f"{key}={text(value)}" for key, value in o.kwargs.items())]
            lines.append(f"{text(o.result, '_')} = {text(o.quickest_function())}({', '.join(arguments)})")
        exec(_compiled("\n    ".join([*lines, f"return {text(outputs)}"])), constants)
        return constants.pop("replay")

    def _source(self, value: Any) -> Any:
        """`value` with each alias replaced by the tensor that it stands for."""
        if isinstance(value, (tuple, list)):
            return tuple(map(self._source, value))
        return self._aliases[id(value)][1] if id(value) in self._aliases else value

    def _kept(self, operations: Sequence[Operation], outputs: list[Tensor]) -> list[Operation]:
        wanted, kept = set(map(id, outputs)), []
        for operation in reversed(operations):
            if self._writes or any(id(t) in wanted and id(t) in self._varying for t in operation.makes):
                kept.append(operation)
                wanted.update(map(id, operation.reads))
        return kept[::-1]


class _Guard(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("numpy", "tolist", "__array__", "__dlpack__", "data_ptr"):
            self.recorder.replayable = False
        return func(*args, **(kwargs or {}))


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<replay>", "exec")
