"""Runs the checks on a cell, and words what goes wrong."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from longlag.cell import Cell, describe
from longlag.checks.contract import CONTRACT, Fault
from longlag.checks.engines import compare_engines
from longlag.checks.lines import raised_at
from longlag.errors import LonglagError
from longlag.flow.isolation import isolated
from longlag.registry import cells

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
    built = build(
        partial(cells[cell].build if isinstance(cell, str) else cell, input_size, hidden_size, **options)
    )
    for _ in passed_checks(built):
        pass
    if fused is not False and (reason := why_not_fused(built)) and fused:
        raise LonglagError(reason)


def build(make: Callable[[], Cell]) -> Cell:
    """The cell that is checked: always the same one, and in evaluation mode."""
    with _checking("building"):
        cell = make()
        if not isinstance(cell, Cell):
            raise Fault(f"Expected a longlag.Cell, got {describe(cell)}.", None)
        if not hasattr(cell, "hidden_size"):
            raise Fault("The constructor must call super().__init__(input_size, hidden_size).", None)
        return cell.eval()


def passed_checks(cell: Cell) -> Iterator[str]:
    """The name of each check as it passes. The first one that fails raises."""
    for check in CONTRACT:
        with _checking(check.__name__):
            check(copy.deepcopy(cell).double())
        yield check.__name__


def why_not_fused(cell: Cell) -> str | None:
    """None if the cell runs fused. Raises if it then computes anything but what the eager loop does."""
    with _checking("fused"):
        return compare_engines(cell)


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
