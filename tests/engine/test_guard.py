"""The comparison at first use, against kernels that are spoiled in one place."""

import pytest
import torch
from engine_cells import Written, planned_as, stock_cell

from longlag import LonglagError, Recurrent
from longlag.engine.cpu.rows.kernel import RowKernel

X = torch.randn(9, 6, 3, generator=torch.Generator().manual_seed(0))


def one_value(pick, spoil):
    def spoiled(results):
        values = pick(results).view(-1)
        place = int(values.abs().argmax())
        values[place] = spoil(values[place])

    return spoiled


SPOILS = {
    "all NaN": ("forward", lambda results: results[0].fill_(torch.nan)),
    "one NaN": ("forward", one_value(lambda results: results[0], lambda _: torch.nan)),
    "one output": ("forward", one_value(lambda results: results[0], lambda value: 1.01 * value)),
    "one last state": ("forward", one_value(lambda results: results[1][1], lambda value: 1.01 * value)),
    "input's gradient": ("backward", one_value(lambda results: results[0], lambda value: 1.1 * value)),
    "state's gradient": ("backward", one_value(lambda results: results[1][0], lambda value: 1.1 * value)),
    "one weight's gradient": ("backward", one_value(lambda results: results[2], lambda value: 1.01 * value)),
    "infinite gradient": ("backward", one_value(lambda results: results[2], lambda _: torch.inf)),
}


def assert_refused():
    cell = stock_cell("lstm")
    with planned_as("rows"), pytest.raises(LonglagError, match="disagree"):
        Recurrent(cell, "fused")(X)
    layer = Recurrent(cell)
    assert torch.equal(layer(X)[0], Recurrent(cell, "eager")(X)[0]) and layer.engine_used == "eager"


@pytest.mark.filterwarnings("ignore:.*eager loop")
@pytest.mark.parametrize("name", SPOILS)
def test_a_kernel_that_is_wrong_in_one_value_is_refused(name, monkeypatch):
    direction, spoil = SPOILS[name]
    right = getattr(RowKernel, direction)

    def wrong(*arguments):
        results = right(*arguments)
        spoil(results)
        return results

    monkeypatch.setattr(RowKernel, direction, wrong)
    assert_refused()


@pytest.mark.filterwarnings("ignore:.*eager loop")
def test_a_kernel_that_ignores_lengths_is_refused(monkeypatch):
    right = RowKernel.forward
    monkeypatch.setattr(
        RowKernel, "forward", lambda self, x, state, _, *rest: right(self, x, state, None, *rest)
    )
    assert_refused()


def test_kinks_do_not_refuse_a_right_kernel_at_a_large_batch():
    cell = Written(lambda s, x, h: torch.relu(s.w(x) + s.u(h)), hidden_size=256)
    assert Recurrent(cell, "fused")(torch.randn(1500, 2, 3))[0].shape == (1500, 2, 256)
