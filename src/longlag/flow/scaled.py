"""Vectors with an exponent of their own, so that no length of sequence takes them out of range."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

RANGE = 240
"""Decades that a gradient may move within a span. What lies 50 more below it is still a normal float64."""


class Scaled(NamedTuple):
    """The vectors `values * 10 ** exponent`: values are `[batch, time, ...]`, exponents `[batch, time]`.

    The largest entry of a vector has magnitude 1. A zero vector has the exponent `-inf` and finite values.
    """

    values: Tensor
    exponent: Tensor

    @staticmethod
    def of(values: Tensor, exponent: Tensor | float = 0.0, copy: bool = False) -> "Scaled":
        """`values * 10 ** exponent`. Without `copy`, it takes `values` over and normalises them in place."""
        flat = _vectors(values)
        peak = torch.maximum(flat.amax(2), -flat.amin(2))
        divisor = rows(peak.masked_fill(peak == 0, 1), values)
        return Scaled(values / divisor if copy else values.div_(divisor), peak.log10() + exponent)

    @staticmethod
    def at_step(values: Tensor, steps: Tensor, time: int) -> "Scaled":
        """`values[b]` at step `steps[b]` and zero at the others, in the memory of one step. Not for `put`."""
        one = Scaled.of(values[:, None])
        elsewhere = torch.arange(time, device=steps.device) != steps[:, None]
        # A vector that is not finite shows in its exponent, and must not spoil the other steps.
        every = one.values.nan_to_num().expand(-1, time, *values.shape[1:])
        return Scaled(every, one.exponent.masked_fill(elsewhere, -math.inf))

    @staticmethod
    def zeros(like: Tensor) -> "Scaled":
        """Zero vectors in the shape of `like`."""
        exponent = torch.full(like.shape[:2], -math.inf, dtype=torch.float64, device=like.device)
        return Scaled(torch.zeros_like(like), exponent)

    def put(self, start: int, piece: "Scaled") -> None:
        """Write `piece` over the steps from `start` on."""
        for whole, part in zip(self, piece, strict=True):
            whole[:, start : start + part.shape[1]] = part

    def span(self, start: int, stop: int) -> "Scaled":
        return Scaled(self.values[:, start:stop], self.exponent[:, start:stop])

    def only(self, kept: Tensor) -> "Scaled":
        """Zero vectors except where `kept`, `[batch, time]`, is true."""
        finite = self.exponent < math.inf
        values = self.values if finite.all() else self.values.where(rows(kept, self.values), 0)
        return Scaled(values, self.exponent.masked_fill(~kept, -math.inf))

    def plain(self, exponent: Tensor | float = 0.0) -> Tensor:
        """The vectors as ordinary numbers, in units of `10 ** exponent`."""
        return self.values * rows(10 ** (self.exponent - exponent), self.values)

    def log10_norm(self) -> Tensor:
        return torch.linalg.vector_norm(_vectors(self.values), dim=2).log10() + self.exponent


class LayerGradient(NamedTuple):
    """For each part of the state that has a gradient: its log10 norm, `[batch, time]`, and the gradient at
    its first value. `inputs` is the gradient at the layer's inputs. None stands for zero or for not wanted.
    """

    log10_norms: list[Tensor]
    first: list[Scaled | None]
    inputs: Scaled | None


def rows(per_row: Tensor, like: Tensor) -> Tensor:
    """`per_row` with trailing axes added, so that it broadcasts over `like`."""
    return per_row.reshape(*per_row.shape, *[1] * (like.dim() - per_row.dim()))


def common_exponent(exponents: Tensor, dim: int) -> Tensor:
    """The largest exponent along `dim`, or 0 where all the vectors are zero."""
    largest = exponents.amax(dim)
    return largest.masked_fill(largest == -math.inf, 0)


def total(terms: Sequence[Scaled]) -> Scaled:
    """The sum, with exponents aligned first."""
    if len(terms) == 1:
        return terms[0]
    exponent = common_exponent(torch.stack([term.exponent for term in terms]), 0)
    return Scaled.of(torch.stack([term.plain(exponent) for term in terms]).sum(0), exponent)


def joint_log10_norm(log10_norms: Sequence[Tensor]) -> Tensor:
    """log10 of the norm of several vectors laid end to end, from log10 of the norm of each."""
    unit = 2 * math.log(10)
    return (torch.stack(list(log10_norms)) * unit).logsumexp(0) / unit


def decades_moved(found: Tensor, entering: Tensor) -> float:
    """How far exponents, `[gradients, batch, time]`, lie from the span's unit; infinite if one may be lost.

    A gradient that is zero everywhere although something has entered may have underflowed in a single step,
    and one that is not finite may have overflowed. A sample that was not finite on entry is past help.
    """
    sound = (entering < math.inf).all(1, keepdim=True)
    expected = (entering > -math.inf).flip(1).cummax(1).values.flip(1)
    zero = found == -math.inf
    distance = found.abs().nan_to_num(math.inf, math.inf).masked_fill(zero, 0).amax(0)
    distance = distance.masked_fill(zero.all(0) & expected, math.inf)
    return float(distance.masked_fill(~sound, 0).max())


def _vectors(values: Tensor) -> Tensor:
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
