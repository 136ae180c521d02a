"""The fused engine beside the eager loop: the same numbers, and how much sooner."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from longlag.cell import Cell
from longlag.checks.contract import Fault
from longlag.errors import LonglagError
from longlag.flow.step import continuous, dense, pulled_back
from longlag.models.layers import Recurrent

TIMED_BATCH, TIMED_LENGTH = 32, 200


def compare_engines(cell: Cell) -> str | None:
    """Why the cell cannot be fused, or None if its fused results and gradients equal eager ones."""
    x, lengths = torch.randn(5, 9, cell.input_size), [9, 3, 0, 8, 1]
    try:
        fused = _forward_and_backward(Recurrent(cell, "fused"), x, lengths)
    except LonglagError as error:
        return str(error)
    eager = _forward_and_backward(Recurrent(cell, "eager"), x, lengths)
    for name, expected in eager.items():
        difference, size = (float(t.norm()) for t in (fused[name] - expected, expected))
        if not difference <= 1e-3 * size + 1e-5:
            raise Fault(f"Fused and eager differ in {name}, by {difference:.1e} in {size:.1e}.", None)
    return None


def seconds(cell: Cell) -> dict[str, float]:
    """By engine, the best of a few forward and backward passes. The first one compiles."""
    x = torch.randn(TIMED_BATCH, TIMED_LENGTH, cell.input_size)
    x.requires_grad_(not any(weight.requires_grad for weight in cell.parameters()))
    found: dict[str, float] = {}
    for layer in (Recurrent(cell, "eager"), Recurrent(cell, "fused")):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            y, _ = layer(x)
            y.sum().backward()
            times.append(time.perf_counter() - start)
        found[layer.engine] = min(times)
    return found


def _forward_and_backward(layer: Recurrent, x: Tensor, lengths: Sequence[int]) -> dict[str, Tensor]:
    weights = {name: weight for name, weight in layer.cell.named_parameters() if weight.requires_grad}
    sources = {"x": x.clone().requires_grad_(), **weights}
    y, state = layer(sources["x"], None, lengths)
    results, inputs = [y, *continuous(state)], list(sources.values())
    torch.default_generator.manual_seed(0)
    seeds = [torch.randn(result.shape, dtype=result.dtype) for result in results]
    names = ["the output", *(f"state {k}" for k in range(len(results) - 1))]
    names += [f"the gradient of {name}" for name in sources]
    values = [*results, *dense(pulled_back(results, seeds, inputs), inputs)]
    return {name: value.detach() for name, value in zip(names, values, strict=True)}
