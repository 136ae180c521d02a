"""Whatever a step reads, and wherever that hides, `auto` gives the eager loop's result."""

import array
import collections
import contextvars
import copy
import dataclasses
import decimal
import enum
import fractions
import functools
import itertools
import operator
import os
import pathlib
import random
import re
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_cells import Written, stock_cell

from longlag import LonglagError, Recurrent
from longlag.engine import context, fused

pytestmark = pytest.mark.filterwarnings("ignore:.*eager loop")
X = torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0))
Level = enum.Enum("Level", {"LOW": 3, "HIGH": 7})
GAIN = torch.tensor(0.3)


@dataclasses.dataclass(slots=True)
class Slotted:
    k: int


class Secretive:
    def __init__(self, k):
        self.k = k

    def __getstate__(self):
        return {}


def keyword_default(k):
    return lambda *, k=k: k


def with_attribute(k):
    def function():
        return function.k

    function.k = k
    return function


def nested(k):
    return functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(12), k)


def in_a_thread_local(k):
    local = threading.local()
    local.k = k
    return local


# How to hide a number, and how to get it back.
HIDING = {
    "slice": (slice, lambda v: v.stop),
    "keyword-only default": (keyword_default, lambda v: v()),
    "function attribute": (with_attribute, lambda v: v()),
    "itemgetter": (operator.itemgetter, lambda v: v(range(10))),
    "Decimal": (decimal.Decimal, float),
    "Fraction": (fractions.Fraction, float),
    "array": (lambda k: array.array("i", [k]), lambda v: v[0]),
    "bytearray": (bytearray, len),
    "numpy": (lambda k: np.full(2, k), lambda v: int(v[0])),
    "enum": (Level, lambda v: v.value),
    "slots": (Slotted, lambda v: v.k),
    "hidden from pickle": (Secretive, lambda v: v.k),
    "deep": (nested, lambda v: functools.reduce(getattr, ["inner"] * 12, v)),
    "key": (lambda k: {(k,): None}, lambda v: next(iter(v))[0]),
    "frozenset": (lambda k: frozenset([k]), max),
    "defaultdict": (lambda k: collections.defaultdict(lambda: k), lambda v: v.default_factory()),
    "partial": (lambda k: functools.partial(max, k), lambda v: v(0)),
    "bound built-in": (lambda k: [k].__getitem__, lambda v: v(0)),
    "path": (lambda k: pathlib.PurePath(str(k)), lambda v: int(v.name)),
    "pattern": (lambda k: re.compile("a" * k), lambda v: len(v.pattern)),
    "cached function": (lambda k: functools.cache(lambda: k), lambda v: v()),
    "thread-local": (in_a_thread_local, lambda v: v.k),
    "context variable": (lambda k: contextvars.ContextVar("k", default=k), lambda v: v.get()),
    "memoryview": (lambda k: memoryview(bytes([k])), lambda v: v[0]),
}
UNSEEN = ("path", "thread-local", "context variable", "memoryview")


def plain(s, x, h):
    return torch.tanh(s.w(x) + s.u(h))


def assert_as_eager(layer):
    y = layer(X)[0]
    torch.testing.assert_close(y, Recurrent(layer.cell, "eager")(X)[0])
    return y.detach()


@pytest.mark.parametrize("name", HIDING)
def test_cells_that_differ_in_one_attribute_and_a_cell_whose_attribute_changes(name):
    hide, find = HIDING[name]

    def step(s, x, h):
        return plain(s, x, h) * h[:, : int(find(s.value))].sum(1, True).cos()

    first, second = (Recurrent(Written(step, value=hide(k))) for k in (3, 7))
    before = assert_as_eager(first)
    assert_as_eager(second)
    first.cell.value = second.cell.value
    assert not torch.allclose(assert_as_eager(first), before)
    assert first.engine_used == ("eager" if name in UNSEEN else "fused")


def imports_its_setting():
    import a_setting

    return a_setting.rate


OUTSIDE = {
    "environment": (lambda: float(os.getenv("RATE", "0.3")), lambda patch: patch.setenv("RATE", "0.7")),
    "imported": (imports_its_setting, lambda patch: patch.setattr(sys.modules["a_setting"], "rate", 0.7)),
    "global tensor": (lambda: GAIN, lambda patch: patch.setitem(globals(), "GAIN", torch.tensor(0.7))),
    "file": (
        lambda: float(pathlib.Path("rate").read_text()),
        lambda _: pathlib.Path("rate").write_text(".7"),
    ),
    "clock": (lambda: 0.3 + (time.time() < 5), lambda patch: patch.setattr(time, "time", lambda: 0)),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_change_outside_the_cell(name, monkeypatch, tmp_path):
    read, change = OUTSIDE[name]
    monkeypatch.chdir(tmp_path)
    pathlib.Path("rate").write_text("0.3")
    monkeypatch.setitem(sys.modules, "a_setting", types.ModuleType("a_setting"))
    sys.modules["a_setting"].rate = 0.3
    layer = Recurrent(Written(lambda s, x, h: plain(s, x, h) * read()))
    before = assert_as_eager(layer)
    change(monkeypatch)
    assert not torch.allclose(assert_as_eager(layer), before)
    assert name not in ("imported", "global tensor") or layer.engine_used == "fused"


def counter():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return count / 100

    return draw


GENERATORS = {
    "numpy": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "numpy's older": (lambda: np.random.RandomState(0), lambda g: g.rand()),
    "python": (lambda: random.Random(0), lambda g: g.random()),
    "torch": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand((), generator=g)),
    "cycle": (lambda: itertools.cycle([1, 1, 1, 1, 1, 0]), next),
    "generator": (lambda: (k / 100 for k in itertools.count()), next),
    "closure": (counter, lambda g: g()),
    "list": (lambda: list(np.linspace(0, 1, 30)), lambda g: g.pop()),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_cells_own_generator_is_not_frozen_and_loses_no_draw(name):
    make, draw = GENERATORS[name]
    found = []
    for engine in ("auto", "eager"):
        torch.manual_seed(0)
        layer = Recurrent(
            Written(lambda s, x, h: plain(s, x, h) * (draw(s.source) < 0.95), source=make()), engine
        )
        found.append([layer(X)[0], layer(X)[0], draw(layer.cell.source)])
        assert layer.engine_used == "eager"
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_what_no_code_names_does_not_keep_a_cell_from_fusing():
    cell = Written(plain, lock=threading.Lock(), everything=[[k] for k in range(5000)])
    assert_as_eager(Recurrent(cell, "fused"))


MODES = {
    "no_grad": (torch.no_grad, lambda h: torch.is_grad_enabled()),
    "inference": (torch.inference_mode, lambda h: not torch.is_inference_mode_enabled()),
    "autocast": (lambda: torch.autocast("cpu"), lambda h: not torch.is_autocast_enabled("cpu")),
    "requires_grad": (torch.no_grad, lambda h: h.requires_grad),
}


@pytest.mark.parametrize("name", MODES)
def test_a_step_that_asks_about_a_mode_gets_the_true_answer(name):
    mode, asks = MODES[name]
    layer = Recurrent(Written(lambda s, x, h: plain(s, x, h).float() * (1 if asks(h) else 0.5)))
    before = assert_as_eager(layer)
    with mode():
        assert not torch.allclose(assert_as_eager(layer), before, atol=0.05)
    assert torch.equal(assert_as_eager(layer), before)


def test_equal_cells_share_a_kernel_and_a_dead_cell_leaves_nothing():
    cells = [stock_cell("gru"), stock_cell("gru")]
    first, second = (fused.fused_for(cell, X, cell.initial_state(4))[0] for cell in cells)
    assert first is not second and first.kernel is second.kernel
    number = id(cells.pop())
    assert number not in fused._records


@pytest.mark.parametrize("make", [lambda g: torch._neg_view(-g), torch._efficientzerotensor])
def test_a_gradient_whose_values_are_not_in_its_memory(make):
    seed = torch.randn(4, 6, 19)
    seed = make(seed.shape if make is torch._efficientzerotensor else seed)
    cell = stock_cell("lstm")
    got = torch.autograd.grad(Recurrent(cell, "fused")(X)[0], list(cell.parameters()), seed)
    dense = seed + torch.zeros(4, 6, 19)
    torch.testing.assert_close(
        got, torch.autograd.grad(Recurrent(cell, "eager")(X)[0], list(cell.parameters()), dense)
    )


def test_a_gradient_penalty_on_an_l1_loss():
    def penalty(layer):
        y, weights = layer(X)[0], list(layer.parameters())
        first = torch.autograd.grad(F.l1_loss(y, torch.zeros_like(y)), weights, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    cell = stock_cell("lstm")
    torch.testing.assert_close(penalty(Recurrent(cell, "fused")), penalty(Recurrent(cell, "eager")))


def test_a_part_of_the_state_that_the_loss_ignores_sends_no_nan():
    cell = Written(lambda s, x, h, size: (plain(s, x, h), (s.r(h) * s.r(h)).sqrt()), shapes=[(12,), (12,)])
    got, expected = (
        torch.autograd.grad(Recurrent(cell, engine)(X)[0].sum(), cell.u.weight)
        for engine in ("fused", "eager")
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("use_last", [False, True])
def test_what_autograd_gives_no_gradient_gets_none_and_not_zeros(use_last):
    def step(s, x, h, total):
        return torch.where(s.v(x) > 0, s.w(x), s.u(h)).tanh() * s.p.sign(), s.r(h)

    cell, found = Written(step, shapes=[(12,), (12,)]), []
    for engine in ("fused", "eager"):
        state = tuple(torch.rand(4, 12, requires_grad=True) for _ in range(2))
        y, last = Recurrent(cell, engine)(X, state)
        loss = y.sum() + last[1].sum() if use_last else y.sum()
        found.append(
            [g is None for g in torch.autograd.grad(loss, [*state, *cell.parameters()], allow_unused=True)]
        )
    assert found[0] == found[1] and sum(found[0]) == 4 - use_last


def test_torch_compile_runs_the_kernel_and_leaves_other_layers_alone():
    layer = Recurrent(stock_cell("lstm", 3, 21))
    y = torch.compile(layer, backend="eager")(X)[0]
    y.sum().backward()
    fresh = copy.deepcopy(layer)
    assert torch.equal(assert_as_eager(fresh), y)
    assert (layer.engine_used, fresh.engine_used) == ("fused", "fused")


def test_a_private_name_that_torch_has_dropped_leads_to_the_eager_loop(monkeypatch):
    older = types.SimpleNamespace(**{**vars(torch), "_C": types.SimpleNamespace()})
    monkeypatch.setattr(context, "torch", older)
    layer = Recurrent(stock_cell("lstm"))
    assert_as_eager(layer)
    assert layer.engine_used == "eager"
    with pytest.raises(LonglagError, match="cannot run fused"):
        Recurrent(layer.cell, "fused")(X)


def test_auto_takes_the_eager_loop_where_packing_the_weights_would_not_repay():
    layer = Recurrent(stock_cell("rnn", 3, 1024))
    for steps, engine in ((2, "eager"), (50, "fused")):
        layer(torch.randn(1, steps, 3))
        assert layer.engine_used == engine
