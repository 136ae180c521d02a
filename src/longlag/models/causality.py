"""Finds which steps a block or a mixer looks at. Seeing a later step would give the answer away.

It changes inputs and compares outputs, since a gradient would miss a path through `detach` or a comparison.
"""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.models.block import Block

_FEWEST_STEPS, _MOST_STEPS = 9, 131
_ROUNDING = 1e-4
"""A convolution by FFT leaves errors below this share of the output at the steps that it does not use."""


def looks_back(module: nn.Module, width: int, time: int) -> bool:
    """Whether a block or mixer brings earlier steps into later ones. Raises if it brings in any others.

    It is tried on about `time` steps, as work in chunks may show only on a sequence of several.
    """
    time = min(max(time, _FEWEST_STEPS), _MOST_STEPS)
    with _same_random_numbers(), torch.inference_mode(False), torch.no_grad():
        trial = copy.deepcopy(module).train()
        for weight in trial.parameters():  # a weight that starts at zero would hide its path
            weight.add_(0.1 * torch.randn_like(weight))
        x, other = torch.randn(2, 2, time, width)
        sample, step = torch.arange(2)[:, None], torch.arange(time)

        def reaches_the_rest(replaced: Tensor, y: Tensor, mixes: tuple[Any, ...]) -> bool:
            change = (_output(trial, other.where(replaced[..., None], x), mixes) - y).abs().amax(2)
            return bool((change.masked_fill(replaced, 0) > _ROUNDING * y.abs().max()).any())

        # In the place of a cell stands one with a memory, which shows a block that runs it backwards.
        mixes = (lambda z: torch.tanh(z + 0.1 * z.cumsum(1)),) if isinstance(module, Block) else ()
        y = _output(trial, x, mixes)
        cuts = 1, time // 2, time // 2 + 1, time - 1
        for replaced, seen in [(sample == 1, "other samples"), *((step >= c, "later steps") for c in cuts)]:
            if reaches_the_rest(replaced, y, mixes):
                raise LonglagError(
                    f"{type(module).__name__} lets a step see {seen}. "
                    "Each step may depend only on its own sample's steps so far."
                )
        if not mixes:
            return True
        # With a cell that has no memory, whatever crosses a cut goes through the block itself.
        y = _output(trial, x, (torch.tanh,))
        return any(reaches_the_rest(step < cut, y, (torch.tanh,)) for cut in cuts[1:3])


def _output(module: nn.Module, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    """Each call starts from the same buffers and random numbers, so that only `x` can change its result."""
    with _same_random_numbers():
        y = copy.deepcopy(module)(x.clone(), *arguments)
    return y[0] if isinstance(y, tuple) else y


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
