"""`longlag check` accepts correct cells of unusual kinds, and still finds a fault planted in each."""

import pytest
import torch
from torch import nn

import longlag


class Plain(longlag.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.input, self.recurrent = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size)

    def step(self, x, state):
        return (torch.tanh(self.input(x) + self.recurrent(state[0])),)


class NoisyStart(Plain):
    def initial_state(self, batch_size):
        return (self.input.bias + torch.randn_like(super().initial_state(batch_size)[0]),)


class CarriedMask(Plain):
    state_names = ("h", "mask")

    def initial_state(self, batch_size):
        h, mask = super().initial_state(batch_size)
        return h, nn.functional.dropout(mask + 1, 0.4, self.training)

    def step(self, x, state):
        return *super().step(x, (state[0] * state[1],)), state[1]


class Clock(Plain):
    state_names = ("h", "t")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.period = nn.Parameter(1 + torch.arange(hidden_size) % 3, requires_grad=False)

    def initial_state(self, batch_size):
        return super().initial_state(batch_size)[0], torch.zeros(batch_size, 1, dtype=torch.int64)

    def step(self, x, state):
        h, t = state
        return torch.where(t % self.period == 0, super().step(x, state)[0], h), t + 1


class Complex(longlag.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.input = nn.Linear(input_size, hidden_size, dtype=torch.cfloat)
        self.register_buffer("turn", torch.polar(torch.ones(hidden_size), torch.rand(hidden_size)).diag())

    def initial_state(self, batch_size):
        return (torch.zeros(batch_size, self.hidden_size, dtype=torch.cfloat),)

    def step(self, x, state):
        return ((state[0] @ self.turn + self.input(x.to(torch.cfloat))).conj(),)

    def output(self, x, state):
        return state[0].abs()


class Reservoir(longlag.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.register_buffer("weight", 0.3 * torch.randn(input_size + hidden_size, hidden_size))

    def step(self, x, state):
        return (torch.tanh(torch.cat([x, *state], 1) @ self.weight),)


class NormInFloat32(Plain):
    def step(self, x, state):
        (h,) = super().step(x, state)
        return (nn.functional.rms_norm(h.float(), h.shape[1:]).type_as(h),)


class DetachedStabiliser(Plain):
    state_names = ("total", "weight", "top")

    def initial_state(self, batch_size):
        total, weight, top = super().initial_state(batch_size)
        return total, weight, top - torch.inf

    def step(self, x, state):
        total, weight, top = state
        score = self.input(x)
        new = torch.maximum(top, score).detach()
        kept, added = (top - new).exp(), (score - new).exp()
        return kept * total + added * self.recurrent(score), kept * weight + added, new

    def output(self, x, state):
        return state[0] / state[1]


class LogSpace(Plain):
    state_names = ("h", "window")

    def initial_state(self, batch_size):
        h, _ = super().initial_state(batch_size)
        return h, h.new_full((batch_size, 12), -torch.inf)

    def step(self, x, state):
        return *super().step(x, state), torch.cat([x[:, :1], state[1][:, :-1]], 1)


class DecayNearOne(Plain):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.decay = nn.Parameter(torch.full((hidden_size,), 0.999))

    def step(self, x, state):
        return (self.decay * state[0] + (1 - self.decay**2).sqrt() * self.input(x),)


class OwnGenerator(Plain):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.generator = torch.Generator().manual_seed(3)

    def step(self, x, state):
        return super().step(x + torch.randn(x.shape, generator=self.generator) if self.training else x, state)


KINDS = [
    NoisyStart, CarriedMask, Clock, Complex, Reservoir, NormInFloat32, DetachedStabiliser, LogSpace,
    DecayNearOne, OwnGenerator,
]  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_a_correct_cell_passes(kind):
    longlag.check_cell(kind, hidden_size=6, fused=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_gradient_in_it_is_still_named(kind):
    class Cut(kind):
        def step(self, x, state):
            cut = state[0].detach()
            return super().step(x, (cut, *state[1:]))

    with pytest.raises(longlag.LonglagError, match="'gradients' failed") as caught:
        longlag.check_cell(Cut, hidden_size=6, fused=False)
    assert ".detach()" in str(caught.value)


def test_the_engines_are_compared_on_one_draw_of_the_initial_state():
    longlag.check_cell(CarriedMask, hidden_size=6, fused=True)
