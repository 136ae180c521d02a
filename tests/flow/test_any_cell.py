"""Cells and callers that a shortcut in the probe would get wrong."""

import contextlib
import copy
import random
import sys

import numpy as np
import pytest
import torch
from flow.specimens import assert_same, last_step, reference_flow, sequences, stock
from stock_cells import STOCK
from torch import nn

import longlag
from longlag import Cell, Recurrent, Stack, gradient_flow
from longlag.flow.diagnostics import DIAGNOSTICS, diagnose
from longlag.flow.isolation import isolated
from longlag.flow.network.forward import run_model


class Base(Cell):
    def __init__(self):
        super().__init__(3, 3)
        self.gate = nn.Linear(3, 3)


class Matrix(Base):
    state_names = ("memory", "scale")
    output_size = 3

    def initial_state(self, batch_size):
        return self.gate.weight.expand(batch_size, 3, 3), self.gate.bias.new_ones(batch_size)

    def step(self, x, state):
        memory, scale = state
        memory = (memory.mT * scale.sigmoid()[:, None, None] + x[:, None] * self.gate(x)[..., None]).mT
        return memory, scale * 0.9 + state[0].reshape(len(x), -1).mean(1)

    def output(self, x, state):
        return self.gate(torch.einsum("bij,bj->bi", state[0], x)).tanh() * state[1][:, None]


class DelayLine(Base):
    state_names = ("h", "last", "again", "unused")

    def step(self, x, state):
        h = self.gate(x + state[1] + 0.3 * state[2]).tanh()
        return h, state[0], h, x


class Clocked(Base):
    state_names = ("h", "t")

    def initial_state(self, batch_size):
        return self.gate.bias.new_zeros(batch_size, 3), torch.zeros(batch_size, 1, dtype=torch.int64)

    def step(self, x, state):
        h, t = state
        return torch.where(t % 3 == 0, self.gate(h + x).tanh(), h), t + 1


class Complex(Base):
    def initial_state(self, batch_size):
        return (self.gate.bias.new_zeros(batch_size, 3) + 0j,)

    def step(self, x, state):
        return (state[0] * torch.exp(1j * self.gate(x) - 0.1) + x,)

    def output(self, x, state):
        return state[0].real * state[0].imag


class InPlace(Base):
    def step(self, x, state):
        total = torch.zeros(len(x), 3, dtype=x.dtype)
        total[:, :2] += state[0][:, 1:]
        factor = torch.tensor([1.0, 2.0, 3.0])
        factor *= 0.5
        total += self.gate(x) * factor
        return (total.tanh_(),)


class Branching(Base):
    def step(self, x, state):
        return (self.gate(state[0]).tanh() + x if x[0, 0] > 0 else 0.5 * state[0] + x,)


class BranchingOnAList(Base):
    def step(self, x, state):
        return ((0.3 if x.tolist()[0][0] > 0 else 0.8) * state[0] + x,)


class Masking(Base):
    def step(self, x, state):
        h = self.gate(state[0]) + x
        h[h > 0.2] *= 0.5
        return (h,)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(2 * ctx.saved_tensors[0].detach().numpy())


class NumPyDerivative(Base):
    def step(self, x, state):
        return (Square.apply(self.gate(state[0]) + x).tanh(),)


class Normalised(Base):
    def __init__(self):
        super().__init__()
        self.gate = nn.utils.parametrizations.weight_norm(self.gate)
        self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout(0.5)

    def step(self, x, state):
        return (self.dropout(self.norm(self.gate(state[0]) + x)).tanh()[:, [2, 0, 1]],)


class Strided(Base):
    """Group norm takes only contiguous tensors, and here later states and gradients are slices."""

    state_names = ("h", "c")

    def step(self, x, state):
        both = torch.cat([nn.functional.group_norm(state[1], 1, eps=1.0), state[0]], 1)
        return (both + torch.cat([self.gate(x), x], 1)).tanh().chunk(2, 1)


class Counting(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def step(self, x, state):
        self.calls += 1
        return (torch.tanh(self.gate(state[0]) + x),)


class BuildsANorm(Base):
    def step(self, x, state):
        return (nn.LayerNorm(3, dtype=x.dtype)(self.gate(state[0]) + x),)


class Closure(Base):
    def __init__(self):
        super().__init__()
        self.recur = lambda h, *, gain=2: gain * self.gate(h)

    def step(self, x, state):
        return (torch.tanh(self.recur(state[0]) + x),)


class Memoryless(Base):
    def step(self, x, state):
        return (self.gate(x),)


class Joining(Base):
    """Intermediate values that are joined, read twice, or handed on as views."""

    state_names = ("h", "c")

    def step(self, x, state):
        h, c = state
        twice, inner = h * x, torch.cat([c.tanh(), self.gate(x) + h @ self.gate.weight])
        joined = torch.cat([inner, -c]).view(3, -1, 3) + torch.cat([twice, twice, twice + c]).view(3, -1, 3)
        a, b, d = joined.sigmoid()
        return (torch.cat([a * b, d + twice], 1) * 0.9).chunk(2, 1)[0], (a - d).T.T


class Reservoir(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", torch.randn(3, 3).triu().to_sparse())

    def step(self, x, state):
        return ((torch.sparse.mm(self.links, state[0].T).T + self.gate(x) * state[0].sgn()).tanh() + x,)


CELLS = [Matrix, DelayLine, Clocked, Complex, InPlace, Branching, BranchingOnAList, Masking, NumPyDerivative]
CELLS += [Normalised, Strided, Memoryless, Counting, BuildsANorm, Joining, Reservoir]


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("loss", [last_step, lambda y: y.square().sum((1, 2))], ids=["last", "every"])
def test_an_unusual_cell_equals_plain_autograd(kind, loss):
    torch.manual_seed(0)
    model, x = Stack([Recurrent(kind(), "eager") for _ in range(2)]), sequences(3, 9).float()
    expected = reference_flow(model, x, loss)
    found = gradient_flow(model, x, loss).log10_norm
    assert_same({key: found.pop(key) for key in expected}, expected)
    assert all(norms.isneginf().all() for norms in found.values())


@pytest.mark.parametrize(
    "kind", [Matrix, DelayLine, Clocked, Complex, InPlace, Branching, Normalised, Closure]
)
def test_every_diagnostic_takes_an_unusual_cell(kind):
    torch.manual_seed(0)
    model, x = Stack([Recurrent(kind(), "eager") for _ in range(2)]).double().eval(), sequences(3, 6)
    scalars = diagnose(DIAGNOSTICS, model, x, None, lambda y: y.sum(-1)).scalars
    assert 0 < scalars["lyapunov/jacobian_norm"] < 1e3
    assert 0 < longlag.pascanu(model, x, last_step) < 1e6
    if kind is not Branching:
        parts = longlag.weight_gradient(model, x, last_step)
        whole = torch.autograd.grad(last_step(model(x)[0]).sum(), list(model.parameters()))
        assert_same([parts[name].sum(0) for name, _ in model.named_parameters()], list(whole))


def test_a_step_that_writes_to_its_arguments_equals_one_that_does_not():
    class Pure(Base):
        def step(self, x, state):
            return ((0.5 * state[0] + self.name_gate("drive", self.gate(2 * x))).sin(),)

    class Writing(Base):
        def step(self, x, state):
            state[0].mul_(0.5).add_(self.name_gate("drive", self.gate(x.mul_(2))))
            return (state[0].sin(),)

    def everything(kind):
        torch.manual_seed(0)
        model, x = Stack([Recurrent(kind(), "eager") for _ in range(2)]).double(), sequences(3, 6)
        found = diagnose(DIAGNOSTICS, model, x, None, lambda y: y.sum(-1))
        assert_same(x, sequences(3, 6))
        curves = [curve.lines for curve in found.curves.values()]
        return curves, gradient_flow(model, x, last_step).log10_norm, longlag.pascanu(model, x, last_step)

    assert_same(everything(Writing), everything(Pure))


def test_float32_constants_inside_a_cell_are_promoted():
    class Constants(Base):
        def __init__(self):
            super().__init__()
            self.unregistered = 0.5 * torch.eye(3)

        def initial_state(self, batch_size):
            return (torch.zeros(batch_size, 3),)

        def step(self, x, state):
            return (state[0] @ self.unregistered @ torch.eye(3) / 5 + x,)

    found = gradient_flow(Recurrent(Constants()), sequences(1, 200).float(), lambda y: y[:, -1, 0])
    assert_same(found.log10_norm["0", "h"][0], torch.arange(-199.0, 1))


def test_stock_cells_take_the_fast_route():
    x = sequences(2, 2)
    with isolated(x):
        run = run_model(stock(*STOCK), x)
    assert {call.run.step.functions.context for call in run.record.calls} == {torch.inference_mode}


@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_and_a_float32_loss_change_nothing(context):
    model, head = stock("lstm", "gru").float(), nn.Linear(4, 2)
    wide = copy.deepcopy(head).double()
    x, target = sequences(3, 8).float(), torch.randn(3, 2)
    expected = reference_flow(model, x, lambda y: (wide(y[:, -1]) * target).square().sum(1))
    with context():
        model, x, target, lengths = copy.deepcopy(model), x.clone(), target.clone(), torch.tensor([8, 8, 8])
        found = gradient_flow(model, x, lambda y: (head(y[:, -1]) * target).square().sum(1), lengths)
    assert_same(found.log10_norm, expected)
    assert head.weight.grad is None


def test_probing_leaves_the_model_and_the_random_stream_as_they_were():
    class Noisy(Normalised):
        def step(self, x, state):
            return super().step(x + torch.randn_like(x), state)

    model = Stack(
        [Recurrent(Noisy(), "eager"), Recurrent(longlag.make_cell("lstm", 3, 4), "eager")], dropout=0.5
    )
    x = torch.randn(4, 6, 3, requires_grad=True)
    model(x)[0].sum().backward()

    def snapshot():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), x, x.grad]
        flags = [m.training for m in model.modules()] + [p.requires_grad for p in model.parameters()]
        return [tensor.clone() for tensor in (*tensors, torch.tensor(flags), torch.get_rng_state())]

    before = snapshot()
    gradient_flow(model, x, last_step)
    diagnose(DIAGNOSTICS, model, x, None, lambda y: y.sum(-1))
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)


class Masked(Base):
    """Variational dropout keeps its mask in the state. The clock is a float."""

    state_names = ("h", "mask", "clock")

    def initial_state(self, batch_size):
        zeros = self.gate.bias.new_zeros(batch_size, 3)
        return zeros, nn.functional.dropout(zeros + 1, 0.5, self.training), zeros

    def step(self, x, state):
        h, mask, clock = state
        return 0.5 * h * mask + x * clock.cos(), mask, clock + 1


def test_a_mask_or_a_clock_in_the_state_does_not_pass_for_memory():
    model, x = Recurrent(Masked()), sequences(2, 40)
    assert_same(gradient_flow(model, x, last_step).log10_norm, reference_flow(model, x, last_step))
    profile = longlag.lag_profile(model, x)
    assert profile.horizon == 9 and list(profile.bands) == [("unit", "0", "h")]
    assert_same(longlag.lyapunov_spectrum(model, x, 3).exp(), torch.full((2, 3), 0.5))
    assert_same(longlag.jacobian_norm(model, x), torch.full((2, 40), 0.5))


class Noisy(Base):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator, self.steps = draw, torch.Generator().manual_seed(3), 0

    def step(self, x, state):
        return (self.name_gate("f", self.draw(self) * torch.ones_like(x), retains="h") * state[0] + x,)

    def counted(self):
        self.steps += 1
        return 0.5 + 0.1 * (self.steps % 3 == 0)


DRAWS = {
    "torch": lambda cell: torch.rand(()),
    "its own generator": lambda cell: torch.rand((), generator=cell.generator),
    "python": lambda cell: random.random(),
    "numpy": lambda cell: np.random.rand(),
    "a counter": Noisy.counted,
}


@pytest.mark.parametrize("source", DRAWS)
def test_a_noisy_cell_is_probed_with_the_noise_that_its_next_call_draws(source, monkeypatch):
    monkeypatch.setattr("longlag.flow.layer.trajectory.SAVED_BYTES", 0)
    model, x = Recurrent(Noisy(DRAWS[source])), sequences(2, 140)
    found, retention = gradient_flow(model, x, last_step).log10_norm, longlag.retention(model, x)["0", "f"]
    assert_same(retention.through_gate, retention.measured)
    with pytest.raises(longlag.LonglagError, match="draws random numbers"):
        longlag.truncation(model, x)
    assert_same(found, reference_flow(model, x, last_step))


def test_noise_that_cannot_be_drawn_again_is_refused():
    generator = np.random.default_rng(0)
    with pytest.raises(longlag.LonglagError, match="two results"):
        gradient_flow(Recurrent(Noisy(lambda cell: generator.random())), sequences(2, 4), last_step)


def test_without_torchs_private_names_the_probe_runs_on_autograd(monkeypatch):
    monkeypatch.setitem(sys.modules, "longlag.flow.layer.recording", None)
    model, x = stock("lstm"), sequences(2, 5)
    assert_same(gradient_flow(model, x, last_step).log10_norm, reference_flow(model, x, last_step))
