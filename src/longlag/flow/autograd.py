"""Small helpers around `torch.autograd`, for states that may have integer parts."""

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from longlag.cell import State


def is_differentiable(part: Tensor) -> bool:
    return part.is_floating_point() or part.is_complex()


def differentiable(state: Sequence[Tensor]) -> State:
    """The parts that can have a gradient."""
    return tuple(filter(is_differentiable, state))


def contiguous(parts: Sequence[Tensor]) -> State:
    return tuple([part.contiguous() for part in parts])


def leaves(state: Sequence[Tensor]) -> State:
    """The same values, cut off from what made them and from each other."""
    return tuple([part.detach().requires_grad_(is_differentiable(part)) for part in state])


def cloned(parts: Sequence[Tensor]) -> State:
    """Arguments that a step may write to, as in `h += x`, without harm to the record of a run."""
    return tuple([part.clone() for part in parts])


def vjp(
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
    inputs: Sequence[Tensor],
    create_graph: bool = False,
) -> list[Tensor | None]:
    """The product of `gradients` with the Jacobian; None for an input that the outputs do not depend on."""
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(roots, inputs, seeds, True, create_graph, allow_unused=True))


def or_zeros(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> State:
    """Zeros in the place of None."""
    return tuple(torch.zeros_like(t) if g is None else g for g, t in zip(gradients, like, strict=True))


def plain_saving() -> AbstractContextManager[Any]:
    """Hides the probe's own graphs from a `checkpoint` around it, which counts the tensors that are saved."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def nodes_below(root: Any, stops: Container[Any] = ()) -> Iterator[Any]:
    """The nodes of autograd's graph from `root` down, as far as those in `stops`."""
    waiting, seen = [root], {root, None}
    while waiting and root is not None:
        yield (node := waiting.pop())
        for child, _ in () if node in stops else node.next_functions:
            if child not in seen:
                seen.add(child)
                waiting.append(child)
