import math

import pytest
import torch

import longlag
from longlag.models.model import SequenceModel, Sizes

HIDDEN = 64


def build(name, **options):
    torch.manual_seed(0)
    return longlag.make_cell(name, 7, HIDDEN, **options).requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "biases"), [("rnn", [0]), ("lstm", [0, 1, 0, 0]), ("gru", [0, -1, 0]), ("gru_torch", [0, 1, 0])]
)
def test_weights_are_uniform_and_biases_zero_but_for_keeping_the_state(name, biases):
    cell = build(name)
    assert cell.input.bias.view(-1, HIDDEN).tolist() == [[bias] * HIDDEN for bias in biases]
    bound = 1 / math.sqrt(HIDDEN)
    for key, parameter in cell.named_parameters():
        if key.endswith("weight"):
            assert 0.98 * bound < parameter.abs().max() <= bound
            assert parameter.std() == pytest.approx(bound / math.sqrt(3), rel=0.08)
        elif key != "input.bias":
            assert not parameter.any()


@pytest.mark.parametrize(("name", "gates"), [("rnn", 1), ("lstm", 4), ("gru", 3)])
def test_core_cells_have_one_bias_a_gate(name, gates):
    assert sum(p.numel() for p in build(name).parameters()) == gates * HIDDEN * (HIDDEN + 7 + 1)


@pytest.mark.parametrize("name", ["lstm", "gru", "gru_torch", "lstm_peephole", "janet", "mingru"])
def test_forget_bias_and_chrono_set_how_long_the_state_is_kept(name):
    def kept(**options):
        cell = build(name, **options).double()
        old = [torch.zeros(1, HIDDEN, dtype=torch.float64) for _ in cell.state_names]
        for key, parameter in cell.named_parameters():
            if key.endswith("weight"):
                parameter.zero_()
        old[-1] += 1
        return cell.step(torch.zeros(1, 7, dtype=torch.float64), tuple(old))[-1]

    torch.testing.assert_close(kept(forget_bias=3.0).logit(), torch.full((1, HIDDEN), 3.0).double())
    memory = 1 / (1 - kept(chrono=1000))
    assert 2 <= memory.min() < 100 and 900 < memory.max() <= 1000


def test_chrono_closes_the_input_gate_as_far_as_it_opens_the_forget_gate():
    b_i, b_f, _, _ = build("lstm", chrono=50).input.bias.chunk(4)
    assert torch.equal(b_i, -b_f)


@pytest.mark.parametrize("name", ["rnn", "lstm", "gru", "gru_torch"])
def test_orthogonal_and_identity_apply_to_each_gate(name):
    for block in build(name, init="orthogonal", gain=2.0).recurrent.weight.split(HIDDEN):
        torch.testing.assert_close(block @ block.T, 4 * torch.eye(HIDDEN), atol=1e-5, rtol=0)
    for block in build(name, init="identity").recurrent.weight.split(HIDDEN):
        assert torch.equal(block, torch.eye(HIDDEN))


def test_lru_starts_on_its_ring_with_unit_gain():
    cell = build("lru", r_min=0.5, r_max=0.8, max_phase=0.3)
    radius = torch.exp(-cell.nu.exp())
    assert 0.5 <= radius.min() < 0.55 and 0.75 < radius.max() <= 0.8
    assert 0.25 < cell.theta.exp().max() <= 0.3
    torch.testing.assert_close(cell.gamma.exp() ** 2 + radius**2, torch.ones(HIDDEN))


@pytest.mark.parametrize(
    ("name", "options"), [("lstm", {"chrono": 1}), ("lru", {"r_max": 1.0}), ("indrnn", {"bound": 0})]
)
def test_an_option_out_of_range_is_named(name, options):
    with pytest.raises(longlag.LonglagError, match=next(iter(options))):
        build(name, **options)


def test_indrnn_keeps_its_gradient_at_the_bound_and_is_cut_back_between_updates():
    cell = build("indrnn", bound=0.5).requires_grad_()
    cell.u.detach()[:2] = torch.tensor([0.7, -0.9])
    cell.input.bias.detach().fill_(9)
    cell.step(torch.zeros(1, 7), (torch.ones(1, HIDDEN),))[0].sum().backward()
    assert cell.u.grad.eq(1).all()
    stored = {name: value.clone() for name, value in cell.state_dict().items()}
    cell.after_update()
    assert cell.u[:2].tolist() == [0.5, -0.5] and torch.equal(cell.u[2:], stored["u"][2:])
    cell.load_state_dict(stored)
    assert cell.u[:2].tolist() == [0.5, -0.5]


def test_indrnn_starts_near_one_in_its_top_layer_alone():
    torch.manual_seed(0)
    low, top = SequenceModel(Sizes(2, 1, False, HIDDEN), [("indrnn", {"chrono": 500})] * 2).stack
    assert low.cell.u.min() < 0.1 and 0.499 < top.cell.u.min() ** 500 < 0.6 and top.cell.u.max() <= 1


def test_first_step_sizes_are_log_uniform():
    torch.manual_seed(0)
    sizes = torch.nn.functional.softplus(longlag.init.step_size_bias(5000)).log10()
    torch.testing.assert_close(
        sizes.quantile(torch.tensor([0, 0.5, 1])), torch.tensor([-3.0, -2, -1]), atol=0.05, rtol=0
    )
