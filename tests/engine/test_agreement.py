"""The fused CPU engine against the float64 eager loop."""

import pytest
import torch
import torch.nn.functional as F
from engine_cells import ODD, STOCK, Written, arguments, assert_agrees, errors, results, stock_cell

import longlag
from longlag import Recurrent
from longlag.engine import fused, reference
from longlag.engine.trace.constants import flatten


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", [*STOCK, *ODD])
def test_a_cell_agrees_with_and_without_padding(name):
    cell = ODD[name]() if name in ODD else stock_cell(name)
    assert_agrees(cell, *arguments(cell, 7, 11))
    assert_agrees(cell, *arguments(cell, 2, 6, padded=False))


@pytest.mark.parametrize("name", ODD)
def test_the_plan_run_by_torch_is_the_cell(name):
    cell = ODD[name]()
    x, state, lengths = arguments(cell, 4, 5)
    found, sources = fused.fused_for(cell, x, state)
    got = reference.run(found.kernel.step, x, state, lengths, flatten(sources))
    torch.testing.assert_close(got, Recurrent(cell, "eager")(x, state, lengths))


@pytest.mark.parametrize(("batch", "time"), [(1, 1), (1, 300), (3, 40), (37, 23), (150, 9)])
@pytest.mark.parametrize("threads", [1, 3])
def test_any_batch_length_and_thread_count(batch, time, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    cell = stock_cell("gru", 5, 45)
    assert_agrees(cell, *arguments(cell, batch, time))


def test_a_wide_cell_whose_products_are_cut_in_depth():
    cell = stock_cell("lstm", 70, 301)
    assert_agrees(cell, *arguments(cell, 70, 4))


def test_a_stack_equals_torchs_layer():
    theirs = torch.nn.LSTM(3, 19, num_layers=2, batch_first=True)
    ours = longlag.Stack(longlag.Recurrent(longlag.nn.stock_cell(theirs, k), "fused") for k in range(2))
    x, d_y = torch.randn(5, 30, 3, requires_grad=True), torch.randn(5, 30, 19)
    expected = torch.autograd.grad(theirs(x)[0], [x, theirs.weight_hh_l0, theirs.weight_ih_l1], d_y)
    got = torch.autograd.grad(ours(x)[0], [x, ours[0].cell.recurrent.weight, ours[1].cell.input.weight], d_y)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 30.0, 1e4])
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_tiny_values_and_saturated_gates(name, scale):
    cell = stock_cell(name)
    assert_agrees(cell, torch.randn(9, 20, 3) * scale)


FUNCTIONS = {
    "exp": torch.exp, "expm1": torch.expm1, "log": torch.log, "log1p": torch.log1p, "tanh": torch.tanh,
    "sigmoid": torch.sigmoid, "erf": torch.erf, "sqrt": torch.sqrt, "sin": torch.sin, "cos": torch.cos,
    "softplus": F.softplus,
    "logsigmoid": F.logsigmoid, "relu": torch.relu, "floor": torch.floor, "power": lambda x: x**2.5,
}  # fmt: skip


def test_functions_are_right_to_a_few_units_in_the_last_place_everywhere():
    sizes = torch.cat(
        [torch.logspace(-30, 1.93, 3000), torch.linspace(0, 6, 3000), torch.tensor([88.5, 1e3, 1e38])]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])]).view(1, -1, 1)
    cell = Written(lambda s, x, h: torch.cat([f(x) for f in FUNCTIONS.values()], 1), 1, len(FUNCTIONS))
    got = Recurrent(cell, "fused")(x)[0][0].unbind(1)
    for (name, function), column in zip(FUNCTIONS.items(), got, strict=True):
        exact = function(x.flatten().double()).float()
        torch.testing.assert_close(
            column, exact, rtol=5e-7, atol=2e-38, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_what_they_reach_in_the_eager_loop(poison):
    cell = stock_cell("lstm")
    x = torch.randn(5, 6, 3)
    x[2, 3, :] = poison
    for got, expected in zip(*(results(cell, e, x, None, None) for e in ("fused", "eager")), strict=True):
        assert torch.equal(got.isnan(), expected.isnan())
        torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-5)
    assert results(cell, "fused", x, None, None)[0][2, 3:].isnan().all()


def test_results_repeat_bit_for_bit_with_and_without_gradients(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    cell = stock_cell("lstm")
    call = arguments(cell, 40, 200)
    first = results(cell, "fused", *call)
    for _ in range(5):
        assert all(map(torch.equal, first, results(cell, "fused", *call)))
    with torch.no_grad():
        assert torch.equal(Recurrent(cell, "fused")(*call)[0].double(), first[0])


def test_only_a_pass_with_gradients_keeps_a_tape(monkeypatch):
    from longlag.engine.cpu import buffers

    sizes, empty = [], buffers.empty
    layer, x = Recurrent(stock_cell("lstm"), "fused"), torch.randn(4, 5000, 3)
    layer(x)
    monkeypatch.setattr(buffers, "empty", lambda *args: sizes.append(empty(*args).numel()) or empty(*args))
    with torch.no_grad():
        y, _ = layer(x)
    assert sum(sizes) < 1.05 * y.numel()
    layer(x)
    assert sum(sizes) > 6 * y.numel()


def test_an_output_is_not_overwritten_while_a_view_of_it_lives():
    layer = Recurrent(stock_cell("lstm"), "fused")
    with torch.no_grad():
        kept = layer(torch.randn(8, 500, 3))[0][3, 7:]
        copy = kept.clone()
        for _ in range(3):
            layer(torch.randn(8, 500, 3))
    assert torch.equal(kept, copy)


def test_strided_inputs_and_expanded_or_absent_gradients():
    cell = stock_cell("lstm")
    base = torch.randn(3, 9, 4, requires_grad=True)
    losses = [
        lambda y, s: y.sum(),
        lambda y, s: s[1].square().sum(),
        lambda y, s: (y.mT.cumsum(2) ** 2).sum(),
    ]
    for x in (base.permute(2, 1, 0), base[:, ::2, 1:], base[:1, :1, :3].expand(4, 5, 3)):
        for loss in losses:
            got, expected = (
                torch.autograd.grad(loss(*Recurrent(cell, engine)(x)), [base, *cell.parameters()])
                for engine in ("fused", "eager")
            )
            assert max(errors(got, expected)) < 1e-5


@pytest.mark.parametrize("flush", [False, True])
def test_the_callers_floating_point_mode_is_kept(flush):
    layer, x = Recurrent(stock_cell("rnn"), "fused"), torch.randn(16, 400, 3)
    tiny = torch.full((1 << 18,), 1e-30)
    try:
        torch.set_flush_denormal(flush)
        before = tiny * 1e-10
        layer(x)[0][:, -1].sum().backward()
        assert torch.equal((tiny * 1e-10).view(torch.int32), before.view(torch.int32))
        assert (before[0].view(torch.int32) == 0) == flush
    finally:
        torch.set_flush_denormal(False)


def test_a_vanishing_gradient_is_flushed_rather_than_left_subnormal():
    x = torch.zeros(2, 140, 1, requires_grad=True)
    Recurrent(Written(lambda s, x, h: 0.5 * h + x, 1, 1), "fused")(x)[0][:, -1].sum().backward()
    expected = 0.5 ** torch.arange(139.0, -1, -1, dtype=torch.float64)
    assert torch.equal(x.grad[0, :, 0].double(), expected.where(expected >= 2.0**-126, 0))
