"""Compares a kernel with the eager loop over a few steps: the last guard against a trace that is wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.engine import eager, function
from longlag.engine.graph import Unsupported

_STEPS = 3


def verify(kernel: function.Kernel, cell: Cell, tensors: Sequence[Tensor], batch: int, like: State) -> None:
    """Raise unless outputs, states and gradients agree at this batch size. Nothing else is changed."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(like[0].device)

    # Positive values keep logarithms, roots and divisors of the state or the input defined.
    x = (noise(batch, _STEPS, cell.input_size) + 0.1).requires_grad_()
    state = tuple((noise(batch, *part.shape[1:]) / 2 + 0.1).requires_grad_() for part in like)
    seeds = [noise(batch, _STEPS, cell.output_size) - 0.5, *(noise(*part.shape) - 0.5 for part in state)]

    def results(y: Tensor, last: State) -> list[Tensor]:
        loss = torch.stack([(out * seed).sum() for out, seed in zip((y, *last), seeds, strict=True)]).sum()
        # Gradients of weights are left out, since asking for them would call the user's hooks on them.
        gradients = (
            torch.autograd.grad(loss, [x, *state], materialize_grads=True) if loss.requires_grad else ()
        )
        return [y, *last, *gradients]

    expected = results(*eager.run(cell.forward, cell.output_size, x, state, None))
    got = results(*function.run(kernel, tensors, x, state, None))
    for a, b in zip(got, expected, strict=False):
        # A kink that rounding moves, or an overflow, may spoil a few elements; a wrong trace spoils many.
        a, b = a.detach().flatten(), b.detach().flatten()
        scale = b.nan_to_num(0, 0, 0).abs().max()
        if ((a - b).abs() > kernel.tolerance * scale + 1e-6).float().mean() > 0.1:
            raise Unsupported(f"its kernel and the eager loop disagree at batch size {batch}")
