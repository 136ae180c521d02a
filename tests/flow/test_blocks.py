"""Blocks, attention, both directions and matrix states, beside a plain float64 autograd loop."""

import copy
import math
from functools import partial

import pytest
import torch
from flow.specimens import Linear, assert_same, sequences, stock
from torch.autograd.functional import jacobian

import longlag
from longlag import Recurrent
from longlag.flow.diagnostics import DIAGNOSTICS, diagnose
from longlag.models.bidirectional import reverse
from longlag.models.model import SequenceModel, Sizes

MODELS = {
    "prenorm": (["gru", "lstm"], ("prenorm", {"conv": 3}), False),
    "attention between": (["gru", "attention", "gla"], ("postnorm", {}), False),
    "both directions": (["lstm", "gru"], ("prenorm", {"conv": 2}), True),
    "no blocks": (["gru", "gru"], None, True),
}
LENGTHS = torch.tensor([6, 3, 5])


def network(names, block, bidirectional):
    torch.manual_seed(0)
    cells = [(name, {}) for name in names]
    model = SequenceModel(
        Sizes(3, 2, False, 4), cells, engine="eager", block=block, bidirectional=bidirectional
    )
    return model.stack.double()


def loss(y):
    return (y * torch.linspace(-1, 2, y.shape[2]).to(y)).sin().sum((1, 2))


class Loop:
    """A copy of a network whose cells run in a Python loop, with a zero added to each old and new state."""

    def __init__(self, model):
        self.model, self.old, self.zeros, self.new = copy.deepcopy(model), {}, {}, {}
        for name, mixer in self.model.named_mixers():
            if isinstance(mixer, Recurrent):
                mixer.forward = partial(self.unroll, name, mixer.cell)
        for index, layer in enumerate(self.model.layers if model.records_input else ()):
            layer.register_forward_pre_hook(partial(self.nudge_input, str(index)))

    def nudge_input(self, name, _, args):
        self.zeros[name, "input"] = torch.zeros_like(args[0], requires_grad=True)
        return args[0] + self.zeros[name, "input"], *args[1:]

    def unroll(self, name, cell, x, _, lengths):
        state, outputs, states = cell.initial_state(len(x)), [], []
        keys = [(name, part) for part in cell.state_names]
        for key, part in zip(keys, state, strict=True):
            for zeros in self.old, self.zeros:
                zeros[key] = x.new_zeros(*x.shape[:2], *part.shape[1:], requires_grad=True)
        for t in range(x.shape[1]):
            state = cell.step(x[:, t], tuple(p + self.old[k][:, t] for k, p in zip(keys, state, strict=True)))
            state = tuple(p + self.zeros[k][:, t] for k, p in zip(keys, state, strict=True))
            states.append(state)
            outputs.append(cell.output(x[:, t], state))
            state = self.handed_on(state)
        self.new |= {
            key: torch.stack(parts, 1) for key, parts in zip(keys, zip(*states, strict=True), strict=True)
        }
        return torch.stack(outputs, 1) * (torch.arange(x.shape[1]) < lengths[:, None])[..., None], ()

    def handed_on(self, state):
        return state


class OneStep(Loop):
    def handed_on(self, state):
        return tuple(part.detach() for part in state)


def in_time(name, values):
    return reverse(values, LENGTHS) if name.endswith("reverse") else values


def padded(values):
    return values.masked_fill(torch.arange(6) >= LENGTHS[:, None], math.nan)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_equal_plain_autograd(name):
    model, x = network(*MODELS[name]), sequences(3, 6).requires_grad_()
    loop = Loop(model)
    loss(loop.model(x, None, LENGTHS)[0]).sum().backward()
    norms = {key: zero.grad.flatten(2).norm(dim=2).log10() for key, zero in loop.zeros.items()}
    expected = {key: padded(in_time(key[0], norm)) for key, norm in norms.items()}
    assert_same(longlag.gradient_flow(model, x, loss, LENGTHS).log10_norm, expected)
    assert_same(longlag.input_gradient(model, x, loss, LENGTHS).values, x.grad)
    parts = longlag.weight_gradient(model, x, loss, LENGTHS)
    whole = {key: weight.grad for key, weight in loop.model.named_parameters() if ".cell." in key}
    assert_same({key: part.sum(0) for key, part in parts.items()}, whole)


@pytest.mark.parametrize("name", MODELS)
def test_the_lag_profile_equals_plain_autograd(name):
    model, x = network(*MODELS[name]), sequences(3, 6)
    loop = Loop(model)
    loop.model(x, None, LENGTHS)[0][range(3), LENGTHS - 1].sin().sum().backward()
    bands = longlag.lag_profile(model, x, torch.arange(6) < LENGTHS[:, None], lambda y: y.sin().sum(1)).bands
    assert {key[1:] for key in bands} == set(loop.zeros)
    for key, zero in loop.zeros.items():
        by_lag = padded(reverse(zero.grad.flatten(2).norm(dim=2).log10(), LENGTHS))
        assert_same(torch.tensor(bands["loss", *key].median), by_lag.nanmedian(0).values)


@pytest.mark.parametrize("name", MODELS)
def test_jacobians_equal_plain_autograd(name):
    model, x = network(*MODELS[name]), sequences(3, 6)
    loop = OneStep(model)
    loop.model(x, None, LENGTHS)
    norms = longlag.jacobian_norm(model, x, LENGTHS)
    eigenvalues = longlag.jacobian_eigenvalues(model, x, LENGTHS)
    assert_same(norms, padded(norms))
    for b, t in (0, 2), (2, 4):

        def at(values, b=b, t=t):
            return torch.cat(
                [in_time(key[0], part)[b, t].flatten() for key, part in zip(loop.old, values, strict=True)]
            )

        old = list(loop.old.values())
        rows = (
            torch.autograd.grad(n, old, retain_graph=True, materialize_grads=True)
            for n in at(loop.new.values())
        )
        whole = torch.stack(list(map(at, rows)))
        assert_same(norms[b, t], torch.linalg.matrix_norm(whole, 2))
        found = torch.cat([values[b, t] for values in eigenvalues.values()])
        # Repeated eigenvalues are ill-conditioned, but the sums of their powers are not.
        for power in 1, 2, 3, 4:
            assert_same((found**power).sum().real, torch.linalg.matrix_power(whole, power).trace())


@pytest.mark.parametrize("names", [["attention"], ["deltanet", "attention"]])
def test_diagnose_leaves_out_what_attention_does_not_have(names):
    model = network(names, ("prenorm", {}), False)
    found = diagnose(DIAGNOSTICS, model, sequences(2, 6), None, lambda y: y.sin().sum(1))
    kinds = {key.split("/")[0] for key in found.curves}
    assert kinds == ({"inputs"} if len(names) == 1 else set(DIAGNOSTICS))
    assert all(map(math.isfinite, found.scalars.values()))


def test_length_does_not_underflow_the_gradient_in_blocks():
    model = network(["gru", "gru"], ("prenorm", {"conv": 2}), False)
    for layer in model.layers:
        layer.mixer = Recurrent(Linear(*[1e-3] * 4))
    profile = longlag.lag_profile(model, sequences(2, 400))
    assert all(-1210 < band.median[-1] < -1170 for band in profile.bands.values())
    assert profile.decay_per_step == pytest.approx(-3, abs=0.02)


def test_a_large_state_has_the_singular_value_of_its_dense_jacobian():
    model, x = stock("gated_deltanet", width=16, heads=2), sequences(1, 3)
    cell, (_, (state,)) = model[0].cell, model(x[:, :2])
    sizes = [part.numel() for part in state]
    assert sum(sizes) > 128

    def step(flat):
        old = [piece.view_as(part) for piece, part in zip(flat.split(sizes), state, strict=True)]
        return torch.cat([part.flatten() for part in cell.step(x[:, 2], tuple(old))])

    dense = jacobian(step, torch.cat([part.flatten() for part in state]).detach(), vectorize=True)
    assert_same(longlag.jacobian_norm(model, x)[0, 2], torch.linalg.matrix_norm(dense, 2))


class Reflecting(longlag.Cell):
    """S' = (I - 2 k k^T) S + k k^T, with k the input at unit length."""

    def initial_state(self, batch_size):
        return (torch.zeros(batch_size, 1, 3, 3),)

    def step(self, x, state):
        outer = (x[:, :, None] * x[:, None] / x.square().sum(1)[:, None, None])[:, None]
        return (state[0] - 2 * outer @ state[0] + outer,)

    def output(self, x, state):
        return state[0].sum((1, 2))


def test_a_reflection_has_the_eigenvalue_minus_one_in_each_column():
    values = longlag.jacobian_eigenvalues(Recurrent(Reflecting(3, 3)), sequences(2, 5), [5, 2], every=2)["0"]
    assert_same(values[0].real.sort().values, torch.tensor([-1.0] * 3 + [1.0] * 6).expand(3, -1))
    assert values[1, 1:].isnan().all()


def test_each_new_direction_adds_one_to_the_effective_rank():
    x = torch.eye(3)[[0, 1, 2, 2]].expand(2, -1, -1)
    rank = longlag.effective_rank(Recurrent(Reflecting(3, 3)), x, [4, 2])["0", "h"]
    assert_same(rank[..., 0], torch.tensor([[1, 2, 3, 2], [1, 2, math.nan, math.nan]]))
    assert not longlag.effective_rank(stock("lstm"), x)
