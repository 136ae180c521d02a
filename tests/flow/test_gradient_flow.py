"""What `gradient_flow` measures."""

import math

import pytest
import torch
from flow.specimens import Linear, assert_same, last_step, nudged_outputs, reference_flow, sequences, stock
from stock_cells import STOCK

from longlag import Cell, LonglagError, Recurrent, Stack, gradient_flow
from longlag.flow.layer import trajectory


def lags(time):
    return torch.arange(time - 1, -1, -1, dtype=torch.float64)


def every_step(y):
    return (y * torch.linspace(-1, 2, y.shape[2]).to(y)).sin().sum((1, 2))


def test_it_equals_finite_differences_in_a_padded_stack():
    model, x, lengths = stock("lstm", "gru", width=2).requires_grad_(False), sequences(3, 5), [5, 2, 4]
    live = torch.arange(5) < torch.tensor(lengths)[:, None]
    flow = gradient_flow(model, x, every_step, lengths)

    def loss(place, change):
        y = nudged_outputs(model, x, lambda *at: at[3] + change if at[:3] == place else at[3])
        return every_step(y * live[..., None])

    for (layer, name), found in flow.log10_norm.items():
        for t in range(5):
            changes = 1e-6 * torch.eye(2, dtype=torch.float64)
            slopes = [(loss((layer, t, name), d) - loss((layer, t, name), -d)) / 2e-6 for d in changes]
            expected = torch.stack(slopes).norm(dim=0).log10().masked_fill(~live[:, t], math.nan)
            assert_same(found[:, t], expected, 1e-6)


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("loss", [last_step, every_step])
def test_it_equals_plain_autograd_for_each_cell(name, loss):
    model, x = stock(name, name).float(), sequences(2, 12).float()
    assert_same(gradient_flow(model, x, loss).log10_norm, reference_flow(model, x, loss), 1e-7)


def test_halving_for_5000_steps_reads_minus_1505():
    found = gradient_flow(Recurrent(Linear(0.5)), sequences(1, 5000, 1), last_step).log10_norm["0", "h"]
    assert round(float(found[0, 0])) == -1505
    assert_same(found[0], lags(5000) * math.log10(0.5))


@pytest.mark.parametrize("rate", [1e-200, 1e-5, -0.9, 1.0, 3.0, 1e7, 1e200])
def test_no_rate_takes_it_out_of_range(rate):
    found = gradient_flow(Recurrent(Linear(rate)), sequences(2, 300, 1), last_step).log10_norm["0", "h"]
    assert_same(found[1], lags(300) * math.log10(abs(rate)), 1e-8)


@pytest.mark.parametrize(("low", "high"), [(0.01, 0.9), (0.9, 0.01), (1e-4, 50.0), (50.0, 1e-4)])
def test_layers_may_have_very_different_exponents(low, high):
    model = Stack([Recurrent(Linear(low)), Recurrent(Linear(high))])
    found, lag = gradient_flow(model, sequences(1, 600, 1), last_step).log10_norm, lags(600)
    large, ratio = max(low, high), min(low, high) / max(low, high)
    # The sum over j of low^j high^(lag - j).
    assert_same(
        found["0", "h"][0], lag * math.log10(large) + ((1 - ratio ** (lag + 1)) / (1 - ratio)).log10()
    )
    assert_same(found["1", "h"][0], lag * math.log10(high))


def test_parts_of_one_state_may_have_very_different_exponents():
    class TwoRates(Cell):
        state_names = ("fast", "slow")

        def step(self, x, state):
            return 0.01 * state[0] + x, 0.99 * state[1] + x

        def output(self, x, state):
            return state[0] + state[1]

    found = gradient_flow(Recurrent(TwoRates(1, 1)), sequences(1, 700, 1), last_step).log10_norm
    assert_same(found["0", "fast"][0], lags(700) * -2)
    assert_same(found["0", "slow"][0], lags(700) * math.log10(0.99))


def test_a_late_loss_that_has_vanished_does_not_hide_behind_an_early_one():
    flow = gradient_flow(Recurrent(Linear(1e-3)), sequences(2, 400, 1), lambda y: y[:, -1, 0] + y[:, 50, 0])
    assert_same(flow.log10_norm["0", "h"][0], -3 * torch.cat([lags(51), lags(349)]))


def test_samples_keep_exponents_of_their_own():
    lengths = torch.tensor([700, 3, 0, 129, 128])
    x = sequences(5, 700, 1).masked_fill((torch.arange(700) >= lengths[:, None])[..., None], math.nan)
    flow = gradient_flow(Recurrent(Linear(0.1)), x, lambda y: y[range(5), lengths - 1, 0], lengths)
    for found, length in zip(flow.log10_norm["0", "h"], lengths.tolist(), strict=True):
        assert_same(found[:length], -lags(length))
        assert found[length:].isnan().all()


def test_a_padded_sample_reads_as_it_does_alone():
    model, x, lengths = stock("lstm", "slstm"), sequences(3, 150), [150, 131, 7]
    together = gradient_flow(model, x, every_step, lengths).log10_norm
    for b, length in enumerate(lengths):
        alone = reference_flow(model, x[b : b + 1, :length], every_step)
        assert_same({key: norms[b : b + 1, :length] for key, norms in together.items()}, alone, 1e-7)


def test_the_cell_state_has_no_gradient_at_the_loss_step():
    found = gradient_flow(stock("lstm"), sequences(2, 6), lambda y: y[:, 3].sum(-1)).log10_norm
    assert (found["0", "c"][:, 3:] == -math.inf).all() and found["0", "c"][:, :3].isfinite().all()
    assert (found["0", "h"][:, 4:] == -math.inf).all() and found["0", "h"][:, :4].isfinite().all()


def test_a_gradient_that_is_cut_reads_minus_infinity():
    class Gated(Cell):
        def step(self, x, state):
            return (x * state[0] + 1,)

    x = torch.full((2, 200, 1), 0.5)
    x[0, 150] = 0
    found = gradient_flow(Recurrent(Gated(1, 1)), x, last_step).log10_norm["0", "h"]
    assert_same(found[1], lags(200) * math.log10(0.5))
    assert_same(found[0], found[1].masked_fill(torch.arange(200) < 150, -math.inf))


def test_a_sample_that_is_not_finite_leaves_the_others_alone():
    model, x = stock("gru"), sequences(2, 140)
    expected = reference_flow(model, x, last_step)["0", "h"]
    x[0, 135] = math.nan
    found = gradient_flow(model, x, last_step).log10_norm["0", "h"]
    assert found[0, :-1].isnan().all()
    assert_same(found[1], expected[1])


@pytest.mark.parametrize("power", [-300, -60, 60, 300])
def test_the_scale_of_the_loss_only_shifts_it(power):
    model, x = stock("lstm", "rnn").float(), sequences(2, 140).float()
    plain = gradient_flow(model, x, last_step).log10_norm
    scaled = gradient_flow(model, x, lambda y: last_step(y) * 10.0**power).log10_norm
    assert_same({key: norms - power for key, norms in scaled.items()}, plain)


def test_it_goes_on_from_a_given_state():
    model, x = stock("lstm", "gru"), sequences(2, 9)
    whole = gradient_flow(model, x, last_step).log10_norm
    rest = gradient_flow(model, x[:, 4:], last_step, state=model(x[:, :4])[1]).log10_norm
    assert_same(rest, {key: norms[:, 4:] for key, norms in whole.items()})


def test_blocks_that_are_run_again_draw_the_same_noise(monkeypatch):
    class Noisy(Cell):
        def step(self, x, state):
            return (torch.rand_like(x) * state[0] + x,)

    model, x = Recurrent(Noisy(1, 1)), sequences(2, 300, 1)
    kept = gradient_flow(model, x, last_step).log10_norm["0", "h"]
    monkeypatch.setattr(trajectory, "SAVED_BYTES", 0)
    assert torch.equal(gradient_flow(model, x, last_step).log10_norm["0", "h"], kept)
    assert kept[0].diff().unique().numel() == 299


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": lambda y: y.sum()}, "one value per sample"),
        ({"loss": lambda y: last_step(y).detach()}, "no gradient"),
        ({"model": torch.nn.Linear(3, 4)}, "no steps to probe"),
        ({"x": torch.zeros(2, 5)}, r"\[batch, time, 3\]"),
        ({"x": torch.zeros(2, 0, 3)}, "at least one"),
        ({"x": torch.zeros(2, 5, 3, dtype=torch.int64)}, "Embed"),
        ({"lengths": [9, 1]}, "between 0 and 5"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(LonglagError, match=message):
        gradient_flow(**{"model": stock("rnn"), "x": sequences(2, 5), "loss": last_step} | arguments)


def test_a_tensor_that_the_loss_hands_back_as_its_gradient_is_not_written_to():
    model, x, slope = stock("gru"), sequences(2, 5), 3 * sequences(2, 5, 4)

    class Given(torch.autograd.Function):
        forward = staticmethod(lambda _, y: (y * slope).sum((1, 2)))
        backward = staticmethod(lambda *_: slope)

    found = gradient_flow(model, x, Given.apply).log10_norm
    assert torch.equal(slope, 3 * sequences(2, 5, 4))
    assert_same(found, reference_flow(model, x, Given.apply))
