"""Lets a replay write its intermediate values over those of the last call, in place of making new tensors."""

import torch
from torch import Tensor

from longlag.flow.layer.operations import DIRECT, Operation, aten, count_readers

# For each operator that can write to a given tensor: the overload that does, and its keyword.
_WRITING = {
    **{function: (function, "out") for function in DIRECT if not function.is_view},
    aten.sigmoid_backward.default: (aten.sigmoid_backward.grad_input, "grad_input"),
    aten.tanh_backward.default: (aten.tanh_backward.grad_input, "grad_input"),
}


def with_scratch(operations: list[Operation], outputs: list[Tensor]) -> list[Operation]:
    """Results that share no memory with `outputs` go where they were recorded, so views of them stay valid.

    None of `operations` may write to its arguments.
    """
    reusable = {id(o.result): _memory(o.result) for o in operations if _can_write(o)}
    scratch = set(reusable.values()) - set(map(_memory, outputs))
    readers = count_readers(operations, outputs)
    movable = {key for key, memory in reusable.items() if memory in scratch and readers[key] == 1}
    homes: dict[int, Tensor] = {}
    rewritten = []
    for o in reversed(operations):
        if reusable.get(id(o.result)) in scratch:
            home = homes[id(o.result)] if id(o.result) in homes else o.result.detach()
            if o.function is aten.cat.default and all(_fits(part, home, movable) for part in o.reads):
                # The pieces are made where they would be copied to.
                dim = o.args[1] if len(o.args) > 1 else 0
                places = home.split([part.shape[dim] for part in o.reads], dim)
                homes.update(zip(map(id, o.reads), places, strict=True))
                continue
            args = o.args
            if o.function is aten.addmm.default and id(args[0]) in movable and args[0].shape == home.shape:
                homes[id(args[0])], args = home, (home, *args[1:])
            function, keyword = _WRITING[o.function]
            rewritten.append(Operation(function, args, o.kwargs | {keyword: home}, None))
        elif not (o.function.is_view and all(_memory(view) in scratch for view in o.makes)):
            rewritten.append(o)
    return rewritten[::-1]


def _can_write(operation: Operation) -> bool:
    return operation.function in _WRITING and all(t.layout == torch.strided for t in operation.reads)


def _fits(part: Tensor, whole: Tensor, movable: set[int]) -> bool:
    return id(part) in movable and (part.dim(), part.dtype) == (whole.dim(), whole.dtype)


def _memory(tensor: Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr()
        if tensor.layout == torch.strided and tensor.numel()
        else id(tensor)
    )
