"""A step's random numbers. They are drawn before the kernel runs, and reach it as more columns of the input.

The draws are those of the eager loop, in its order, so one seed gives both engines the same numbers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longlag.engine.graph import Unsupported

# The method that fills a tensor with what each operation draws.
_METHODS = {
    **dict.fromkeys(("rand", "rand_like"), "uniform_"),
    **dict.fromkeys(("randn", "randn_like"), "normal_"),
    **{
        name: name for name in ("bernoulli_", "uniform_", "normal_", "exponential_", "log_normal_", "cauchy_")
    },
}


class Draw(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    dtype: torch.dtype
    width: int
    shared: bool
    """Whether all samples get the same numbers."""


def describe(name: str, args: Sequence[Any], result: Tensor, batch: int) -> Draw:
    """The draw that an ATen operation made."""
    in_place = name.endswith("_")
    if name not in _METHODS or not result.is_contiguous() or any(isinstance(a, Tensor) for a in args[1:]):
        raise Unsupported("it draws random numbers in a way that cannot be done beforehand")
    shared = result.dim() < 1 or len(result) != batch
    if shared and sum(size > 1 for size in result.shape) > 1:
        raise Unsupported("it draws random numbers for a whole matrix at every step")
    width = math.prod(result.shape[0 if shared else 1 :])
    return Draw(_METHODS[name], tuple(args[1:]) if in_place else (), result.dtype, width, shared)


def with_noise(x: Tensor, lengths: Tensor | None, draws: Sequence[Draw]) -> Tensor:
    """The input, `[batch, time, input]`, followed by each step's random numbers."""
    batch, time, _ = x.shape
    drawn = [x.new_zeros(time, 1 if draw.shared else batch, draw.width, dtype=draw.dtype) for draw in draws]
    fills = [(getattr(Tensor, draw.method), draw.arguments) for draw in draws]
    steps = time if lengths is None else int(lengths.max())
    for parts in zip(*(numbers[:steps] for numbers in drawn), strict=True):
        for (fill, arguments), part in zip(fills, parts, strict=True):
            fill(part, *arguments)
    return torch.cat(
        [x, *(numbers.to(x.dtype).transpose(0, 1).expand(batch, -1, -1) for numbers in drawn)], 2
    )
