"""The Jacobian of one step of the whole model: its Lyapunov exponents and its largest singular value."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from longlag.errors import LonglagError
from longlag.flow.isolation import Model, isolated, layers_of
from longlag.flow.step import Gradients, cloned, contiguous, continuous, dense, leaves, pulled_back
from longlag.flow.trajectory import Trajectory, run_layers
from longlag.models.layers import Lengths

JACOBIAN_ENTRIES = 2**22
"""How many entries of Jacobians are held at a time."""


def state_size(model: Model, x: Tensor) -> int:
    """How many real numbers one sample's state has, over all layers."""
    with isolated(x):
        return _flat(
            [part for layer in layers_of(model) for part in continuous(layer.cell.initial_state(1))]
        ).shape[1]


def lyapunov_spectrum(model: Model, x: Tensor, k: int, lengths: Lengths = None) -> Tensor:
    """The `k` largest Lyapunov exponents of each sample, `[batch, k]`, in natural log per step.

    They are those of the whole state, over all layers, driven by `x`, `[batch, time, input]`. A frame of k
    directions is sent back through every step's Jacobian and made orthonormal again by QR. A first pass only
    aligns the frame, so that a linear cell's exponents carry no trace of where it started.
    """
    with isolated(x):
        _, checked = layers_of(model)[0].checked(x, None, lengths)
        if checked is None:
            checked = torch.full((len(x),), x.shape[1], device=x.device)
        size = state_size(model, x)
        if not isinstance(k, int) or not 1 <= k <= size:
            raise LonglagError(
                f"k must be an integer from 1 to the size of the whole state, {size}; got {k!r}."
            )
        runs = run_layers(model, x.repeat_interleave(k, 0), checked.repeat_interleave(k))
        draw = torch.randn(
            size, k, dtype=torch.float64, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        frame = torch.linalg.qr(draw).Q.to(x.device).expand(len(x), -1, -1)
        for _ in range(2):
            frame, growth = _send_frame_back(runs, frame)
        return (growth / checked[:, None]).sort(1, descending=True).values


def jacobian_norm(model: Model, x: Tensor, lengths: Lengths = None, every: int = 1) -> Tensor:
    """The largest singular value of the derivative of the whole state by the one before, `[batch, time]`.

    It is `nan` on padding. The cost is cubic in the state's size, so `every` can thin the steps.
    """
    if every < 1:
        raise LonglagError(f"every must be at least 1, got {every}.")
    with isolated(x):
        runs = run_layers(model, x, lengths, keep_states=True)
        live = runs[0].live[:, ::every]
        norms = torch.full(live.shape, math.nan, dtype=torch.float64, device=x.device)
        for chunk in live.nonzero().split(max(1, JACOBIAN_ENTRIES // state_size(model, x) ** 2)):
            samples, steps = chunk.T
            jacobians = _jacobians(runs, (samples, steps * every))
            finite = jacobians.isfinite().flatten(1).all(1)
            norms[samples[finite], steps[finite]] = torch.linalg.matrix_norm(jacobians[finite], 2)
        return norms


def _send_frame_back(runs: list[Trajectory], frame: Tensor) -> tuple[Tensor, Tensor]:
    """The frame, `[batch, size, k]`, before the first step, and the log of how much each direction grew."""
    batch, size, k = frame.shape
    like = [continuous(run.first) for run in runs]
    live, growth = runs[0].live[::k], frame.new_zeros(batch, k)
    for start in reversed(runs[0].starts):
        saved = [run.saved(start) for run in runs]
        for t in reversed(range(len(saved[0]))):
            carried, direct = _shaped(frame.mT.reshape(-1, size), like), None
            for index, run in reversed(list(enumerate(runs))):
                with run.step.context():
                    _, carried[index], direct = run.step.backward(saved[index][t], carried[index], direct)
            q, r = torch.linalg.qr(
                _flat([part for parts in carried for part in parts]).view(batch, k, size).mT
            )
            taken = live[:, start + t, None]
            frame = q.where(taken[..., None], frame)
            growth += r.diagonal(dim1=1, dim2=2).abs().log().where(taken, 0)
    return frame, growth


def _jacobians(runs: list[Trajectory], at: tuple[Tensor, Tensor]) -> Tensor:
    """The Jacobians at the samples and steps `at`, `[count, size, size]`."""
    x = runs[0].x[at]
    old: list[Tensor] = []
    new: list[Tensor] = []
    for run in runs:
        before = leaves(tuple(part[at] for part in run.before))
        with run.precision:
            x, after = run.cell(x.clone(), cloned(before))
        old += continuous(before)
        new += continuous(after)
    flat = _flat(new)
    units = torch.eye(flat.shape[1], dtype=flat.dtype, device=flat.device)
    return torch.stack(
        [_flat(dense(pulled_back([flat], [unit.expand_as(flat)], old), old)) for unit in units], 1
    )


def _flat(parts: Sequence[Tensor]) -> Tensor:
    real = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
    return torch.cat([part.reshape(len(part), math.prod(part.shape[1:])) for part in real], 1)


def _shaped(flat: Tensor, like: list[Gradients]) -> list[Gradients]:
    """The inverse of `_flat`, with the parts grouped by layer."""
    pieces = iter(
        flat.split([part[0].numel() * (1 + part.is_complex()) for parts in like for part in parts], 1)
    )

    def take(part: Tensor) -> Tensor:
        piece = next(pieces)
        return (torch.complex(piece[:, ::2], piece[:, 1::2]) if part.is_complex() else piece).reshape(
            part.shape
        )

    return [contiguous(list(map(take, parts))) for parts in like]
