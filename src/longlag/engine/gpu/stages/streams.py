"""The values that the stages of one call hand each other."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from longlag.engine.graph import Node
from longlag.engine.plan.stages.stage import Access


@dataclass
class Streams:
    """A stream is a contiguous matrix with a row for each sample and step. A weight has a single row."""

    batch: int
    time: int
    lengths: Tensor
    live: Tensor | None
    """For each row, whether it is no padding. It is None if there is no padding."""
    values: dict[Node, Tensor] = field(default_factory=dict)
    gradients: dict[Node, Tensor] = field(default_factory=dict)

    def zeros(self, *shape: int) -> Tensor:
        return self.lengths.new_zeros(shape, dtype=torch.float32)

    def empty(self, *shape: int) -> Tensor:
        return self.lengths.new_empty(shape, dtype=torch.float32)

    def for_steps(self, *shape: int) -> Tensor:
        """Room for a kernel's result at each step. It leaves padding alone, where others must find zeros."""
        return (self.empty if self.live is None else self.zeros)(self.batch * self.time, *shape)

    def gradient(self, value: Node) -> Tensor:
        """What has been added to the value's gradient so far."""
        if value not in self.gradients:
            rows = 1 if value.op == "weight" else self.batch * self.time
            self.gradients[value] = self.zeros(rows, value.width)
        return self.gradients[value]

    def of(self, source: Access) -> Tensor:
        return self.gradient(source.value) if source.gradient else self.values[source.value]

    def without_padding(self, rows: Tensor) -> Tensor:
        """With zeros on padding, whose NaN would otherwise reach the weights' gradients."""
        return rows if self.live is None else rows.where(self.live.view(-1, *[1] * (rows.dim() - 1)), 0)
