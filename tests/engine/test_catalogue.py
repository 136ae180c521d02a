"""Cells that the compiler was not written for: torchrecurrent's, and random ones."""

import random

import pytest
import torch
import torch.nn.functional as F
from engine_cells import CATALOGUE, Written, arguments, assert_agrees, catalogue_cell, planned_as, results

UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.relu,
    torch.abs,
    torch.sin,
    torch.cos,
    torch.erf,
    F.softplus,
    F.silu,
    F.gelu,
    F.elu,
    F.mish,
    F.hardtanh,
    F.hardsigmoid,
    F.hardswish,
    F.leaky_relu,
    F.logsigmoid,
    F.softsign,
    F.selu,
    lambda a: F.gelu(a, approximate="tanh"),
    lambda a: a.clamp(-0.3, 0.7),
    lambda a: 1 - a,
    lambda a: a**3,
    lambda a: (a * a + 1).rsqrt(),
    lambda a: (a * a + 0.5).log(),
    lambda a: a.tanh().exp(),
    lambda a: a.tanh().expm1(),
    lambda a: (a.abs() + 0.1) ** 0.7,
    lambda a: a.softmax(1),
    lambda a: a.log_softmax(1),
    lambda a: a.flip(1),
    lambda a: a - a.mean(1, keepdim=True),
    lambda a: a / (1 + a.std(1, keepdim=True)),
    lambda a: a.roll(3, 1),
    lambda a: F.layer_norm(a, a.shape[1:], eps=0.1),
    lambda a: F.rms_norm(a, a.shape[1:], eps=0.1),
    lambda a: a - a.logsumexp(1, keepdim=True),
    lambda a: a / (1 + a.norm(dim=1, keepdim=True)),
    lambda a: a * a[:, 2:3],
    lambda a: a + a.amin(1, keepdim=True),
    lambda a: a.detach() * a,
    lambda a: a.masked_fill((a > 0.2) & ~(a > 0.6), 0.4),
    lambda a: a * (a < 0).float(),
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    torch.minimum,
    torch.logaddexp,
    lambda a, b: a / (2 + b * b),
    lambda a, b: torch.where(a > b, a, 0.3 * b),
    lambda a, b: torch.lerp(a, b, a.sigmoid()),
    lambda a, b: torch.cat([a[:, :2], b[:, 2:]], 1),
    lambda a, b: torch.addcmul(a, a, b, value=0.3),
    lambda a, b: F.glu(torch.cat([a, b], 1)),
    lambda a, b: a * (a * b).sum(1, keepdim=True).tanh(),
]
WEIGHTED = [
    lambda s, a: s.u(a),
    lambda s, a: s.r(a),
    lambda s, a: a @ s.u.weight,
    lambda s, a: a * s.p,
    lambda s, a: a + s.p.log(),
    lambda s, a: a * s.p[0],
    lambda s, a: a * (a @ s.p)[:, None].sigmoid(),
]


def random_cell(seed):
    """Each seed takes its turn at the lists above, so that the seeds together use every entry."""
    rng = random.Random(seed)
    program = [(UNARY[(3 * seed + k) % len(UNARY)], 1) for k in range(3)]
    program += [(BINARY[seed % len(BINARY)], 2), (rng.choice(BINARY), 2)]
    program += [(WEIGHTED[seed % len(WEIGHTED)], 0), (rng.choice(WEIGHTED), 0)]
    rng.shuffle(program)
    others = [rng.randrange(4 + index) for index in range(len(program))]

    def step(s, x, h, c):
        values = [s.v(x), c, h, s.w(x) + s.r(h)]
        for (function, arity), other in zip(program, others, strict=True):
            values.append(function(*[(s, values[-1]), (values[-1],), (values[-1], values[other])][arity]))
        return values[-1].tanh(), 0.5 * c + 0.3 * values[others[-1]].tanh()

    width = rng.randint(4, 40)
    return Written(step, rng.randint(1, 20), width, [(width,), (width,)])


@pytest.mark.parametrize("seed", range(30))
def test_a_random_cell_agrees(seed):
    torch.manual_seed(seed)
    cell = random_cell(seed)
    with planned_as(["rows", "stages"][seed // 15]):
        assert_agrees(cell, *arguments(cell, 1 + seed % 15, 7))


REARRANGEMENTS = [
    lambda a: a.flip(1),
    lambda a: a.roll(1, 1),
    lambda a: F.pad(a[:, :-1], (1, 0), value=-torch.inf),
    lambda a: a[:, torch.arange(a.shape[1]) * 7 % a.shape[1]],
    lambda a: a.unflatten(1, (2, -1)).mT.flatten(1),
    lambda a: a[:, ::2].repeat_interleave(2, 1),
    lambda a: a.cumsum(1),
]
WITH_TIES = [
    torch.logaddexp,
    torch.maximum,
    lambda a, b: torch.where(a == a.amax(1, keepdim=True), a, b),
    lambda a, b: torch.where(a.isfinite(), a, b),
    lambda a, b: torch.minimum(a, b.max(1, keepdim=True).values),
    lambda a, b: torch.where(a * 0.3 + b >= (a * 0.3 + b).amax(1, keepdim=True), a, 0.5 * b),
]


@pytest.mark.parametrize("seed", range(14))
def test_a_random_cell_with_infinities_ties_and_rearrangements_agrees(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    moves = [REARRANGEMENTS[seed % len(REARRANGEMENTS)], rng.choice(REARRANGEMENTS)]
    first, second = WITH_TIES[seed % len(WITH_TIES)], rng.choice(WITH_TIES)

    def step(s, x, h, line):
        read = first(moves[0](line), h * s.p)
        return second(read.nan_to_num(0, 2, -2), h).tanh(), torch.where(x == 0, moves[1](line), x)

    width = 2 * rng.randint(2, 24)
    cell, x = Written(step, width, width, [(width,), (width,)]), torch.randint(-2, 3, (3, 8, width)).float()
    x.view(-1)[torch.randint(x.numel(), (6,))] = torch.tensor([torch.inf, -torch.inf, torch.nan]).repeat(2)
    with planned_as(["rows", "stages"][seed // 7]):
        got, expected = (results(cell, engine, x, None, None) for engine in ("fused", "eager"))
    torch.testing.assert_close(got[:3], expected[:3], equal_nan=True, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(got[3:], expected[3:], strict=True):
        torch.testing.assert_close(ours[theirs.isfinite()], theirs[theirs.isfinite()], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("plan", ["rows", "stages"])
def test_a_comparison_comes_out_in_the_backward_pass_as_it_did_forward(plan):
    def step(s, x, h):
        z = h * s.p + s.w(x) * s.v(x)
        return z * (z == z.amax(1, keepdim=True)) + 0.3 * h * s.p

    torch.manual_seed(0)
    cell = Written(step, hidden_size=64)
    with planned_as(plan):
        assert_agrees(cell, *arguments(cell, 2, 30, padded=False))


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_torchrecurrent_cell_agrees(name):
    torch.manual_seed(0)
    cell = catalogue_cell(name)
    assert_agrees(cell, *arguments(cell, 5, 8))
