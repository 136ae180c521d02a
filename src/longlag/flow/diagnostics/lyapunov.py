"""Lyapunov exponents: the rates at which a model's slowest directions forget."""

from typing import Any

import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.flow.autograd import contiguous
from longlag.flow.diagnostics.jacobian import flat, memory_size, shaped
from longlag.flow.isolation import isolated
from longlag.flow.layer.step import NotMeasurable, Step
from longlag.flow.layer.trajectory import Trajectory
from longlag.flow.network.calls import Calls
from longlag.flow.network.forward import run_model
from longlag.models.layers import Lengths


def lyapunov_spectrum(model: nn.Module, x: Any, k: int, lengths: Lengths = None) -> Tensor:
    """The `k` largest Lyapunov exponents of each sample, `[batch, k]`, in natural log per step.

    They are those of the whole state, driven by `x`. No layer depends on one above it, so these are the
    exponents of all layers taken together. In each, a frame of k directions is sent back through every
    step's Jacobian and made orthonormal again by QR. A first pass only aligns the frame, so that a linear
    cell's exponents carry no trace of where it started.
    """
    with isolated(x):
        return spectrum(run_model(model, x, lengths).record, k)


def spectrum(record: Calls, k: int) -> Tensor:
    """`lyapunov_spectrum` of a recorded run."""
    runs = [call.run for call in record.whole_calls("Lyapunov exponents")]
    if len({len(run.x) for run in runs}) != 1:
        raise NotMeasurable("Lyapunov exponents need layers that have a state and run over the same batch.")
    size = sum(map(memory_size, runs))
    if not isinstance(k, int) or not 1 <= k <= size:
        raise LonglagError(f"k must be an integer from 1 to the size of the whole state, {size}; got {k!r}.")
    exponents = torch.cat([_exponents(run, min(k, memory_size(run))) for run in runs], 1)
    return exponents.sort(1, descending=True).values[:, :k]


def _exponents(run: Trajectory, k: int) -> Tensor:
    run.step.require_deterministic("Lyapunov exponents")
    x, lengths, *first = (values.repeat_interleave(k, 0) for values in (run.x, run.lengths, *run.first))
    copies = Trajectory(Step(run.cell, x[:, 0], tuple(first), False), x, tuple(first), lengths)
    generator = torch.Generator().manual_seed(0)
    draw = torch.randn(memory_size(run), k, dtype=torch.float64, generator=generator, device="cpu")
    frame = torch.linalg.qr(draw).Q.to(x.device).expand(len(run.x), -1, -1)
    for _ in range(2):
        frame, growth = _send_frame_back(copies, run.step.memory, frame)
    return growth / run.lengths[:, None]


def _send_frame_back(run: Trajectory, memory: list[int], frame: Tensor) -> tuple[Tensor, Tensor]:
    """The frame, `[batch, size, k]`, before the first step, and the log of how much each direction grew."""
    (batch, size, k), functions = frame.shape, run.step.functions
    live, growth = run.live[::k], frame.new_zeros(batch, k)
    like, gradients = (
        [run.first[i] for i in memory],
        {i: torch.zeros_like(run.first[i]) for i in run.step.parts},
    )
    for t in reversed(range(live.shape[1])):
        (saved,) = run.saved(t, t + 1)
        gradients.update(zip(memory, contiguous(shaped(frame.mT.reshape(-1, size), like)), strict=True))
        with functions.context():
            back, _ = functions.through_step(saved, tuple(gradients.values()))
        moved = flat([part for i, part in zip(gradients, back, strict=True) if i in memory])
        q, r = torch.linalg.qr(moved.view(batch, k, size).mT)
        taken = live[:, t, None]
        frame = q.where(taken[..., None], frame)
        growth += r.diagonal(dim1=1, dim2=2).abs().log().where(taken, 0)
    return frame, growth
