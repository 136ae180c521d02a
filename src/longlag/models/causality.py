"""Finds which steps a block or a mixer looks at. Seeing a later step would give the answer away."""

import copy
from typing import Any

import torch
from torch import nn

from longlag.errors import LonglagError

_STEPS = 9


def looks_back(module: nn.Module, width: int, *arguments: Any) -> bool:
    """Whether `module(x, *arguments)` mixes earlier steps into later ones. Raises if it mixes any others."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        trial = copy.deepcopy(module).train()
        for weight in trial.parameters():  # a weight that starts at zero would hide its path
            weight.detach().add_(0.1 * torch.randn_like(weight))
        x = torch.randn(2, _STEPS, width, requires_grad=True)
        y = trial(x, *arguments)
        y = y[0] if isinstance(y, tuple) else y
        middle = _STEPS // 2
        (gradient,) = torch.autograd.grad(y[0, middle], x, torch.randn_like(y[0, middle]))
    # A convolution by FFT leaves rounding errors at the steps that it does not use.
    seen = gradient.abs().amax(2) > 1e-5 * gradient.abs().max()
    if seen[1].any() or seen[0, middle + 1 :].any():
        raise LonglagError(
            f"{type(module).__name__} lets a step see {'other samples' if seen[1].any() else 'later steps'}. "
            "Each step may depend only on its own sample's steps so far."
        )
    return bool(seen[0, :middle].any())
