import math

import numpy as np
import pytest
import torch
from flow.specimens import Linear, sequences, stock

from longlag import LonglagError, Recurrent, gradient_flow, lag_profile
from longlag.flow.lags import by_lag, unit_loss
from longlag.flow.profile import band


def test_the_scalars_of_a_geometric_decay():
    profile = lag_profile(Recurrent(Linear(0.5, 0.5)), sequences(3, 200, 2))
    np.testing.assert_allclose(profile.whole["unit"], np.arange(200) * math.log10(0.5), atol=1e-10)
    assert profile.decay_per_step == pytest.approx(math.log10(0.5))
    assert profile.horizon == 9  # 0.5^9 > 0.001 > 0.5^10


def test_a_small_loss_moves_its_own_curve_only():
    profile = lag_profile(Recurrent(Linear(2.0)), sequences(3, 20, 1), None, lambda y: 1e-30 * y[:, 0])
    np.testing.assert_allclose(profile.whole["loss"], profile.whole["unit"] - 30)
    assert profile.horizon == 19 and profile.decay_per_step == pytest.approx(math.log10(2))


def test_a_cell_without_memory_has_no_slope():
    profile = lag_profile(Recurrent(Linear(0.0)), sequences(3, 5, 1))
    assert profile.horizon == 0 and math.isnan(profile.decay_per_step)


def test_lag_zero_is_each_samples_last_scored_step():
    model, x, last = stock("lstm", "gru"), sequences(3, 12), [9, 3, 6]
    mask = torch.arange(12) <= torch.tensor(last)[:, None]
    columns = lag_profile(model, x, mask, lambda y: y.square().sum(-1)).columns()
    assert list(columns) == ["source", "layer", "state", "lag", "log10_norm", "q10", "q90", "count"]
    rows = list(zip(*columns.values(), strict=True))
    assert len(rows) == 2 * 3 * 10
    losses = {"loss": lambda y: y[:, -1].square().sum(-1), "unit": lambda y: unit_loss(y[:, -1])}
    alone = {
        s: [gradient_flow(model, x[[b], : t + 1], losses[s]) for b, t in enumerate(last)] for s in losses
    }
    for source, layer, state, lag, median, low, high, count in rows:
        curves = [flow.log10_norm[layer, state][0].flip(0) for flow in alone[source]]
        values = sorted(float(curve[lag]) for curve in curves if lag < len(curve))
        assert count == len(values)
        assert [low, median, high] == pytest.approx([values[0], values[(count - 1) // 2], values[-1]])


def test_quantiles_are_entries_even_beside_minus_infinity():
    values = torch.tensor([-math.inf] * 10 + list(range(10)) + [math.nan] * 3)[:, None]
    assert [column.item() for column in band(values)] == [-math.inf, -math.inf, 7, 20]


def test_a_sample_without_a_scored_step_is_refused():
    with pytest.raises(LonglagError, match="scored step"):
        lag_profile(stock("rnn"), sequences(2, 3), torch.tensor([[True] * 3, [False] * 3]))


@pytest.mark.parametrize("call_work", [0, math.inf], ids=["a pass each", "one pass"])
def test_each_source_is_the_flow_of_its_own_loss(monkeypatch, call_work):
    monkeypatch.setattr("longlag.flow.profile.CALL_WORK", call_work)
    model, x, last = stock("lstm", "gru"), sequences(5, 140), torch.tensor([139, 3, 130, 127, 139])
    factors = torch.tensor([1e-200, 1, 0, math.nan, 1e200], dtype=torch.float64)
    losses = {"loss": lambda y: factors * y.square().sum(-1), "unit": unit_loss}
    profile = lag_profile(model, x, torch.arange(140) == last[:, None], losses["loss"])
    for source, loss in losses.items():
        for key, norms in gradient_flow(
            model, x, lambda y, loss=loss: loss(y[range(5), last]), last + 1
        ).log10_norm.items():
            np.testing.assert_allclose(profile.bands[source, *key], band(by_lag(norms, last)), atol=1e-9)


def test_an_error_names_the_callers_batch():
    with pytest.raises(LonglagError, match=r"got a tensor of shape \[2, 5, 7\]"):
        lag_profile(stock("rnn"), sequences(2, 5, 7), None, unit_loss)
