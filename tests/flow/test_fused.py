"""The probe on the engine's kernel, beside the probe that takes a step at a time."""

import math

import pytest
import torch
from flow.specimens import Linear, assert_same, last_step, reference_flow, sequences

import longlag
from longlag import Recurrent, gradient_flow
from longlag.flow.layer import fused


@pytest.fixture
def outcomes(monkeypatch, no_kernels):
    """Turns kernels on. For each backward pass, the list says whether the kernel gave the result."""
    seen, backward = [], fused.FusedRun.backward

    def watched(*arguments):
        seen.append((found := backward(*arguments)) is not None)
        return found

    monkeypatch.setattr(fused, "MIN_LENGTH", 2)
    monkeypatch.setattr(fused.FusedRun, "backward", watched)
    return seen


@pytest.mark.parametrize("saved_bytes", [0, 2**30])
def test_it_equals_the_stepwise_probe_with_padding_and_last_states(outcomes, monkeypatch, saved_bytes):
    monkeypatch.setattr(fused, "STEPS", 16)
    monkeypatch.setattr("longlag.flow.layer.trajectory.SAVED_BYTES", saved_bytes)
    torch.manual_seed(0)
    layer, x, lengths = torch.nn.LSTM(5, 5, 2), sequences(50, 3, 5), [50, 7, 25]

    def loss(output):
        return output[0][::9].sin().sum((0, 2)) + output[1][1].square().sum((0, 2))

    def measure():
        profile = longlag.lag_profile(layer, x, None, lambda y: y.square().sum(1))
        inputs = longlag.input_gradient(layer, x, loss, lengths)
        return (
            gradient_flow(layer, x, loss, lengths).log10_norm,
            profile.bands,
            inputs.log10_norm,
            inputs.values,
        )

    found = measure()
    assert outcomes == [True] * 8
    monkeypatch.setattr(fused, "MIN_LENGTH", math.inf)
    assert_same(found, measure())


@pytest.mark.parametrize(("rate", "by_kernel"), [(0.5, True), (1e-3, True), (50.0, True), (1e-200, False)])
def test_no_rate_takes_it_out_of_range(outcomes, rate, by_kernel):
    found = gradient_flow(Recurrent(Linear(rate)), torch.zeros(2, 1100, 1), last_step).log10_norm["0", "h"]
    assert_same(found[1], torch.arange(1099.0, -1, -1).double() * math.log10(rate), 1e-8)
    assert outcomes == [by_kernel]


def test_a_cell_that_does_not_fuse_and_an_eager_layer_take_a_step_at_a_time(outcomes):
    class Branching(Linear):
        def step(self, x, state):
            return super().step(x, state) if x[0, 0] > 0 else state

    for model in Recurrent(Branching(0.5)), Recurrent(Linear(0.5), "eager"):
        x = sequences(2, 9, 1)
        assert_same(gradient_flow(model, x, last_step).log10_norm, reference_flow(model, x, last_step))
    assert not outcomes
