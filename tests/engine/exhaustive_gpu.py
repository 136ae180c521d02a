"""More cells, sizes and cards than the suite has time for. It needs no GPU: `scripts/check_gpu emulator`."""

import pytest
import torch
from engine_cells import MATRIX_CELLS, ODD, STOCK, arguments, assert_agrees, planned_as, stock_cell
from simulated_cards import (
    CPU,
    Emulated,
    assert_plain_and_without_spills,
    kernel_for,
    running_on,
)

from longlag.engine.gpu.build import CAPABILITIES
from longlag.engine.gpu.card import Card
from longlag.engine.gpu.rows.launcher import Launcher
from longlag.engine.gpu.rows.layouts import layouts
from longlag.engine.gpu.rows.wide.tiling import Tiles


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def emulate(cell, batch, precision="ieee", layout=None):
    with running_on(Emulated(), precision, layout):
        assert_agrees(cell, *arguments(cell, batch, 3), floor=2e-3 if precision == "tf32" else 2e-6)


@pytest.mark.parametrize("name", [*STOCK, *ODD])
def test_a_small_cell_agrees(name):
    emulate(ODD[name]() if name in ODD else stock_cell(name), 3)


@pytest.mark.parametrize("name", ODD)
def test_a_staged_kernel_agrees_on_any_cell(name):
    with planned_as("stages"):
        emulate(ODD[name](), 3)


@pytest.mark.parametrize("name", ["projected", "norms", "scalar_state"])
def test_a_wide_kernel_agrees_on_odd_cells(name):
    emulate(ODD[name](), 11, "tf32", Tiles(8, 3, "tf32"))


@pytest.mark.parametrize(("name", "width"), [("lstm", 97), ("gru", 260)])
def test_the_chosen_layout_agrees(name, width):
    emulate(stock_cell(name, 10, width), 5, "tf32")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("head", [16, 28, 61, 63, 64])
@pytest.mark.parametrize("name", MATRIX_CELLS)
def test_a_matrix_state_compiles_without_spills(name, head, capability):
    assert_plain_and_without_spills(MATRIX_CELLS[name](head), capability)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_each_kind_of_kernel_compiles_for_each_card(capability):
    card = Card(capability, 100)
    plan = kernel_for(stock_cell("rnn", 3, 40), card).loop
    choices = layouts(plan, 8, card.multiprocessors, "tf32" if card.has_tf32 else "ieee")
    programs = [Launcher(plan, layout, CPU, card) for layout in choices]
    programs += kernel_for(MATRIX_CELLS["deltanet"](16), card).recurrences
    assert len(programs) == 4
    assert all(
        program.compiled(name).asm["cubin"] for program in programs for name in ("forward", "backward")
    )
