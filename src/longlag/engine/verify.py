"""Compares a kernel with the eager loop over a few steps: the last guard against a trace that is wrong."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from longlag.cell import Cell, State
from longlag.engine import eager
from longlag.engine.graph import Unsupported
from longlag.engine.tap import Tapped
from longlag.nested import map_only

Loop = Callable[[Sequence[Tensor], Tensor, State, Tensor | None], tuple[Tensor, State]]
"""From the cell's tensors, the input, the first state and the lengths, to the output and the last state."""
_STEPS = 3
# Rounding can move a value across a kink, which changes its gradient. With this few distinct samples that is
# rare at any batch size, and it does not happen in each of several tries.
_DISTINCT, _TRIES = 7, 3


def verify(fused: Loop, tolerance: float, cell: Cell, tensors: Sequence[Tensor], like: State) -> None:
    """Raise unless every output and gradient agrees at this batch size. Nothing else is changed."""

    def by_eager(stand_ins: Sequence[Tensor], *arguments: Any) -> tuple[Tensor, State]:
        with _Replacing(tensors, stand_ins):
            return eager.run(cell.forward, cell.output_size, *arguments)

    for padded in (False, True):
        calls = (functools.partial(_results, cell, tensors, like, padded, seed) for seed in range(_TRIES))
        if not any(_agree(call(fused), call(by_eager), tolerance) for call in calls):
            raise Unsupported(f"its kernel and the eager loop disagree at batch size {len(like[0])}")


class _Replacing(TorchFunctionMode):
    """Puts stand-ins in the place of the cell's tensors, whose own gradients would call the user's hooks."""

    def __init__(self, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> None:
        super().__init__()
        self._by_id = dict(zip(map(id, tensors), stand_ins, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_only(
            Tensor, lambda tensor: self._by_id.get(id(tensor), tensor), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _results(
    cell: Cell, tensors: Sequence[Tensor], like: State, padded: bool, seed: int, loop: Loop
) -> list[list[Tensor]]:
    """Groups of results whose rounding errors are of one size."""
    generator, device = torch.Generator().manual_seed(seed), like[0].device
    samples = torch.arange(len(like[0]), device="cpu") % _DISTINCT

    def noise(*shape: int) -> Tensor:
        drawn = torch.rand(_DISTINCT, *shape, generator=generator, dtype=torch.float32, device="cpu")
        return drawn[samples].to(like[0])

    # Positive values keep logarithms, roots and divisors of the state or the input defined.
    x = (noise(_STEPS, cell.input_size) + 0.1).requires_grad_()
    state = tuple((noise(*part.shape[1:]) / 2 + 0.1).requires_grad_() for part in like)
    lengths = ((samples + _STEPS - 1) % (_STEPS + 1)).to(device) if padded else None
    stand_ins = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        y, last = loop(stand_ins, x, state, lengths)
    outputs = [y, *last]
    groups = [[output] for output in outputs]
    if torch.is_grad_enabled():
        loss = sum(((output * (noise(*output.shape[1:]) - 0.5)).sum() for output in outputs), 0 * x.sum())
        weights = [tensor for tensor in stand_ins if tensor.requires_grad]
        d_x, *others = torch.autograd.grad(loss, [x, *state, *weights], materialize_grads=True)
        # A probe's meters hold squares, whose size says nothing about the other gradients'.
        own = cell.cell.input_size if isinstance(cell, Tapped) else cell.input_size
        groups += [[d_x[..., :own], *others], *([meter] for meter in d_x[..., own:].unbind(2))]
    return groups


def _agree(got: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Tensor]], tolerance: float) -> bool:
    for ours, theirs in zip(got, expected, strict=True):
        scales = [_largest(b) for b in theirs]
        sizes = torch.stack(scales)
        # A gradient that is zero in exact arithmetic has the rounding error of the others.
        floor = 1e-1 * sizes[sizes > 0].median().nan_to_num(0)
        for a, b, scale in zip(ours, theirs, scales, strict=True):
            close = ((a - b).abs() <= tolerance * (scale + floor)) | (a == b) | (a.isnan() & b.isnan())
            if not close.all():
                return False
    return True


def _largest(tensor: Tensor) -> Tensor:
    sizes = tensor.detach().abs().nan_to_num(0, 0).double()
    return sizes.amax() if sizes.numel() else sizes.new_zeros(())
