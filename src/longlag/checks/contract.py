"""One function for each promise that a cell makes. Each takes a cell that it may change.

A check raises `Fault`, and may return a note for the author.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longlag.cell import Cell
from longlag.checks.gradients import gradients
from longlag.checks.lines import LineLog, first_where, raised_at
from longlag.checks.trials import BATCH, OTHER_BATCH, TIME, Fault, close, inputs, logged, run, seeded
from longlag.errors import LonglagError
from longlag.flow.diagnostics.gates import gate_values
from longlag.flow.diagnostics.retention import retention
from longlag.flow.isolation import copied
from longlag.models.layers import Recurrent
from longlag.nested import leaves


def shapes(cell: Cell) -> None:
    """One sample or many give results of the right shape, in the precision of the cell's weights."""
    for batch in (BATCH, 1):
        x = inputs(cell, batch)
        whole = torch.no_grad()(partial(Recurrent(cell, "eager").forward, x))
        try:
            _expect_dtype(
                cell, x, partial(cell.initial_state, batch), initial_state=cell.initial_state(batch)
            )
            y, state = whole()
            _expect_dtype(cell, x, whole, step=state, output=y)
        except LonglagError as error:
            # The message names the method. One about the state as a whole concerns the initial one.
            method = next((m for m in ("step", "output") if f".{m} " in str(error)), "initial_state")
            raise Fault(str(error), LineLog(whole, cell).returns.get(method)) from None
        except RuntimeError as error:
            if x.dtype == torch.float32 or not _has_weights(cell):
                raise
            raise Fault(
                f"The cell runs in float32 but not in float64 ({error}). Keep a constant tensor with "
                "register_buffer, and take a new tensor's dtype from the input.",
                raised_at(error),
            ) from error


def arguments(cell: Cell) -> None:
    """The step leaves its input and the old state as they were."""
    x = inputs(cell)
    x, state = x[:, 0], tuple(part.clone() for part in run(cell, x[:, :0])[1])
    with torch.no_grad():
        log = LineLog(partial(cell, x, state), torch.nn.Module(), [x, *state])
    if log.writes:
        raise Fault("The cell changes its input or its old state in place. Make a new tensor.", log.writes[0])


def chunks(cell: Cell) -> None:
    """Two chunks, with the state handed on, give what one sequence does: nothing is kept elsewhere."""
    x, twins = inputs(cell), [copied(cell) for _ in range(4)]
    torch.default_generator.manual_seed(0)
    whole = run(twins[0], x)
    torch.default_generator.manual_seed(0)
    first, state = run(twins[1], x[:, :2])
    second, state = run(twins[2], x[:, 2:], state)
    if not close((torch.cat([first, second], 1), state), whole):
        writes = logged(twins[3], x).writes
        raise Fault(
            "Two chunks differ from one sequence. Keep whatever changes over time in the state.",
            writes[0] if writes else first_where([logged(cell, x), logged(cell, x)], _differ),
        )


def determinism(cell: Cell) -> None:
    """Evaluation from one initial state repeats exactly, and training repeats under one seed."""
    x = inputs(cell)
    for training, advice in ((False, "Draw noise only if self.training"), (True, "Draw noise with torch")):
        seeds = 0, int(not training)
        twins = [partial(seeded, copied(cell).train(training), x, seed) for seed in seeds]
        if not close(twins[0](), twins[1](), 0):
            line = first_where([LineLog(twin, cell) for twin in twins], _differ)
            raise Fault(f"Two runs on the same input differ. {advice}, and keep no global state.", line)


def samples(cell: Cell) -> None:
    """A sample's result depends neither on the others in its batch nor on their number."""
    for training, batch in ((True, BATCH), (False, OTHER_BATCH)):
        x, other = inputs(cell), inputs(cell, batch)
        other[0] = x[0]
        twins = [partial(seeded, copied(cell).train(training), given, 0) for given in (x, other)]
        ours, theirs = ([part[0] for part in leaves(twin())] for twin in twins)
        if not close(ours, theirs):
            line = first_where(
                [LineLog(twin, cell) for twin in twins],
                lambda a, b, batch=batch: _differ(_first_sample(a, BATCH), _first_sample(b, batch)),
            )
            raise Fault("A sample's result depends on the rest of its batch. Treat each row by itself.", line)


def padding(cell: Cell) -> None:
    """Each sample of a padded batch gives what it does alone, whatever the padding holds."""
    x, lengths = inputs(cell, 3), [TIME, 1, 3]
    for b, length in enumerate(lengths):
        x[b, length:] = torch.nan
    y, state = run(cell, x, None, lengths)
    for b, length in enumerate(lengths):
        padded = y[[b], :length], [part[[b]] for part in state]
        if not close(padded, run(cell, x[[b], :length])):
            raise Fault(
                "A padded sample differs from the same sample alone.", logged(cell, x).returns.get("step")
            )


def gates(cell: Cell) -> None:
    """The probe can read the gates that the cell names."""
    layer, x = Recurrent(cell, "eager"), inputs(cell)
    if any(gate.retains for gate in gate_values(layer, x).values()):
        retention(layer, x)


CONTRACT: list[Callable[[Cell], str | None]] = [
    shapes,
    arguments,
    determinism,
    chunks,
    samples,
    gradients,
    padding,
    gates,
]


def _has_weights(cell: Cell) -> bool:
    return next(cell.parameters(), None) is not None


def _expect_dtype(cell: Cell, x: Tensor, call: Callable[[], object], **results: Any) -> None:
    for method, parts in results.items() if _has_weights(cell) else ():
        for part in leaves(parts):
            continuous = isinstance(part, Tensor) and (part.is_floating_point() or part.is_complex())
            if continuous and part.dtype.to_real() != x.dtype:
                raise Fault(
                    f"{method} gives {part.dtype} in a cell of {x.dtype}. Take the dtype from a weight.",
                    LineLog(call, cell).returns.get(method),
                )


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and not close(a, b)


def _first_sample(tensor: Tensor, batch: int) -> Tensor | None:
    """The first sample's share of a value; None if the batch is folded into another axis."""
    if batch not in tensor.shape:
        return tensor if tensor.numel() % batch else None
    return tensor.select(tensor.shape.index(batch), 0)
