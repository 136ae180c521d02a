"""Runs the checks on a cell, and words what goes wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from longlag.cell import Cell
from longlag.checks.construction import constructed
from longlag.checks.contract import CONTRACT, shapes
from longlag.checks.engines import compare_engines
from longlag.checks.lines import raised_at
from longlag.checks.trials import DoubleCasts, Fault, to_double
from longlag.errors import LonglagError
from longlag.flow.isolation import copied, isolated
from longlag.registry import make_cell

INPUT_SIZE, HIDDEN_SIZE = 3, 32


def check_cell(
    cell: str | Callable[..., Cell],
    /,
    input_size: int = INPUT_SIZE,
    hidden_size: int = HIDDEN_SIZE,
    *,
    fused: bool | None = None,
    **options: Any,
) -> None:
    """Run `longlag check` on a cell's name or class, and raise `LonglagError` at the first fault.

    A cell that cannot be fused passes, unless `fused` is true. `fused=False` leaves out compiling it.
    """
    if isinstance(cell, Cell):
        raise LonglagError(f"check_cell builds the cell itself. Pass the class, {type(cell).__name__}.")
    built = build(
        partial(
            partial(make_cell, cell) if isinstance(cell, str) else cell, input_size, hidden_size, **options
        )
    )
    for _ in passed_checks(built):
        pass
    if fused is not False and (reason := why_not_fused(built)) and fused:
        raise LonglagError(reason)


def build(make: Callable[[], Cell]) -> Cell:
    """The cell that is checked: always the same one, and in evaluation mode."""
    with _checking("building"):
        return constructed(make).eval()


def check_shapes(cell: Cell) -> None:
    """Raise unless the cell runs in the precision in which it was built."""
    with _checking("shapes"):
        shapes(copied(cell))


def passed_checks(cell: Cell) -> Iterator[tuple[str, str | None]]:
    """The name of each check as it passes, with any note. The first one that fails raises."""
    check_shapes(cell)
    # Double precision tells a small fault from rounding.
    for check in CONTRACT:
        with _checking(check.__name__), DoubleCasts():
            note = check(to_double(copied(cell)))
        yield check.__name__, note


def why_not_fused(cell: Cell) -> str | None:
    """None if the cell runs fused, in training and evaluation. Raises if that differs from the eager loop."""
    with _checking("fused"):
        return compare_engines(copied(cell).train()) or compare_engines(cell)


@contextmanager
def _checking(name: str) -> Iterator[None]:
    with isolated(torch.zeros(0)):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except Exception as error:  # the author's code may raise anything
            line = error.line if isinstance(error, Fault) else raised_at(error)
            reason = error if isinstance(error, Fault | LonglagError) else f"{type(error).__name__}: {error}"
            where = f"\n  at {line}" if line else ""
            raise LonglagError(f"Check {name!r} failed. {reason}{where}") from error
