"""What the checks share: inputs, runs of a cell, comparisons, and the fault that they raise."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from longlag.cell import Cell, State
from longlag.checks.lines import Line, LineLog
from longlag.models.layers import Lengths, Recurrent
from longlag.nested import leaves

# Primes, so that the batch axis can be told from the others.
BATCH, OTHER_BATCH, TIME = 7, 11, 5

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


class Fault(Exception):
    """A broken promise, with the line that breaks it if that is known."""

    def __init__(self, message: str, line: Line | None) -> None:
        super().__init__(message)
        self.line = line


class DoubleCasts(TorchFunctionMode):
    """Makes a cast to single precision, such as `x.float()` or `x.to(torch.cfloat)`, one to double.

    A cell may well hold such a cast, and its rounding would drown the differences that the checks look for.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        def wider(value: Any) -> Any:
            return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value

        if wide := {"float": torch.float64, "cfloat": torch.complex128}.get(getattr(func, "__name__", "")):
            return args[0].to(wide)
        return func(*map(wider, args), **{name: wider(value) for name, value in (kwargs or {}).items()})


def to_double(cell: Cell) -> Cell:
    """`cell.double()`, for complex weights too."""
    for tensor in itertools.chain(cell.parameters(), cell.buffers()):
        tensor.data = tensor.data.to(_WIDER.get(tensor.dtype, tensor.dtype))
    return cell


def inputs(cell: Cell, batch: int = BATCH, time: int = TIME) -> Tensor:
    """Gaussian inputs in the precision of the cell's weights."""
    tensors = itertools.chain(cell.parameters(), cell.buffers())
    dtypes = (t.dtype.to_real() for t in tensors if t.is_floating_point() or t.is_complex())
    return torch.randn(batch, time, cell.input_size, dtype=next(dtypes, torch.float64))


@torch.no_grad()
def run(cell: Cell, x: Tensor, state: State | None = None, lengths: Lengths = None) -> tuple[Tensor, State]:
    """The eager loop. A random initial state is the same draw for every sample of every run."""
    if state is None:
        with torch.random.fork_rng(devices=[]):
            stream = torch.default_generator.manual_seed(0).get_state()
            first = cell.initial_state(1)
            if not torch.equal(stream, torch.get_rng_state()):
                state = tuple(part.repeat_interleave(len(x), 0) for part in first)
    return Recurrent(cell, "eager")(x, state, lengths)


def seeded(cell: Cell, x: Tensor, seed: int) -> tuple[Tensor, State]:
    torch.default_generator.manual_seed(seed)
    return run(cell, x)


def logged(cell: Cell, x: Tensor) -> LineLog:
    return LineLog(partial(run, cell, x), cell)


def close(a: Any, b: Any, tolerance: float = 1e-8) -> bool:
    pairs = zip(leaves(a), leaves(b), strict=True)
    return all(p.shape == q.shape and torch.allclose(p, q, tolerance, tolerance, True) for p, q in pairs)
