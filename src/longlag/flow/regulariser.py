"""The regulariser of Pascanu, Mikolov and Bengio (2013), for any cell."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from longlag.cell import Cell
from longlag.flow.gradient import Loss, layer_gradients, output_gradient
from longlag.flow.isolation import Model, isolated, layers_of
from longlag.flow.scaled import Scaled, joint_log10_norm
from longlag.flow.step import cloned, continuous, dense, leaves, pulled_back
from longlag.flow.trajectory import States, Trajectory, run_layers
from longlag.models.layers import Lengths


def pascanu(
    model: Model,
    x: Tensor,
    loss: Loss,
    lengths: Lengths = None,
    *,
    state: States = None,
    squared: bool = True,
) -> Tensor:
    """Omega, the penalty on steps that change the norm of the gradient. The arguments are `gradient_flow`'s.

    With g the gradient at a layer's new state and J the step's Jacobian, it is the mean of
    `(|g J|^2 / |g|^2 - 1)^2` over the layers, samples and steps where g is not zero. That is the form in the
    authors' code; `squared=False` takes the ratio of plain norms, as their equation 9 does. As in both, g and
    the activations are held constant, so Omega moves only the weights that multiply g on its way back.
    """
    with isolated(x):
        runs = run_layers(model, x, lengths, state, keep_states=True)
        gradients = layer_gradients(runs, output_gradient(runs[-1], loss))
        layers = zip(layers_of(model), runs, gradients, strict=True)
        ratios = torch.cat(
            [_ratios(layer.cell, run, gradient.states, x.dtype) for layer, run, gradient in layers]
        )
        if not squared:
            # The root has no derivative at zero.
            ratios = ratios.clamp(min=torch.finfo(ratios.dtype).tiny).sqrt()
        return (ratios - 1).square().sum() / max(len(ratios), 1)


def _ratios(cell: Cell, run: Trajectory, gradient: list[Scaled], dtype: torch.dtype) -> Tensor:
    """`|g J|^2 / |g|^2` at each step that the gradient reaches, on the model's own weights."""
    dtype = next((weight.real.dtype for weight in cell.parameters()), dtype)
    norm = joint_log10_norm([part.log10_norm() for part in gradient])
    at = norm > -math.inf
    if not at.any():
        return run.x.new_zeros(0, dtype=dtype)

    def narrowed(part: Tensor) -> Tensor:
        return (
            part[at].to(dtype.to_complex() if part.is_complex() else dtype)
            if continuous((part,))
            else part[at]
        )

    x, *before = leaves(tuple(map(narrowed, (run.x, *run.before))))
    old, new = continuous(tuple(before)), continuous(tuple(cell.step(x.clone(), cloned(before))))
    back = dense(
        pulled_back(new, [narrowed(part.plain(norm)) for part in gradient], old, create_graph=True), old
    )
    _hold_constant(new, [x, *old])
    return torch.stack([part.abs().square().reshape(len(x), -1).sum(1) for part in back]).sum(0)


def _hold_constant(results: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """From now on, let no gradient through the values that lie between `sources` and `results`."""

    @cache
    def varies(node: Any) -> bool:
        if node is None:
            return False
        if hasattr(node, "variable"):
            return any(node.variable is source for source in sources)
        below = [varies(child) for child, _ in node.next_functions]
        if any(below):
            node.register_prehook(lambda gradients: (None,) * len(gradients))
        return any(below)

    for result in results:
        varies(result.grad_fn)
    varies.cache_clear()
