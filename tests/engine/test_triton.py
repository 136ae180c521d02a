"""The GPU kernels without a GPU: their compiled PTX on the emulator, and plain Triton on its interpreter.

`exhaustive_gpu.py` has many more cells, sizes and cards.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import torch
from engine_cells import MATRIX_CELLS, ODD, Written, arguments, assert_agrees, planned_as, results, stock_cell
from simulated_cards import (
    Emulated,
    Interpreted,
    assert_plain_and_without_spills,
    kernel_for,
    running_on,
    step_of,
)
from stock_cells import STOCK

from longlag import LonglagError, Recurrent
from longlag.engine.gpu.rows.kernel import RowKernel
from longlag.engine.gpu.rows.layouts import layouts
from longlag.engine.gpu.rows.narrow import Narrow
from longlag.engine.gpu.rows.wide.tiling import Tiles
from longlag.engine.gpu.stages.kernel import StagedKernel
from longlag.engine.plan.rows.plan import make_plan


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def emulate(cell, batch=3, time=3, layout=None, capability=90):
    precision = getattr(layout, "precision", "ieee")
    with running_on(Emulated(capability), precision, layout) as built:
        assert_agrees(cell, *arguments(cell, batch, time), floor=2e-3 if precision == "tf32" else 2e-6)
    return built[0]


@pytest.mark.parametrize(
    ("name", "warps"),
    [("projected", 1), ("norms", 1), ("width_one", 1), ("in_place", 2), ("scalar_state", 4)],
)
def test_a_narrow_kernel_agrees_with_float64(name, warps):
    assert isinstance(emulate(ODD[name](), layout=Narrow(warps)), RowKernel)


@pytest.mark.parametrize(
    ("cell", "layout", "batch"),
    [
        (lambda: stock_cell("lstm", 3, 37), Tiles(8, 3, "tf32"), 11),
        (lambda: stock_cell("gru", 18), Tiles(16, 2, "ieee"), 13),
        # More programs than a sample has threads.
        (lambda: Written(lambda s, x, h: (s.w(x) + h).softmax(1), hidden_size=133), Tiles(32, 9, "tf32"), 2),
    ],
)
def test_a_wide_kernel_agrees_with_float64(cell, layout, batch):
    emulate(cell(), batch, layout=layout, capability=80)


def test_the_layout_follows_the_size():
    def choices(width):
        return layouts(make_plan(step_of(stock_cell("lstm", 3, width)), for_gpu=True), 32, 132, "tf32")

    assert isinstance(choices(64)[0], Narrow) and isinstance(choices(256)[0], Tiles)
    with pytest.raises(LonglagError, match="does not fit"):
        choices(2600)


def frozen_input():
    cell = stock_cell("rnn")
    cell.input.requires_grad_(False)
    return cell


@pytest.mark.parametrize(
    "make",
    [
        lambda: stock_cell("lstm", 3, 7),
        lambda: stock_cell("lstm", 18, 7),
        frozen_input,
        lambda: Written(lambda s, x, h: (x * h + s.u(h)).tanh(), 20, 20),
        lambda: stock_cell("gla", 3, 8),
    ],
)
def test_the_ways_of_calling(make):
    """With an input that is multiplied in the loop, before it and not at all, and with a staged plan."""
    cell = make()
    x, weights = torch.randn(3, 2, cell.input_size).transpose(0, 1), [*cell.parameters()]
    weights = [weight for weight in weights if weight.requires_grad]
    with running_on(Emulated()):
        fused, eager = (Recurrent(cell, engine)(x)[0] for engine in ("fused", "eager"))
        for options in ({"retain_graph": True}, {"create_graph": True}):
            ours, theirs = (
                torch.autograd.grad(y.sum(), weights, allow_unused=True, **options) for y in (fused, eager)
            )
            torch.testing.assert_close(ours, theirs)
        with torch.autocast("cpu"):
            ours = torch.autograd.grad(fused.mul_(1).sum(), weights, allow_unused=True)
        torch.testing.assert_close(ours, theirs)
        with torch.no_grad():
            torch.testing.assert_close(Recurrent(cell, "fused")(x)[0], eager)


def test_every_stock_cell_with_a_matrix_state_agrees_with_float64_on_the_interpreter():
    """Triton chooses its interpreter when it is imported, so this file runs in a process of its own."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert set(result.stdout.split()) >= set(MATRIX_CELLS)


def interpret_matrix_states():
    for name in STOCK:
        cell = stock_cell(name, 5, 12)
        if any(part.dim() > 2 for part in cell.initial_state(1)):
            # Eighteen steps pass one of the states that the forward kernel keeps.
            with running_on(Interpreted()) as built:
                assert_agrees(cell, *arguments(cell, 2, 18))
            assert isinstance(built[0], StagedKernel)
            print(name)


def test_heads_that_several_warps_and_programs_share_have_no_race():
    kernel = emulate(MATRIX_CELLS["gated_deltanet"](64), batch=2, time=18)
    assert any(r.program.warps > 1 and r.program.groups > 2 for r in kernel.recurrences)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["gated_deltanet", "mlstm"])
def test_a_head_of_64_compiles_without_spills(name, capability):
    assert_plain_and_without_spills(MATRIX_CELLS[name](64), capability)


@pytest.mark.parametrize("name", ["heads", "matrix_memory", "scalar_state"])
def test_a_recurrence_with_weights_and_rearrangements_agrees_with_float64(name):
    with planned_as("stages"):
        assert isinstance(emulate(ODD[name]()), StagedKernel)


def test_a_cell_that_slices_cut_into_single_columns_gets_a_staged_kernel():
    assert isinstance(emulate(ODD["indexed"]()), StagedKernel)


def test_a_comparison_comes_out_the_same_when_it_is_computed_again():
    def step(s, x, h):
        z = h * s.w(x) + s.v(x) * s.p
        return torch.where(z == z.amax(1, keepdim=True), z, 0.3 * z).tanh()

    with planned_as("stages"):
        emulate(Written(step), batch=9)


def agrees_where_not_finite(cell, x):
    with running_on(Emulated()):
        ours, theirs = (results(cell, engine, x, None, None) for engine in ("fused", "eager"))
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-5)
    return ours


@pytest.mark.parametrize("move", [lambda z: z.roll(1, 1), lambda z: z.flip(1)])
def test_a_move_does_not_spread_an_infinity(move):
    x = torch.randn(2, 4, 21)
    x[0, 0, 3], x[1, 2, 20] = torch.inf, torch.nan
    y, *_ = agrees_where_not_finite(Written(lambda s, x, h: 0.9 * move(h) + move(x), 21, 21), x)
    assert (~y.isfinite()).sum() == 4 + 2


@pytest.mark.parametrize("width", [4, 12])
def test_a_product_does_not_read_the_other_columns_of_the_input(width):
    """The narrower input is multiplied inside the loop, and the wider one before it."""

    def step(s, x, h):
        known, optional = x.chunk(2, 1)
        return torch.tanh(s.u(known) + s.r(h) + torch.where(optional == optional, optional, 0))

    x = torch.randn(2, 3, 2 * width)
    x[0, 1, -1] = torch.nan
    assert all(t.isfinite().all() for t in agrees_where_not_finite(Written(step, 2 * width, width), x))


def test_an_infinite_gradient_reaches_only_the_input_that_it_belongs_to():
    def step(s, x, a, b):
        first, second = x.chunk(2, 1)
        return (s.u(first) + a).tanh(), (s.r(second) + b).abs().sqrt()

    x = torch.randn(2, 2, 8)
    x[0, 0, 4:] = 0
    d_x = agrees_where_not_finite(Written(step, 8, 4, shapes=[(4,), (4,)]), x)[3]
    assert d_x[..., :4].isfinite().all() and not d_x[0, 0, 4:].isfinite().any()


@pytest.mark.parametrize("plan", ["rows", "stages"])
def test_random_numbers_are_those_of_the_eager_loop(plan):
    cell = Written(lambda s, x, h: torch.tanh(s.w(x) + s.u(h) * torch.rand_like(h)), hidden_size=16)
    call, found = arguments(cell, 3, 3, padded=False), []
    with planned_as(plan), running_on(Emulated()):
        for engine in ("fused", "eager"):
            torch.manual_seed(1)
            found.append(results(cell, engine, *call))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_recurrence_that_no_kernel_can_hold_is_refused():
    wide = Written(lambda s, x, h: torch.tanh(s.w(x) + s.u(h) + h.flip(1)), hidden_size=200)
    with pytest.raises(LonglagError, match="does not fit"):
        kernel_for(wide, Emulated())
    order = torch.tensor([0] * 20 + [1, 0, 2, 0] * 5)
    repeating = Written(lambda s, x, h: torch.tanh(s.w(x) + h[:, s.order]), hidden_size=40, order=order)
    with planned_as("stages"), pytest.raises(LonglagError, match="index one value"):
        kernel_for(repeating, Emulated())


if __name__ == "__main__":
    torch.manual_seed(0)
    interpret_matrix_states()
