"""The fused engine beside the eager loop: the same numbers, and how much sooner."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from longlag.cell import Cell
from longlag.checks.trials import Fault
from longlag.errors import LonglagError
from longlag.models.layers import Recurrent

TIMED_BATCH, TIMED_LENGTH = 16, 128
_MOST_PASSES, _ENOUGH_SECONDS = 5, 1.0


def compare_engines(cell: Cell) -> str | None:
    """Why the cell cannot be fused, or None if its fused results and gradients equal eager ones."""
    x, lengths = torch.randn(5, 9, cell.input_size), [9, 3, 0, 8, 1]
    try:
        fused = _forward_and_backward(Recurrent(cell, "fused"), x, lengths)
    except LonglagError as error:
        return str(error)
    for name, expected in _forward_and_backward(Recurrent(cell, "eager"), x, lengths).items():
        # Equal infinities, as in a state in log space, are no difference.
        difference = float(torch.where(fused[name] == expected, 0, fused[name] - expected).norm())
        size = float(expected.nan_to_num(0, 0, 0).norm())
        if not difference <= 1e-3 * size + 1e-5:
            raise Fault(f"Fused and eager differ in {name}, by {difference:.1e} in {size:.1e}.", None)
    return None


def seconds(cell: Cell) -> dict[str, float]:
    """By engine, the best of a few forward and backward passes."""
    x = torch.randn(TIMED_BATCH, TIMED_LENGTH, cell.input_size)
    x.requires_grad_(not any(weight.requires_grad for weight in cell.parameters()))
    found: dict[str, float] = {}
    for layer in (Recurrent(cell, "eager"), Recurrent(cell, "fused")):
        layer(x[:, :2])[0].sum().backward()  # compiles
        times: list[float] = []
        while len(times) < _MOST_PASSES and sum(times) < _ENOUGH_SECONDS:
            start = time.perf_counter()
            layer(x)[0].sum().backward()
            times.append(time.perf_counter() - start)
        found[layer.engine] = min(times)
    return found


def _forward_and_backward(layer: Recurrent, x: Tensor, lengths: Sequence[int]) -> dict[str, Tensor]:
    sources = {"x": x.clone().requires_grad_()}
    sources |= {name: weight for name, weight in layer.cell.named_parameters() if weight.requires_grad}
    # Both engines must draw the same initial state and the same noise.
    torch.default_generator.manual_seed(0)
    y, state = layer(sources["x"], None, lengths)
    results = {"the output": y} | {
        f"state {name!r}": part
        for name, part in zip(layer.cell.state_names, state, strict=True)
        if part.is_floating_point()
    }
    torch.default_generator.manual_seed(1)
    loss = sum(
        ((result * torch.randn(result.shape)).sum() for result in results.values()), 0 * sources["x"].sum()
    )
    gradients = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    results |= {
        f"the gradient of {name}": gradient for name, gradient in zip(sources, gradients, strict=True)
    }
    return {name: value.detach() for name, value in results.items()}
