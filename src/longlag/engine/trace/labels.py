"""Turns operations on batched tensors into nodes on one sample.

Each traced tensor has a twin of labels, one per element, that name an element of a node and a sample. Views,
slices, transposes and concatenations just run on the labels. Arithmetic reads them back, which shows the
elements that it takes, and whether it mixes samples.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from longlag.engine.graph import Indices, Node, Unsupported, gather, literal, product, row
from longlag.engine.trace.constants import ConstantRecorder

Operand = Tensor | float
# Other numbers are read at run time, so that sweeping or annealing one compiles nothing.
_LITERALS = (0, 1, -1, 2, 0.5)
_SAMPLE_BITS = 2
# The sample in the label of a random number that the whole batch shares.
_SHARED = 3


class Samples:
    """The sample that each element of a tensor belongs to. With a batch of 0, all samples share them."""

    def __init__(self, batch: int, shape: Sequence[int], numbers: Tensor | None = None) -> None:
        self.shape, self._batch, self._order = tuple(shape), max(batch, 1), None
        self.numbers = torch.arange(batch) if batch else torch.tensor([_SHARED])
        if not all(self.shape):
            raise Unsupported("it computes with an empty tensor")
        if numbers is None:
            if batch and (not shape or shape[0] != batch):
                raise Unsupported("it makes a tensor whose first axis is not the batch")
            return
        numbers = numbers.flatten()
        if len(numbers) % batch:
            raise Unsupported("it mixes the samples of a batch")
        if not (numbers.view(batch, -1) == torch.arange(batch)[:, None]).all():
            self._order = numbers.argsort(stable=True)

    def split(self, tensor: Tensor) -> Tensor:
        """`[batch, width, ...]`: each sample's elements, from a tensor whose first axes have this shape."""
        flat = tensor.reshape(-1, *tensor.shape[len(self.shape) :])
        return (flat if self._order is None else flat[self._order]).unflatten(0, (self._batch, -1))

    def join(self, rows: Tensor) -> Tensor:
        """The inverse of `split`."""
        flat = rows.flatten(0, 1)
        flat = flat if self._order is None else flat[self._order.argsort()]
        return flat.view((*self.shape, *flat.shape[1:]))


class Labels:
    """The labels of one trace, at a batch size of at most three."""

    def __init__(self, batch: int, constants: ConstantRecorder) -> None:
        self.batch = batch
        self._constants = constants
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._nodes: list[Node] = []
        self._starts = [0]

    def __contains__(self, value: object) -> bool:
        return id(value) in self._twins

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self._twins[id(tensor)][1]

    def __setitem__(self, tensor: Tensor, labels: Tensor) -> None:
        self._twins[id(tensor)] = tensor, labels

    def store(self, tensor: Tensor, labels: Tensor) -> None:
        """Label a new or overwritten tensor. The twin has its strides, so that their views alias alike."""
        if tensor not in self:
            self[tensor] = torch.empty_like(tensor, dtype=torch.int64, device="cpu")
        self[tensor].copy_(labels.reshape(tensor.shape))

    def batch_first(self, shape: Sequence[int]) -> Samples:
        return Samples(self.batch, shape)

    def samples(self, labels: Tensor) -> Samples:
        numbers = labels & (1 << _SAMPLE_BITS) - 1
        return Samples(0, labels.shape) if _shared(labels) else Samples(self.batch, labels.shape, numbers)

    def label(self, nodes: Sequence[Node], samples: Samples, *last_axes: int) -> Tensor:
        """Labels that lay the elements of the nodes, in order, over each sample's."""
        first = self._starts[-1]
        for node in nodes:
            self._nodes.append(node)
            self._starts.append(self._starts[-1] + node.width)
        labels = (torch.arange(first, self._starts[-1]) << _SAMPLE_BITS) + samples.numbers[:, None]
        return samples.join(labels.view(len(labels), -1, *last_axes))

    def node(self, value: Operand, samples: Samples) -> Node:
        """One sample's elements of a value, broadcast to the shape of `samples`."""
        if not isinstance(value, Tensor) and value in _LITERALS:
            return literal(value, (int(np.prod(samples.shape)) // len(samples.numbers),))
        if isinstance(value, Tensor) and value in self:
            return self._gather(self._elements(samples.split(self[value].expand(samples.shape))))
        indices = samples.split(self._constants.indices(value).expand(samples.shape))
        if isinstance(value, Tensor) and not (indices == indices[0]).all():
            values = samples.split(value.detach().cpu().expand(samples.shape)).nan_to_num()
            if not (self._constants.is_fixed(value) and (values == values[0]).all()):
                raise Unsupported("it uses a constant that differs from sample to sample")
        return row("weight", indices.shape[1], attr=indices[0].int().numpy())

    def elementwise(
        self, build: Callable[..., Node], operands: Sequence[Operand], shape: torch.Size
    ) -> Tensor:
        twins = [self[value] for value in operands if isinstance(value, Tensor) and value in self]
        samples = self.samples(min(twins, key=_shared).expand(shape))
        return self.label([build(*(self.node(value, samples) for value in operands))], samples)

    def reduce(self, op: str, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        """Labels of the `sum` or `max` over `dims`."""
        lines = self[tensor].movedim(list(dims), list(range(-len(dims), 0))).flatten(-len(dims))
        if lines.shape[-1] == 1:
            return lines
        samples = self.samples(lines[..., 0])
        elements = self._elements(samples.split(lines))
        return self.label([row(op, len(elements), [self._gather(elements.ravel())])], samples)

    def multiply(self, tensor: Tensor, weights: Tensor) -> Tensor:
        """Labels of `[..., m, k]` rows times constant `[..., k, n]` matrices."""
        samples = self.samples(self[tensor][..., 0])
        lines = self._elements(samples.split(self[tensor]))
        matrices = self._constants.indices(weights).reshape(-1, *weights.shape[-2:])
        which = samples.split(torch.arange(tensor[..., 0].numel()).view(samples.shape)) // tensor.shape[-2]
        if not (which == which[0]).all() and not (matrices[which] == matrices[which[0]]).all():
            raise Unsupported("it uses a matrix that differs from sample to sample")
        parts = [
            product([(self._gather(line), matrices[number].numpy())])
            for line, number in zip(lines, which[0], strict=True)
        ]
        return self.label(parts, samples, weights.shape[-1])

    def _elements(self, labels: Tensor) -> Indices:
        """The elements that all samples share, from labels with the batch first."""
        first = labels[0] >> _SAMPLE_BITS
        numbers = labels - (first << _SAMPLE_BITS)
        own = numbers == torch.arange(len(labels)).view(-1, *[1] * first.dim())
        if not own.all() and not (own | (numbers == _SHARED)).all():
            raise Unsupported("it mixes the samples of a batch")
        return first.numpy()

    def _gather(self, elements: Indices) -> Node:
        low, high = np.searchsorted(self._starts, [elements.min(), elements.max()], side="right") - 1
        if low == high:
            node, table = self._nodes[low], elements - self._starts[low]
            return node if np.array_equal(table, np.arange(node.width)) else gather([node], table)
        owners = np.searchsorted(self._starts, elements, side="right") - 1
        args = {owner: self._nodes[owner] for owner in np.flatnonzero(np.bincount(owners))}
        shifts = np.zeros(len(self._nodes), np.int64)
        shifts[list(args)] = np.cumsum([0, *(node.width for node in args.values())])[:-1]
        return gather(list(args.values()), elements + (shifts - self._starts[:-1])[owners])


def _shared(labels: Tensor) -> bool:
    return (
        bool(labels.numel())
        and bool(labels[(0,) * labels.dim()] & _SHARED == _SHARED)
        and bool((labels & _SHARED == _SHARED).all())
    )
