"""Turns operations on batched tensors into nodes on one sample's row.

Each traced tensor has a twin of labels, one per element, that name a column of a node and a sample. Views,
slices, transposes and concatenations just run on the labels. Arithmetic reads them back, which shows the
columns that it takes, and whether it mixes samples.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from longlag.engine.constants import ConstantRecorder
from longlag.engine.graph import UNIT, ZERO, Indices, Node, Unsupported, literal, product, spread

Operand = Tensor | float
# A row made of more runs of columns than this is gathered by a product with a matrix of zeros and ones.
MOST_RUNS = 16
_LARGEST_SELECTION = 1 << 20
# Other numbers are read at run time, so that sweeping or annealing one compiles nothing.
_LITERALS = (0, 1, -1, 2, 0.5)


class Rows:
    """The labels of one trace, at one batch size."""

    def __init__(self, batch: int, constants: ConstantRecorder) -> None:
        self._batch = batch
        self._constants = constants
        self._labels: dict[int, tuple[Tensor, Tensor]] = {}
        self._nodes: list[Node] = []
        self._starts = [0]

    def __contains__(self, value: object) -> bool:
        return id(value) in self._labels

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self._labels[id(tensor)][1]

    def __setitem__(self, tensor: Tensor, labels: Tensor) -> None:
        self._labels[id(tensor)] = tensor, labels

    def store(self, tensor: Tensor, labels: Tensor) -> None:
        """Label a new or overwritten tensor. The twin has its strides, so that their views alias alike."""
        if tensor not in self:
            self[tensor] = torch.empty_like(tensor, dtype=torch.int64, device="cpu")
        self[tensor].copy_(labels.reshape(tensor.shape))

    def batch_first(self, shape: Sequence[int]) -> Tensor:
        """The sample of each element of a tensor whose first axis is the batch."""
        if not shape or shape[0] != self._batch:
            raise Unsupported("it makes a tensor whose first axis is not the batch")
        return torch.arange(self._batch).view(-1, *[1] * (len(shape) - 1)).expand(*shape)

    def label(self, node: Node, samples: Tensor) -> Tensor:
        """Labels that lay a node's columns, in order, over each sample's elements."""
        columns = self._starts[-1] + torch.arange(node.width)
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + node.width)
        labels = torch.empty(samples.numel(), dtype=torch.int64)
        labels[self._places(samples)] = columns * self._batch + torch.arange(self._batch)[:, None]
        return labels.view(samples.shape)

    def node(self, value: Operand, samples: Tensor) -> Node:
        """One sample's elements of a value, broadcast to the shape of `samples`."""
        places = self._places(samples)
        if not isinstance(value, Tensor) and value in _LITERALS:
            return literal(value, places.shape[1])
        if isinstance(value, Tensor) and value in self:
            return self._gather(self._columns(self[value].expand(samples.shape).flatten()[places]))
        if isinstance(value, Tensor):
            values = value.detach().cpu().expand(samples.shape).flatten()[places].nan_to_num()
            if not (values == values[0]).all():
                raise Unsupported("it uses a constant that differs from sample to sample")
        indices = self._constants.indices(value).expand(samples.shape).flatten()[places[0]]
        return Node("weight", len(indices), attr=indices.int().numpy())

    def elementwise(
        self, build: Callable[..., Node], operands: Sequence[Operand], shape: torch.Size
    ) -> Tensor:
        first = next(value for value in operands if isinstance(value, Tensor) and value in self)
        samples = (self[first] % self._batch).expand(shape)
        return self.label(build(*(self.node(value, samples) for value in operands)), samples)

    def reduce(self, op: str, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        """Labels of the `sum` or `max` over `dims`."""
        lines = self[tensor].movedim(list(dims), list(range(-len(dims), 0))).flatten(-len(dims))
        samples, columns = self._lines(lines)
        if len(columns) <= MOST_RUNS:
            return self.label(_cat([Node(op, 1, (self._gather(line),)) for line in columns]), samples)
        if op != "sum":
            raise Unsupported(f"it takes more than {MOST_RUNS} maxima for each sample")
        whole = self._gather(columns.flatten())
        matrix = selection(len(columns), np.arange(whole.width) // columns.shape[1]).T
        return self.label(product([(whole, matrix)]), samples)

    def multiply(self, tensor: Tensor, weights: Tensor) -> Tensor:
        """Labels of `[..., m, k]` rows times constant `[..., k, n]` matrices."""
        samples, columns = self._lines(self[tensor])
        if len(columns) > MOST_RUNS:
            raise Unsupported(f"it multiplies more than {MOST_RUNS} rows for each sample")
        matrices = self._constants.indices(weights).reshape(-1, *weights.shape[-2:])
        which = self._places(samples) // tensor.shape[-2]
        if not (which == which[0]).all() and not (matrices[which] == matrices[which[0]]).all():
            raise Unsupported("it uses a matrix that differs from sample to sample")
        parts = [
            product([(self._gather(line), matrices[number].numpy())])
            for line, number in zip(columns, which[0], strict=True)
        ]
        return self.label(_cat(parts), samples[..., None].expand(*samples.shape, weights.shape[-1]))

    def _places(self, samples: Tensor) -> Tensor:
        """`[batch, width]`: the flat positions of each sample's elements."""
        counts = torch.bincount(samples.flatten(), minlength=self._batch)
        if not (counts == counts[0]).all():
            raise Unsupported("it mixes the samples of a batch")
        if not counts[0]:
            raise Unsupported("it computes with an empty tensor")
        return samples.flatten().argsort(stable=True).view(self._batch, -1)

    def _lines(self, labels: Tensor) -> tuple[Tensor, Indices]:
        """The sample of each line along the last axis, and the columns of one sample's lines."""
        samples = labels[..., 0] % self._batch
        return samples, self._columns(labels.reshape(-1, labels.shape[-1])[self._places(samples)])

    def _columns(self, labels: Tensor) -> Indices:
        """The columns that all samples share, from labels with the batch first."""
        columns = labels[0] // self._batch
        if not torch.equal(labels, columns * self._batch + self.batch_first(labels.shape)):
            raise Unsupported("it mixes the samples of a batch")
        return columns.numpy()

    def _gather(self, columns: Indices) -> Node:
        owners = np.searchsorted(self._starts, columns, side="right") - 1
        parts = []
        for stretch in np.split(columns, np.flatnonzero(np.diff(owners)) + 1):
            owner = bisect.bisect_right(self._starts, stretch[0]) - 1
            parts.append((self._nodes[owner], stretch - self._starts[owner]))
        if len(parts) <= MOST_RUNS:
            return _cat([_take(node, taken) for node, taken in parts])
        shared = [(self._nodes[o], np.where(owners == o, columns - self._starts[o], -1)) for o in set(owners)]
        return product((node, selection(node.width, taken)) for node, taken in shared)


def selection(height: int, taken: Indices) -> Indices:
    """The matrix that gives column j the value of column `taken[j]`, or zero if there is none."""
    if height * len(taken) > _LARGEST_SELECTION:
        raise Unsupported(f"it rearranges {height} columns into {len(taken)}, which is too many")
    return np.where(np.arange(height)[:, None] == taken, UNIT, ZERO).astype(np.int32)


def _take(node: Node, columns: Indices) -> Node:
    if len(columns) > 1 and (columns == columns[0]).all():
        return spread(_take(node, columns[:1]), len(columns))
    runs = np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)
    if len(runs) > MOST_RUNS:
        return product([(node, selection(node.width, columns))])
    return _cat([node if len(r) == node.width else Node("slice", len(r), (node,), int(r[0])) for r in runs])


def _cat(nodes: Sequence[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else Node("cat", sum(node.width for node in nodes), tuple(nodes))
