"""One recorded call, and quicker calls that give the same values."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
_WITH_SUM = {aten.mm.default: aten.addmm.default, aten.mul.Tensor: aten.addcmul.default}
_OTHERS = aten.tanh, aten.sigmoid, aten.neg, aten.cat, aten.split_with_sizes
# For these, torch's own function takes the same arguments as the operator and is quicker to call.
DIRECT = {
    operator: getattr(torch, operator.overloadpacket.__name__)
    for operator in (*_ARITHMETIC, *_WITH_SUM, *_WITH_SUM.values(), *(other.default for other in _OTHERS))
}
_VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class Operation:
    """One call. `reads` and `makes` are the tensors among its arguments and in its result."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        self.function, self.args, self.kwargs, self.result = function, args, kwargs, result
        self.reads, self.makes = tensors([*args, *kwargs.values()]), tensors(result)

    def repeatable(self) -> bool:
        """Whether other values in tensors of the same shapes would lead on to the same operations."""
        if self.function is aten.index.Tensor:
            return all(index.dtype != torch.bool for index in self.reads[1:])
        return _VALUE_TAGS.isdisjoint(self.function.tags) and "as_strided" not in self.function.name()

    def quickest_function(self) -> Callable[..., Any]:
        """What to call with the arguments."""
        return DIRECT.get(self.function, self.function)


def cheaper(operation: Operation) -> Operation:
    """The same call, with arguments that torch has less to do about."""
    function, args = operation.function, operation.args
    if function is aten.rsub.Scalar and len(args) == 2:
        function, args = aten.sub.Tensor, args[::-1]
    if function is aten.split.Tensor:
        dim = args[2] if len(args) > 2 else 0
        sizes = tuple(piece.shape[dim] for piece in operation.result)
        function, args = aten.split_with_sizes.default, (args[0], sizes, dim)
    if function in _ARITHMETIC and len(operation.reads) < len(args) and _all_float64(operation):
        # Wrapping a number in a tensor takes longer than the operation.
        args = [arg if isinstance(arg, Tensor) else operation.result.new_full((), arg) for arg in args]
    return (
        operation if args is operation.args else Operation(function, args, operation.kwargs, operation.result)
    )


def with_sums_joined(operations: list[Operation], outputs: list[Tensor]) -> list[Operation]:
    """`a + b @ c` and `a + b * c` as one call each, where nothing else reads the product."""
    readers = count_readers(operations, outputs)
    products = {id(o.result): o for o in operations if o.function in _WITH_SUM and _all_float64(o)}
    joined: list[Operation] = []
    for o in operations:
        plain_sum = o.function is aten.add.Tensor and not o.kwargs and _all_float64(o)
        for term, other in (o.args[::-1], o.args) if plain_sum else ():
            if id(term) in products and readers[id(term)] == 1 and term.shape == o.result.shape:
                product = products[id(term)]
                joined.remove(product)
                joined.append(Operation(_WITH_SUM[product.function], (other, *product.args), {}, o.result))
                break
        else:
            joined.append(o)
    return joined


def count_readers(operations: list[Operation], outputs: list[Tensor]) -> Counter[int]:
    """By a tensor's id, how often it is an argument or an output."""
    return Counter(map(id, chain(outputs, *[operation.reads for operation in operations])))


def tensors(value: Any) -> list[Tensor]:
    """The tensors in nested lists and tuples."""
    found = []
    for item in value if isinstance(value, (tuple, list)) else (value,):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            found += tensors(item)
    return found


def _all_float64(operation: Operation) -> bool:
    return all(tensor.dtype == torch.float64 for tensor in (*operation.reads, *operation.makes))
