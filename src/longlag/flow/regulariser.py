"""The regulariser of Pascanu, Mikolov and Bengio (2013), for any cell."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from longlag.cell import Cell
from longlag.flow.autograd import cloned, differentiable, is_differentiable, leaves, or_zeros, vjp
from longlag.flow.gradient import Loss, loss_backward
from longlag.flow.isolation import isolated
from longlag.flow.layer.backward import Span
from longlag.flow.layer.trajectory import Trajectory
from longlag.flow.network.calls import Call
from longlag.flow.network.forward import States, run_model
from longlag.flow.scaled import joint_log10_norm
from longlag.models.layers import Lengths
from longlag.models.torch_cells import stock_cell


def pascanu(
    model: nn.Module,
    x: Any,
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
        run = run_model(model, x, lengths, state)
        cells = {call: _own_cell(run.model, call) for call in run.record.calls}
        weights = [weight for weight in run.model.parameters() if weight.requires_grad]
        dtype = next(
            (weight.real.dtype for weight in run.model.parameters() if is_differentiable(weight)), None
        )
        sums: dict[int, Tensor] = {}
        errors: list[Tensor] = []

        def visit(call: Call, span: Span) -> None:
            """Take the derivative at once, since the graph of all steps of a matrix state would not fit."""
            ratios = _ratios(cells[call], call.run, span, dtype or torch.get_default_dtype())
            if not squared:  # the root has no derivative at zero
                ratios = ratios.clamp(min=torch.finfo(ratios.dtype).tiny).sqrt()
            error = (ratios - 1).square()
            errors.append(error.detach())
            for k, gradient in enumerate(vjp([error], [torch.ones_like(error)], weights)):
                if gradient is not None:
                    sums[k] = sums[k] + gradient if k in sums else gradient

        loss_backward(run, loss, visit)
        every = torch.cat(errors) if errors else torch.zeros(0, dtype=dtype)
        # Each term is zero, and has the summed derivative as its own.
        terms = [((weights[k] - weights[k].detach()) * sums[k].conj()).real.sum() for k in sums]
        return sum(terms, every.sum().requires_grad_()) / max(len(every), 1)


def _own_cell(model: nn.Module, call: Call) -> Cell:
    """The cell of a call, over the weights of the model itself and not of its copy."""
    call.run.step.require_deterministic("Pascanu's regulariser")
    layer: Any = model.get_submodule(call.place.path)
    if isinstance(layer, nn.RNNBase):
        return stock_cell(layer, call.place.depth, call.place.reverse)
    return layer.cell


def _ratios(cell: Cell, run: Trajectory, span: Span, dtype: torch.dtype) -> Tensor:
    """`|g J|^2 / |g|^2` at each step of the span that the gradient reaches."""
    memory = run.step.memory
    gradient = [part for k, part in zip(run.step.parts, span.states, strict=True) if k in memory]
    norm = joint_log10_norm([part.log10_norm() for part in gradient])
    at = norm > -math.inf
    if not at.any():
        return run.x.new_zeros(0, dtype=dtype)

    def narrowed(part: Tensor) -> Tensor:
        narrow = (
            dtype.to_complex() if part.is_complex() else dtype if part.is_floating_point() else part.dtype
        )
        return part[at].to(narrow)

    arguments = run.x[:, span.start : span.stop], *run.states_before(range(span.start, span.stop))
    x, *before = leaves(tuple(map(narrowed, arguments)))
    after = cell.step(x.clone(), cloned(before))
    old, new = [before[k] for k in memory], [after[k] for k in memory]
    back = or_zeros(vjp(new, [narrowed(part.plain(norm)) for part in gradient], old, create_graph=True), old)
    _hold_constant(new, [x, *differentiable(before)])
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
