"""The operations between a model's recurrent layers, as an autograd graph that is cut at each layer.

Autograd is linear in the gradient that it is given. So a gradient whose steps lie too far apart for float64
is sent in bands of magnitude, each in a unit of its own, and the results are added.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from longlag.flow.autograd import nodes_below
from longlag.flow.scaled import Scaled, total

BAND = 200
"""Decades in a band. Its values are sent as 1e-100 to 1e100, far from both limits of float64."""

DEEP = 256
"""More operations than this between two layers may be the model's own recurrence, which can underflow."""

TINY = -290
"""log10 of a value that is about to underflow."""


@dataclass(frozen=True, eq=False)
class Cut:
    """A tensor at which autograd stops, and the shape of its gradient: `[batch, time, ...]`."""

    edge: GradientEdge
    shape: tuple[int, ...]


class Link(NamedTuple):
    """A tensor's place in the graph, the cuts that it was computed from, and the operations in between."""

    edge: GradientEdge
    shape: torch.Size
    cuts: list[Cut]
    nodes: list[Any]

    def vjp(self, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient at each of `cuts`."""
        edges = [cut.edge for cut in self.cuts]
        return torch.autograd.grad(
            [self.edge], edges, [gradient.reshape(self.shape)], True, allow_unused=True
        )


class Graph:
    """The cuts of one forward pass."""

    def __init__(self) -> None:
        self._cuts: dict[Any, Cut] = {}

    def cut(self, tensor: Tensor, timed: bool = True) -> Cut:
        """Start a new graph at `tensor`, which has none. Without `timed`, it has no axis of time."""
        # A leaf would refuse the in-place operations that a model may apply to a layer's output.
        tensor.add_(tensor.new_zeros((), requires_grad=True))
        shape = tuple(tensor.shape) if timed else (len(tensor), 1, *tensor.shape[1:])
        cut = self._cuts[tensor.grad_fn] = Cut(get_gradient_edge(tensor), shape)
        return cut

    def link(self, tensor: Tensor) -> Link | None:
        """How `tensor`, as it is now, depends on the cuts. None if it does not."""
        nodes = list(nodes_below(tensor.grad_fn, self._cuts))
        cuts = [self._cuts[node] for node in nodes if node in self._cuts]
        return Link(get_gradient_edge(tensor), tensor.shape, cuts, nodes) if cuts else None


class Gradients:
    """The gradients that have arrived at the cuts so far, in one backward pass.

    Values below `floor`, in log10, are unknown: a gradient underflowed between two layers.
    """

    def __init__(self) -> None:
        self.floor = -math.inf
        self._at: dict[Cut, Scaled] = {}

    def take(self, cut: Cut | None) -> Scaled | None:
        return None if cut is None else self._at.pop(cut, None)

    def send(self, link: Link | None, gradient: Scaled | None) -> None:
        """Send the gradient at a tensor back to the cuts that it came from."""
        if link is None or gradient is None:
            return
        if len(link.nodes) == 1 and gradient.values.shape == link.cuts[0].shape:
            return self._add(link.cuts[0], gradient)
        bands = (gradient.exponent / BAND).round().nan_to_num(0, 0, -math.inf)
        for band in bands[bands > -math.inf].unique().tolist():
            unit = band * BAND
            found = self._watched(link, gradient.only(bands == band).plain(unit), unit)
            for cut, values in zip(link.cuts, found, strict=True):
                if values is not None:
                    self._add(cut, Scaled.of(values.reshape(cut.shape), unit, copy=True))

    def _add(self, cut: Cut, gradient: Scaled) -> None:
        self._at[cut] = total([self._at[cut], gradient]) if cut in self._at else gradient

    def _watched(self, link: Link, values: Tensor, unit: float) -> tuple[Tensor | None, ...]:
        def check(gradients: tuple[Tensor | None, ...]) -> None:
            for gradient in gradients:
                if gradient is not None and ((gradient != 0) & (gradient.abs() < 10.0**TINY)).any():
                    self.floor = max(self.floor, unit + TINY + 10)

        handles = [node.register_prehook(check) for node in link.nodes] if len(link.nodes) > DEEP else []
        try:
            return link.vjp(values)
        finally:
            for handle in handles:
                handle.remove()
