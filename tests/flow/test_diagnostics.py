"""Each diagnostic against a closed form or an identity."""

import math

import pytest
import torch
from flow.specimens import Linear, assert_same, last_step, sequences, stock
from torch.autograd.functional import jacobian

import longlag
from longlag import LonglagError, Recurrent, Stack
from longlag.flow.diagnostics import DIAGNOSTICS, diagnose


def step_jacobians(model, x):
    """`[time, size, size]` for one sample, from the model's own forward pass."""
    state = [layer.cell.initial_state(1) for layer in model]
    flat, found = torch.cat([part for parts in state for part in parts], 1)[0], []
    for x_t in x:

        def step(flat, x_t=x_t):
            parts = iter(flat[None].split(model[0].cell.hidden_size, 1))
            _, new = model(x_t[None, None], [tuple(next(parts) for _ in old) for old in state])
            return torch.cat([part for parts in new for part in parts], 1)[0]

        found.append(jacobian(step, flat))
        flat = step(flat).detach()
    return torch.stack(found)


def test_gates_are_the_values_inside_each_step():
    model, x = stock("lstm"), sequences(2, 131)
    cell, gates = model[0].cell, longlag.gate_values(model, x, [131, 4])
    h = torch.cat([torch.zeros(2, 1, 4), model(x)[0][:, :-1]], 1)
    i, f, _, o = (cell.input(x) + cell.recurrent(h)).sigmoid().detach().chunk(4, -1)
    for name, expected in {"i": i, "f": f, "o": o}.items():
        expected[1, 4:] = math.nan
        assert_same(gates["0", name].values, expected)
    assert [gate.retains for gate in gates.values()] == [None, "c", None]


def test_naming_a_gate_does_nothing_outside_a_probe():
    cell, value = longlag.make_cell("lstm", 1, 1), torch.ones(1)
    before = dict(vars(cell))
    assert cell.name_gate("f", value, retains="c") is value and vars(cell) == before


def test_saturation_and_time_constants_of_constant_gates():
    gate = longlag.gate_values(Recurrent(Linear(0.05, 0.5, 0.99, 1.0)), sequences(2, 2, 4), [2, 1])[
        "0", "rate"
    ]
    assert [fractions.tolist() for fractions in gate.saturation()] == [[1, 0, 0, 0], [0, 0, 1, 1]]
    assert gate.time_constants().tolist() == pytest.approx(
        [*(-1 / math.log(r) for r in (0.05, 0.5, 0.99)), math.inf]
    )


def test_a_gate_that_is_shut_at_the_first_step_still_has_time_constants():
    constants = longlag.gate_values(stock("slstm"), sequences(2, 20))["0", "f"].time_constants()
    assert 1 < constants.min() <= constants.max() < 10


def test_the_forget_gates_carry_all_of_the_gradient_only_without_recurrent_weights():
    x, mask = sequences(2, 900), torch.arange(900) < torch.tensor([[900], [40]])
    alone = longlag.retention(stock("lstm", gain=0.0, forget_bias=-1.0), x, mask)["0", "f"]
    assert alone.measured[0, -1] < -400
    assert_same(alone.through_gate, alone.measured)
    coupled = longlag.retention(stock("lstm", gain=4.0), x[:, :40])["0", "f"]
    assert (coupled.through_gate - coupled.measured)[:, -1].abs().min() > 0.1


def test_the_product_of_a_constant_gate_is_its_power():
    found = longlag.retention(Recurrent(Linear(0.5, 0.5)), sequences(1, 30, 2))["0", "rate"]
    assert_same(found.product[0], torch.arange(30.0).double() * math.log10(0.5))


def test_lyapunov_exponents_of_a_linear_stack_are_its_log_rates():
    model = Stack([Recurrent(Linear(0.1, -0.9)), Recurrent(Linear(1.2, 0.5))])
    expected = torch.tensor([1.2, 0.9, 0.5], dtype=torch.float64).log().expand(2, 3)
    assert_same(longlag.lyapunov_spectrum(model, sequences(2, 140, 2), 3, [140, 90]), expected, 1e-8)


def test_all_lyapunov_exponents_sum_to_the_mean_log_determinant():
    model, x = stock("lstm", "gru", width=2), sequences(2, 9)
    found = longlag.lyapunov_spectrum(model, x, 6, [9, 5])
    for b, length in enumerate([9, 5]):
        assert_same(found[b].sum(), step_jacobians(model, x[b, :length]).slogdet()[1].mean(), 1e-7)
    assert (found.diff() <= 0).all()


def test_the_logistic_map_has_the_exponent_ln_2():
    class Logistic(longlag.Cell):
        def step(self, x, state):
            h = state[0] + x
            return (4 * h * (1 - h),)

    x = torch.zeros(1, 500, 1)
    x[0, 0] = 0.3
    assert longlag.lyapunov_spectrum(Recurrent(Logistic(1, 1)), x, 1) == pytest.approx(math.log(2), abs=0.02)


@pytest.mark.parametrize("k", [0, 9, 1.5])
def test_k_must_fit_the_state(k):
    with pytest.raises(LonglagError, match="whole state, 8"):
        longlag.lyapunov_spectrum(stock("lstm"), sequences(1, 3), k)


def test_jacobian_norm_is_the_largest_singular_value():
    model, x = stock("lstm", "gru", width=2), sequences(2, 7)
    expected = torch.stack([torch.linalg.svdvals(step_jacobians(model, sample))[:, 0] for sample in x])
    expected[1, 3:] = math.nan
    assert_same(longlag.jacobian_norm(model, x, [7, 3]), expected)
    assert_same(longlag.jacobian_norm(model, x, [7, 3], every=2), expected[:, ::2])


def test_input_gradient_equals_autograd_and_outlasts_it():
    model, x = stock("lru", "lstm"), sequences(3, 8).requires_grad_()
    (expected,) = torch.autograd.grad(model(x, lengths=[8, 2, 5])[0].square().sum(), x)
    assert_same(
        longlag.input_gradient(model, x, lambda y: y.square().sum((1, 2)), [8, 2, 5]).values, expected
    )
    far = longlag.input_gradient(Recurrent(Linear(0.1)), sequences(1, 400, 1), last_step)
    assert_same(far.log10_norm[0], torch.arange(-399.0, 1))
    assert far.share(torch.arange(400)[None] == 398) == pytest.approx(0.09)


def test_the_marked_steps_of_a_leaky_sum():
    relevant = torch.tensor([[0, 1, 0, 1], [0, 0, 1, 0]]).bool()
    model, readout = Recurrent(Linear(0.5, 0.5)), lambda y: -3 * y[:, 1:]
    found = diagnose(["inputs"], model, sequences(2, 4, 2), None, lambda y: y.sum(1), readout, relevant, 1)
    assert found.scalars == pytest.approx(
        {
            "inputs/relevant_share": (1.25 + 0.5) / 2 / 1.875,
            "inputs/relevant_share_by_chance": 3 / 8,
            "inputs/first_value_derivative": -3 * (0.25 + 0.5) / 2,
        }
    )


def test_the_parts_of_the_weight_gradient_sum_to_the_whole():
    model, x, lengths = stock("lstm", "lru"), sequences(3, 9), [8, 2, 5]
    model[0].cell.input.bias.requires_grad_(False)
    parts = longlag.weight_gradient(model, x, lambda y: y.sin().sum((1, 2)), lengths)
    model(x, lengths=lengths)[0].sin().sum().backward()
    whole = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert_same({name: part.sum(0) for name, part in parts.items()}, whole)


def test_the_truncation_error_is_that_of_really_truncating():
    model, x, last = stock("lstm", "gru"), sequences(2, 8), [7, 4]

    def gradient(steps):
        loss = 0
        for sample, t in zip(x[:, None], last, strict=True):
            cut = max(t + 1 - steps, 0)
            with torch.no_grad():
                _, state = model(sample[:, :cut])
            loss += model(sample[:, cut : t + 1], state)[0][0, -1].square().sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    kept = torch.stack([0 * gradient(1), *map(gradient, range(1, 9))])
    mask = torch.arange(8) == torch.tensor(last)[:, None]
    found = longlag.truncation(model, x, mask, lambda y: y.square().sum(1))
    assert_same(10**found.log10_error, (kept[-1] - kept[:-1]).norm(dim=1) / kept[-1].norm())
    assert_same(10**found.log10_part, kept.diff(dim=0).norm(dim=1) / kept[-1].norm())


def test_the_truncation_error_does_not_underflow():
    found = longlag.truncation(Recurrent(Linear(1e-3)), torch.ones(1, 140, 1))
    assert_same(found.log10_error[:130], -3 * torch.arange(130.0))
    assert found.steps_needed(1e-7) == 3


@pytest.mark.parametrize("squared", [True, False])
def test_pascanus_regulariser_follows_the_papers_formula_for_a_plain_rnn(squared):
    model, x = stock("rnn"), sequences(3, 7)
    cell = model[0].cell
    h, w, g, ratios = model(x)[0].detach(), cell.recurrent.weight, torch.ones(3, 4).double(), []
    for t in reversed(range(5)):
        back = (g * (1 - h[:, t] ** 2)) @ w
        ratios.append((back.norm(dim=1) / g.norm(dim=1)) ** (2 if squared else 1))
        g = back.detach()
    expected = (torch.cat(ratios) - 1).square().mean()
    found = longlag.pascanu(model, x, lambda y: y[:, 4].sum(-1), squared=squared)
    found.backward()
    assert_same([found, w.grad], [expected, torch.autograd.grad(expected, w)[0]])
    assert cell.input.weight.grad is None or not cell.input.weight.grad.any()


def test_pascanus_regulariser_still_acts_where_the_gradient_has_vanished():
    cell = Linear(0.01).float()
    longlag.pascanu(Recurrent(cell), sequences(2, 300, 1).float(), last_step).backward()
    assert cell.rate.grad == pytest.approx(4 * 0.01 * (0.01**2 - 1), rel=1e-4)


def test_diagnose_gives_lines_as_long_as_their_axis():
    mask = torch.arange(140) == torch.tensor([[134], [20]])
    found = diagnose(DIAGNOSTICS, stock("lem").float(), sequences(2, 140).float(), mask, lambda y: y.sum(1))
    assert {key.split("/")[0] for key in found.curves} == set(DIAGNOSTICS) - {"rank"}
    assert all(len(line) == len(curve.x) for curve in found.curves.values() for line in curve.lines.values())
    assert all(map(math.isfinite, found.scalars.values()))
    with pytest.raises(LonglagError, match="Did you mean 'gates'"):
        diagnose(["gate"], stock("rnn"), sequences(1, 2), None, last_step)


class Decaying(longlag.Cell):
    """S' = f S + x, for a matrix S and a gate of any shape that broadcasts over it."""

    def __init__(self, gate):
        super().__init__(4, 4)
        self.gate = gate

    def initial_state(self, batch_size):
        return (torch.zeros(batch_size, 4, 4),)

    def step(self, x, state):
        return (self.name_gate("f", self.gate(x), retains="h") * state[0] + x[:, None],)

    def output(self, x, state):
        return (state[0] * torch.arange(16).view(4, 4)).sum(1)


@pytest.mark.parametrize(
    "gate",
    [
        lambda x: x.sigmoid()[:, :, None],
        lambda x: x.sigmoid()[:, None, :],
        lambda x: x.sigmoid()[:, :1, None],
        lambda x: torch.tensor([[0.1, 0.5, 0.9, 0.3]]).T.to(x),
        lambda x: torch.tensor([0.1, 0.5, 0.9, 0.3]).to(x),
        lambda x: 0.7,
    ],
    ids=["rows", "columns", "whole", "weights by row", "weights by column", "number"],
)
@pytest.mark.parametrize(("batch", "time"), [(1, 4), (2, 130)])
def test_a_gate_of_any_shape_explains_a_purely_additive_state(gate, batch, time):
    curves = longlag.retention(Recurrent(Decaying(gate)), sequences(batch, time, 4))["0", "f"]
    assert_same(curves.through_gate, curves.measured)


@pytest.mark.parametrize(("batch", "time"), [(1, 1), (1, 4), (2, 130)])
def test_a_gate_with_one_number_a_sample_has_one_unit(batch, time):
    class Scalar(longlag.Cell):
        def step(self, x, state):
            return (self.name_gate("f", x[:, 0])[:, None] * state[0] + x,)

    x = sequences(batch, time, 4)
    assert_same(longlag.gate_values(Recurrent(Scalar(4, 4)), x)["0", "f"].values, x[..., :1])


def test_truncation_adds_the_parts_of_a_weight_that_layers_share():
    model, x = stock("rnn", "rnn", "rnn", width=3), sequences(2, 7)
    model[2].cell = model[0].cell
    parts = longlag.weight_gradient(model, x, last_step)
    tails = torch.cat([part.flatten(1) for part in parts.values()], 1).cumsum(0).flip(0).norm(dim=1)
    found = longlag.truncation(model, x, None, lambda y: y.sum(-1)).log10_error
    assert_same(found, (tails / tails[0]).log10())
