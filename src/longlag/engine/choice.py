"""Picks the engine for a call."""

import warnings
from types import ModuleType
from typing import Literal

from torch import Tensor

from longlag.cell import Cell, State
from longlag.engine import eager
from longlag.engine.graph import Unsupported

Engine = Literal["auto", "fused", "eager"]
_said: set[str] = set()


def kernel_source(cell: Cell, x: Tensor, state: State) -> str:
    return _fused().fused_for(cell, x, state)[0].kernel.source(len(x))


def _fused() -> ModuleType:
    """The compiler. It is slow to import, and it cannot be imported at all if torch has moved its tracer."""
    try:
        from longlag.engine import fused
    except ImportError as error:
        raise Unsupported(f"the compiler cannot be imported: {error}") from error
    return fused


def run(
    engine: Engine, cell: Cell, x: Tensor, state: State, lengths: Tensor | None, outputs: bool = True
) -> tuple[Tensor, State, str]:
    """The output, the last state, and the engine that computed them. Without `outputs`, ignore the first."""
    name, refusal = type(cell).__name__, None
    # A single step, as in sampling, has no loop to fuse and would not repay packing the weights.
    if x.numel() and (engine == "fused" or (engine == "auto" and x.shape[1] > 1)):
        try:
            if result := _fused().run(cell, x, state, lengths, engine == "fused", outputs):
                return result[0], result[1], "fused"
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
