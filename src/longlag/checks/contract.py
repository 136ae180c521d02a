"""One function for each promise that a cell makes. Each takes a cell that it may change."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from longlag.cell import Cell
from longlag.checks.lines import Line, Trace, first_where, raised_at
from longlag.errors import LonglagError
from longlag.flow.gates import gate_values, retention
from longlag.flow.isolation import copied
from longlag.models.layers import Recurrent

# Primes, so that the batch axis can be told from the others.
BATCH, OTHER_BATCH, TIME = 7, 11, 5


class Fault(Exception):
    """A broken promise, with the line that breaks it if that is known."""

    def __init__(self, message: str, line: Line | None) -> None:
        super().__init__(message)
        self.line = line


def shapes(cell: Cell) -> None:
    """One sample or many, in float32 or float64, give results of the right shape and type."""
    for batch, dtype in ((BATCH, torch.float32), (1, torch.float32), (BATCH, torch.float64)):
        x = _inputs(cell.to(dtype), batch)
        try:
            results = {"initial_state": cell.initial_state(batch)}
            _expect_dtype(cell, x, results)
            y, results["step"] = _run(cell, x)
            _expect_dtype(cell, x, {**results, "output": (y,)})
        except LonglagError as error:
            # The message names the method. One about the state as a whole concerns the initial one.
            method = next((m for m in ("step", "output") if f".{m} " in str(error)), "initial_state")
            raise Fault(str(error), _trace(cell, x).returns.get(method)) from None
        except RuntimeError as error:
            if dtype == torch.float32:
                raise
            raise Fault(
                f"The cell runs in float32 but not in float64 ({error}). Keep a constant tensor with "
                "register_buffer, and take a new tensor's dtype from the input.",
                raised_at(error),
            ) from error


def arguments(cell: Cell) -> None:
    """The step leaves its input and the old state as they were."""
    x = _inputs(cell)
    x, state = x[:, 0], tuple(part.clone() for part in _run(cell, x[:, :0])[1])
    with torch.no_grad():
        trace = Trace(partial(cell, x, state), torch.nn.Module(), [x, *state])
    if trace.writes:
        raise Fault(
            "The cell changes its input or its old state in place. Make a new tensor.", trace.writes[0]
        )


def chunks(cell: Cell) -> None:
    """Two chunks, with the state handed on, give what one sequence does: nothing is kept elsewhere."""
    x, twins = _inputs(cell), [copied(cell) for _ in range(4)]
    torch.default_generator.manual_seed(0)
    whole = _run(twins[0], x)
    torch.default_generator.manual_seed(0)
    first, state = _run(twins[1], x[:, :2])
    second, state = _run(twins[2], x[:, 2:], state)
    if not _close((torch.cat([first, second], 1), state), whole):
        writes = _trace(twins[3], x).writes
        raise Fault(
            "Two chunks differ from one sequence. Keep whatever changes over time in the state.",
            writes[0] if writes else first_where([_trace(cell, x), _trace(cell, x)], _differ),
        )


def determinism(cell: Cell) -> None:
    """Evaluation repeats exactly, and training repeats under one seed."""
    x = _inputs(cell)
    for training, advice in ((False, "Draw noise only if self.training"), (True, "Draw noise with torch")):
        seeds = 0, int(not training)
        twins = [partial(_seeded, copied(cell).train(training), x, seed) for seed in seeds]
        if not _close(twins[0](), twins[1](), 0):
            line = first_where([Trace(twin, cell) for twin in twins], _differ)
            raise Fault(f"Two runs on the same input differ. {advice}, and keep no global state.", line)


def samples(cell: Cell) -> None:
    """A sample's result depends neither on the others in its batch nor on their number."""
    for training, batch in ((True, BATCH), (False, OTHER_BATCH)):
        x, other = _inputs(cell), _inputs(cell, batch)
        other[0] = x[0]
        twins = [partial(_seeded, copied(cell).train(training), given, 0) for given in (x, other)]
        ours, theirs = ([part[0] for part in tree_leaves(twin())] for twin in twins)
        if not _close(ours, theirs):
            line = first_where(
                [Trace(twin, cell) for twin in twins],
                lambda a, b, batch=batch: _differ(_first_sample(a, BATCH), _first_sample(b, batch)),
            )
            raise Fault("A sample's result depends on the rest of its batch. Treat each row by itself.", line)


def padding(cell: Cell) -> None:
    """Each sample of a padded batch gives what it does alone, whatever the padding holds."""
    x, lengths = _inputs(cell, 3), [TIME, 1, 3]
    for b, length in enumerate(lengths):
        x[b, length:] = torch.nan
    y, state = _run(cell, x, None, lengths)
    for b, length in enumerate(lengths):
        padded = y[[b], :length], [part[[b]] for part in state]
        if not _close(padded, _run(cell, x[[b], :length])):
            raise Fault(
                "A padded sample differs from the same sample alone.", _trace(cell, x).returns.get("step")
            )


def gradients(cell: Cell) -> None:
    """Results are finite, and their derivatives by the input and the weights equal finite differences."""
    _gradients(cell)
    # Finite differences say nothing of a cell that updates itself in training, as spectral norm does.
    if not _trace(cell.train(), _inputs(cell)).writes:
        _gradients(cell)


def _gradients(cell: Cell) -> None:
    layer, x = Recurrent(cell, "eager"), _inputs(cell)
    # Weights that start at exactly zero may sit on a kink.
    weights = {name: w.detach() + 0.01 * torch.randn_like(w) for name, w in layer.named_parameters()}
    directions = [
        torch.randn_like(tensor) / max(tensor.numel(), 1) ** 0.5 for tensor in (x, *weights.values())
    ]

    def moved(amounts: Tensor) -> Any:
        x_moved, *rest = (
            t + a * d for t, a, d in zip((x, *weights.values()), amounts, directions, strict=True)
        )
        torch.default_generator.manual_seed(0)
        return torch.func.functional_call(layer, dict(zip(weights, rest, strict=True)), (x_moved,))

    zero, step = x.new_zeros(len(directions), requires_grad=True), 1e-7
    if not all(part.isfinite().all() for part in tree_leaves(moved(zero))):
        line = first_where([Trace(partial(moved, zero), cell)], lambda value: not value.isfinite().all())
        raise Fault("The result is not finite.", line)
    if _overwritten(moved(zero), zero):
        values = Trace(partial(moved, zero), cell).values
        later = itertools.dropwhile(lambda value: not _overwritten(value.tensor, zero), values)
        raise Fault(
            "A value that the backward pass needs is changed in place. Make a new tensor.",
            next((value.line for value in later if value.in_place), None),
        )
    if torch.autograd.gradcheck(
        lambda amounts: _digest(moved(amounts)), zero, eps=step, raise_exception=False
    ):
        return

    def wrong(here: Tensor, ahead: Tensor, behind: Tensor) -> bool:
        value = _digest(here)
        (slope,) = torch.autograd.grad(value + 0 * zero.sum(), zero, retain_graph=True)
        return not torch.allclose(slope.sum(), (_digest(ahead) - _digest(behind)) / (2 * step), 1e-3, 1e-5)

    line = first_where([Trace(partial(moved, zero + shift), cell) for shift in (0, step, -step)], wrong)
    raise Fault("The gradient differs from finite differences: it is cut, wrong or not finite.", line)


def gates(cell: Cell) -> None:
    """The probe can read the gates that the cell names."""
    layer, x = Recurrent(cell, "eager"), _inputs(cell)
    if any(gate.retains for gate in gate_values(layer, x).values()):
        retention(layer, x)


CONTRACT: list[Callable[[Cell], None]] = [
    shapes,
    arguments,
    determinism,
    chunks,
    samples,
    gradients,
    padding,
    gates,
]


def _inputs(cell: Cell, batch: int = BATCH) -> Tensor:
    dtype = next((weight.real.dtype for weight in cell.parameters()), torch.float64)
    return torch.randn(batch, TIME, cell.input_size, dtype=dtype)


@torch.no_grad()
def _run(cell: Cell, *arguments: Any) -> Any:
    return Recurrent(cell, "eager")(*arguments)


def _seeded(cell: Cell, x: Tensor, seed: int) -> Any:
    torch.default_generator.manual_seed(seed)
    return _run(cell, x)


def _trace(cell: Cell, x: Tensor) -> Trace:
    return Trace(partial(_run, cell, x), cell)


def _expect_dtype(cell: Cell, x: Tensor, results: dict[str, Any]) -> None:
    if next(cell.parameters(), None) is None:
        return
    for method, parts in results.items():
        for part in tree_leaves(parts):
            if isinstance(part, Tensor) and part.is_floating_point() and part.dtype != x.dtype:
                call = partial(cell.initial_state, 1) if method == "initial_state" else partial(_run, cell, x)
                raise Fault(
                    f"{method} gives {part.dtype} in a cell of {x.dtype}. Take the dtype from a weight.",
                    Trace(call, cell).returns.get(method),
                )


def _overwritten(results: Any, source: Tensor) -> bool:
    try:
        torch.autograd.grad(_digest(results) + 0 * source.sum(), source, retain_graph=True)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return True
    return False


def _close(a: Any, b: Any, tolerance: float = 1e-8) -> bool:
    pairs = zip(tree_leaves(a), tree_leaves(b), strict=True)
    return all(p.shape == q.shape and torch.allclose(p, q, tolerance, tolerance, True) for p, q in pairs)


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and not _close(a, b)


def _first_sample(tensor: Tensor, batch: int) -> Tensor | None:
    """The first sample's share of a value; None if the batch is folded into another axis."""
    if batch not in tensor.shape:
        return tensor if tensor.numel() % batch else None
    return tensor.select(tensor.shape.index(batch), 0)


def _digest(values: Any) -> Tensor:
    """A fixed linear function of all the floats in `values`, with no pattern that an error could hide in."""
    parts = [torch.view_as_real(part) if part.is_complex() else part for part in tree_leaves(values)]
    flat = torch.cat(
        [torch.zeros(0), *(part.flatten() for part in parts if part.is_floating_point())]
    ).double()
    return flat @ torch.arange(len(flat), dtype=torch.float64).square().cos() / max(len(flat), 1) ** 0.5
