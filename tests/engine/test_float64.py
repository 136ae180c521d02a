"""Kernels in float64, and the taps that measure a gradient's norm at each step."""

import pytest
import torch
import torch.nn.functional as F
from engine_cells import ODD, Written, arguments, errors, results, stock_cell

from longlag import Recurrent
from longlag.engine.tap import Tapped

CELLS = ["lstm", "gru", "slstm", "lstm_layernorm", "gated_deltanet", "mamba", "norms", "swap"]
FUNCTIONS = [
    torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, torch.erf, torch.cos,
    F.logsigmoid, lambda x: x**2.5,
]  # fmt: skip


def cell_named(name):
    torch.manual_seed(0)
    return (ODD[name]() if name in ODD else stock_cell(name, 3, 29)).double()


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_agrees_to_the_last_digits(name):
    cell = cell_named(name)
    call = arguments(cell, 6, 21)
    got, expected = (results(cell, engine, *call, torch.float64) for engine in ("fused", "eager"))
    assert max(errors(got, expected)) < 1e-13


def test_functions_are_right_to_a_few_units_in_the_last_place_everywhere():
    sizes = [torch.logspace(-300, 2.84, 3000, dtype=torch.float64), torch.linspace(0, 45, 3000).double()]
    sizes = torch.cat([*sizes, torch.tensor([709.7, 1e3, 1e300, torch.inf, torch.nan], dtype=torch.float64)])
    x = torch.cat([sizes, -sizes]).view(1, -1, 1)
    cell = Written(lambda s, x, h: torch.cat([f(x) for f in FUNCTIONS], 1), 1, len(FUNCTIONS)).double()
    got, expected = Recurrent(cell, "fused")(x)[0][0], torch.cat([f(x[0]) for f in FUNCTIONS], 1)
    torch.testing.assert_close(got, expected, rtol=1e-15, atol=3e-308, equal_nan=True)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("decades", [0, -250, 250])
def test_taps_give_the_norm_of_the_gradient_at_each_state(name, decades):
    cell = cell_named(name).requires_grad_(False)
    x, seed = torch.randn(3, 9, 3).double(), torch.randn(3, 9, cell.output_size).double()
    state, states, loss = cell.initial_state(3), [], 0
    for x_t, seed_t in zip(x.requires_grad_().unbind(1), seed.unbind(1), strict=True):
        state = tuple(part.clone().requires_grad_() for part in cell.step(x_t, state))
        states += state
        loss = loss + (cell.output(x_t, state) * seed_t).sum()
    *gradients, d_x = torch.autograd.grad(loss, [*states, x], materialize_grads=True)
    expected = torch.stack([g.reshape(3, -1).norm(dim=1) for g in gradients], 1).view(3, 9, -1).log10()

    tapped = Tapped(cell, input_gradient=True)
    metered = tapped.with_meters(x.detach()).requires_grad_()
    (found,) = torch.autograd.grad(Recurrent(tapped, "fused")(metered)[0], metered, seed * 10.0**decades)
    torch.testing.assert_close(tapped.log10_norms(found), expected + decades, rtol=0, atol=1e-11)
    torch.testing.assert_close(found[..., :3] / 10.0**decades, d_x, rtol=1e-10, atol=1e-13)
