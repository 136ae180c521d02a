"""Random numbers in a step: a kernel gets those that the eager loop would draw."""

import copy

import pytest
import torch
import torch.nn.functional as F
from engine_cells import Written, arguments, planned_as, results

from longlag import Recurrent


def plain(s, x, h):
    return torch.tanh(s.w(x) + s.u(h))


STEPS = {
    "zoneout": lambda s, x, h: torch.where(torch.rand_like(h) < 0.2, h, plain(s, x, h)),
    "recurrent dropout": lambda s, x, h: plain(s, F.dropout(x, 0.2), F.dropout(h, 0.3)),
    "dropout of a transpose": lambda s, x, h: plain(s, x, F.dropout(h.view(-1, 3, 4).mT, 0.3).flatten(1)),
    "noise": lambda s, x, h: plain(s, x, h) + 0.1 * torch.randn(len(x), 12),
    "a mask for each sample": lambda s, x, h: plain(s, x, h) * h.new_empty(len(h), 1).bernoulli_(0.8),
    "one mask for the batch": lambda s, x, h: plain(s, x, h) * (torch.rand(12) < 0.8),
    "one number for the batch": lambda s, x, h: torch.where(torch.rand(()) < 0.3, h, plain(s, x, h)),
    "stochastic units": lambda s, x, h: plain(s, x, h) * torch.bernoulli(s.v(x).sigmoid()),
    "gumbel": lambda s, x, h: F.gumbel_softmax(s.w(x) + s.u(h)),
    "an unused draw": lambda s, x, h: (torch.rand_like(h), plain(s, x, h) + torch.randn_like(h))[1],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("plan", ["rows", "stages"])
def test_one_seed_gives_both_engines_the_same_numbers(name, plan):
    torch.manual_seed(0)
    cell, found = Written(STEPS[name]), []
    x, state, lengths = arguments(cell, 5, 9)
    for engine in ("fused", "eager"):
        torch.manual_seed(1)
        with planned_as(plan):
            found.append([*results(cell, engine, x, state, lengths.clamp(max=7)), torch.rand(3)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_each_call_draws_anew_and_the_generators_state_repeats_it():
    layer, x = Recurrent(Written(STEPS["zoneout"]), "fused"), torch.randn(4, 20, 3)
    first, saved = layer(x)[0], torch.get_rng_state()
    second = layer(x)[0]
    assert not torch.equal(first, second)
    # A resumed run has a new cell, whose trace and first check must draw nothing.
    torch.set_rng_state(saved)
    assert torch.equal(copy.deepcopy(layer)(x)[0], second)
