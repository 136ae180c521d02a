"""Picks the engine for a call."""

import warnings
from typing import Literal

import torch
from torch import Tensor

from longlag.cell import Cell, State
from longlag.engine import eager, fused
from longlag.engine.graph import Unsupported

Engine = Literal["auto", "fused", "eager"]
_said: set[str] = set()


def run(
    engine: Engine, cell: Cell, x: Tensor, state: State, lengths: Tensor | None
) -> tuple[Tensor, State, str]:
    """The output, the last state, and the engine that computed them."""
    name, refusal = type(cell).__name__, None
    # A single step, as in sampling, has no loop to fuse and would not repay packing the weights.
    if x.numel() and (engine == "fused" or (engine == "auto" and x.shape[1] > 1)):
        try:
            # torch.compile must leave a kernel alone.
            call = torch.compiler.disable(fused.run) if torch.compiler.is_compiling() else fused.run
            y, state = call(cell, x, state, lengths)
            return y, state, "fused"
        except Unsupported as error:
            if engine == "fused":
                raise Unsupported(f"{name} cannot run fused: {error}") from error.__cause__
            refusal = f"{name} runs on the slower eager loop: {error}"
    # The warning comes second, so that a broken cell gives its own error alone.
    y, state = eager.run(cell, cell.output_size, x, state, lengths)
    if refusal and refusal not in _said:
        _said.add(refusal)
        warnings.warn(refusal, stacklevel=2)
    return y, state, "eager"
