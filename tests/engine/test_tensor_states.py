"""Cells with a matrix for each head, however they are spelt, against the float64 eager loop."""

import random

import pytest
import torch
import torch.nn.functional as F
from engine_cells import ODD, arguments, assert_agrees, planned_as, results, stock_cell
from torch import nn

import longlag
from longlag import Cell, Recurrent
from longlag.engine import fused
from longlag.engine.cpu.stages.kernel import StagedKernel

# Each takes S as [batch, heads, K, V].
READS = [
    lambda k, S: torch.einsum("bhk,bhkv->bhv", k, S),
    lambda k, S: (k[:, :, None] @ S).squeeze(2),
    lambda k, S: (S.mT @ k[..., None]).squeeze(3),
    lambda k, S: (k[..., None] * S).sum(2),
    lambda k, S: torch.bmm(k.flatten(0, 1)[:, None], S.flatten(0, 1)).view(*S.shape[:2], -1),
    lambda k, S: (S.permute(1, 3, 0, 2) * k.transpose(0, 1)[:, None]).sum(-1).permute(2, 0, 1),
]
OUTERS = [
    lambda k, v: torch.einsum("bhk,bhv->bhkv", k, v),
    lambda k, v: k[..., None] @ v[:, :, None],
    lambda k, v: k[..., None] * v[:, :, None],
    lambda k, v: (v[..., None] * k[:, :, None]).mT,
    lambda k, v: k[..., None].expand(-1, -1, -1, v.shape[2]) * v[:, :, None].repeat(1, 1, k.shape[2], 1),
]
# How the cell keeps S: to the state, and back.
STORAGE = [
    (lambda S: S, lambda S, shape: S),
    (lambda S: S.mT, lambda S, shape: S.mT),
    (lambda S: S.flatten(1), lambda S, shape: S.unflatten(1, shape)),
    (lambda S: S.transpose(1, 2), lambda S, shape: S.transpose(1, 2)),
]
AFTERWARDS = [
    lambda S: S,
    lambda S: S,
    torch.tanh,
    lambda S: S / (1 + S.norm(dim=(2, 3), keepdim=True)),
    lambda S: S - 0.1 * S.amax(2, keepdim=True),
    lambda S: S - S.mean(1, keepdim=True) / 2,
    lambda S: S.roll(1, 3),
    lambda S: torch.cat([S[:, :, 1:], S[:, :, :1].sin()], 2),
    lambda S: S * (S.softmax(3) + 0.5),
]


class Family(Cell):
    """A decay and a few updates of rank one, with every choice drawn from a seed."""

    def __init__(self, seed):
        rng = random.Random(seed)
        super().__init__(rng.randint(1, 20), rng.randint(1, 20))
        sizes = [2, 3, 4, 7, 8, 13, 16, 19, 32, 33, 64]
        self.shape = H, K, V = rng.choice([1, 2, 3, 4, 6]), rng.choice(sizes), rng.choice(sizes)
        self.read, self.query = READS[seed % len(READS)], rng.choice(READS)
        self.outer, self.afterwards = OUTERS[seed % len(OUTERS)], AFTERWARDS[seed % len(AFTERWARDS)]
        self.store, self.load = STORAGE[seed % len(STORAGE)]
        self.updates, self.delta, self.key_heads = (
            rng.randint(1, 3),
            rng.random() < 0.7,
            rng.choice([1, H, H]),
        )
        self.decay_shape = rng.choice([(H, 1, 1), (H, K, 1), (H, 1, V), (H, K, V), (1, K, 1)])
        self.feedback, self.momentum = rng.random() < 0.2, rng.random() < 0.25
        self.widths = [H * K, *[self.key_heads * K, H * V] * self.updates]
        channels, taps = sum(self.widths), rng.choice([1, 2, 4])
        self.input, self.decay = nn.Linear(self.input_size, channels), nn.Linear(self.input_size, H)
        self.conv, self.by_module = nn.Conv1d(channels, channels, taps, groups=channels), rng.random() < 0.5
        self.rates = nn.Parameter(torch.rand(self.decay_shape))
        self.back, self.out = nn.Linear(H * V, channels), nn.Linear(H * V, self.hidden_size)
        self.state_names = ("S", "window", "n", "M", "last")

    def initial_state(self, batch_size):
        zeros, (H, K, V) = self.rates.new_zeros, self.shape
        S, M = self.store(zeros(batch_size, H, K, V)), zeros(batch_size, *self.shape[: 3 * self.momentum])
        window = zeros(batch_size, sum(self.widths), self.conv.kernel_size[0])
        return S, window, zeros(batch_size, H, K), M, zeros(batch_size, H * V)

    def features(self, window):
        by_hand = (window * self.conv.weight[:, 0]).sum(2) + self.conv.bias
        return F.silu(self.conv(window)[..., 0] if self.by_module else by_hand).split(self.widths, 1)

    def step(self, x, state):
        (S, window, n, M, last), (H, K, V) = state, self.shape
        S, z = self.load(S, self.shape), self.input(x)
        window = torch.cat(
            [window[..., 1:], (z + self.back(last.tanh()) if self.feedback else z)[..., None]], 2
        )
        q, *pairs = self.features(window)
        S = S * torch.exp(-F.softplus(self.decay(x))[..., None, None] * self.rates.exp())
        for k, v in zip(pairs[::2], pairs[1::2], strict=True):
            k = F.normalize(k.view(-1, self.key_heads, K), dim=2).repeat_interleave(H // self.key_heads, 1)
            update = self.outer(
                k, v.view(-1, H, V) - 0.7 * self.read(k, S) if self.delta else v.view(-1, H, V)
            )
            M = 0.5 * M + update if self.momentum else M
            S, n = S + (M / 2 if self.momentum else update), 0.9 * n + k
        S = self.afterwards(S)
        return self.store(S), window, n, M, self.query(q.view(-1, H, K), S).flatten(1)

    def output(self, x, state):
        q = self.features(state[1])[0].view_as(state[2])
        o = self.query(q, self.load(state[0], self.shape)) / (1 + (q * state[2]).sum(2, True).abs())
        return self.out(o.flatten(1) + state[4])


@pytest.mark.parametrize("seed", range(18))
def test_a_random_cell_with_a_matrix_state_agrees(seed):
    torch.manual_seed(seed)
    cell = Family(seed)
    assert_agrees(cell, *arguments(cell, 1 + seed % 4, 5 + 2 * seed))


@pytest.mark.parametrize("name", [*ODD, "lstm", "slstm", "lru"])
def test_the_staged_plan_is_right_for_vector_cells_too(name):
    torch.manual_seed(0)
    cell = ODD[name]() if name in ODD else stock_cell(name)
    with planned_as("stages"):
        assert_agrees(cell, *arguments(cell, 3, 19))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gated_deltanet", {"heads": 2, "key_size": 40, "value_size": 64}),
        ("mamba", {"expand": 6}),
        ("mamba2", {"heads": 3, "d_state": 24, "expand": 6}),
        ("mlstm", {"heads": 2, "expand": 3}),
    ],
)
def test_groups_chunks_and_threads_agree_and_repeat_bit_for_bit(name, options, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.manual_seed(0)
    cell = longlag.make_cell(name, 5, 32, **options)
    call = arguments(cell, 3, 203)
    assert_agrees(cell, *call)
    layer = Recurrent(cell, "fused")
    assert "for g0 in range" in layer.kernel_source()
    first = results(cell, "fused", *call)
    assert all(map(torch.equal, first, results(cell, "fused", *call)))
    with torch.no_grad():
        assert torch.equal(layer(*call)[0].double(), first[0])


def test_only_a_few_states_are_kept_for_the_backward_pass():
    cell, x = longlag.make_cell("deltanet", 8, 128, heads=4), torch.randn(4, 256, 8)
    found, _ = fused.fused_for(cell, x, cell.initial_state(4))
    assert isinstance(found.kernel, StagedKernel)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        Recurrent(cell, "fused")(x)
    # The projections take about a quarter of this, and the stored states a sixteenth.
    assert sum(sizes) < 0.4 * (4 * 256 * 4 * 32 * 32)


@pytest.mark.parametrize(
    "options",
    [{"groups": 6}, {"groups": 2}, {"groups": 1}, {"groups": 6, "dilation": 2, "padding": 1, "stride": 2}],
)
def test_conv1d_on_a_window(options):
    class Window(Cell):
        def __init__(self):
            super().__init__(6, 6)
            self.conv = nn.Conv1d(6, 12, 3, **options)
            self.output_size = self.conv(torch.zeros(1, 6, 5)).numel()

        def initial_state(self, batch_size):
            return (self.conv.bias.new_zeros(batch_size, 6, 5),)

        def step(self, x, state):
            window = state[0].roll(-1, 2)
            window[:, :, -1] = x
            return (window,)

        def output(self, x, state):
            return self.conv(state[0]).flatten(1).tanh()

    torch.manual_seed(0)
    cell = Window()
    assert_agrees(cell, *arguments(cell, 3, 9))
