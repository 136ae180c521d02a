"""Every way for a trace to go stale gives the eager loop's answer, or an error that says why."""

import copy
import pickle
import random
import types

import pytest
import torch
import torch.nn.functional as F
from engine_cells import ODD, Written, errors, stock_cell
from torch import nn
from torch.utils.checkpoint import checkpoint

from longlag import LonglagError, Recurrent

RATE = 0.3
X = torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0))


def plain(s, x, h):
    return torch.tanh(s.w(x) + s.u(h))


def same(layer, x=X):
    y = layer(x)[0]
    torch.testing.assert_close(y, Recurrent(layer.cell, "eager")(x)[0])
    return y.detach()


def _set_global(cell, monkeypatch):
    monkeypatch.setitem(globals(), "RATE", 0.7)


CHANGES = {
    "attribute": (lambda s: s.rate, lambda cell, _: setattr(cell, "rate", 0.7)),
    "list": (lambda s: s.rates[0], lambda cell, _: cell.rates.insert(0, 0.7)),
    "namespace": (lambda s: s.config.rate, lambda cell, _: setattr(cell.config, "rate", 0.7)),
    "class": (lambda s: s.shared, lambda _, patch: patch.setattr(Written, "shared", 0.7)),
    "global": (lambda s: RATE, _set_global),
    "mode": (lambda s: 0.3 if s.training else 0.7, lambda cell, _: cell.eval()),
    "buffer in place": (lambda s: s.buffer, lambda cell, _: cell.buffer.fill_(0.7)),
    "buffer replaced": (lambda s: s.buffer, lambda cell, _: setattr(cell, "buffer", torch.tensor(0.7))),
    "tensor": (lambda s: s.tensor, lambda cell, _: setattr(cell, "tensor", torch.tensor(0.7))),
    "parameter data": (lambda s: s.p, lambda cell, _: cell.p.data.mul_(2)),
    "parameter replaced": (lambda s: s.p, lambda cell, _: setattr(cell, "p", nn.Parameter(torch.ones(12)))),
    "submodule": (lambda s: s.act(s.p), lambda cell, _: setattr(cell, "act", nn.Sigmoid())),
    "its option": (lambda s: s.act(-s.p), lambda cell, _: setattr(cell.act, "negative_slope", 0.7)),
    "function": (lambda s: s.squash(s.p), lambda cell, _: setattr(cell, "squash", torch.sigmoid)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_tracing_is_followed(name, monkeypatch):
    read, change = CHANGES[name]
    monkeypatch.setattr(Written, "shared", 0.3, raising=False)
    cell = Written(
        lambda s, x, h: plain(s, x, h) * read(s),
        rate=0.3,
        rates=[0.3],
        config=types.SimpleNamespace(rate=0.3),
        tensor=torch.tensor(0.3),
        act=nn.LeakyReLU(0.3),
        squash=torch.tanh,
    )
    cell.register_buffer("buffer", torch.tensor(0.3))
    layer = Recurrent(cell, "fused")
    before = same(layer)
    change(cell, monkeypatch)
    assert not torch.allclose(same(layer), before)


def test_a_buffer_of_indices_may_change():
    layer = Recurrent(ODD["indexed"](), "fused")
    before = same(layer)
    layer.cell.order.copy_(layer.cell.order.flip(0))
    assert not torch.allclose(same(layer), before)


def test_freezing_tying_and_swapping_weights():
    cell = Written(lambda s, x, h: plain(s, x, h) + s.r(h).sin())
    layer = Recurrent(cell, "fused")

    def check():
        wanted = [p for p in cell.parameters() if p.requires_grad]
        got, expected = (
            torch.autograd.grad(m(X)[0].sum(), wanted, materialize_grads=True)
            for m in (layer, Recurrent(cell, "eager"))
        )
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)

    cell.u.requires_grad_(False)
    check()
    cell.u.requires_grad_(True)
    check()
    cell.r.weight = cell.u.weight
    check()
    nn.utils.parametrizations.weight_norm(cell.w)
    check()
    other = {name: torch.randn_like(p) / 4 for name, p in layer.named_parameters()}
    got, expected = (torch.func.functional_call(m, other, X)[0] for m in (layer, Recurrent(cell, "eager")))
    torch.testing.assert_close(got, expected)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def counts(s, x, h):
    s.count += 1
    return plain(s, x, h) / s.count


def records(s, x, h):
    s.history.append(h)
    return plain(s, x, h)


def hooks_a_tensor(s, x, h):
    h = plain(s, x, h)
    h.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return h


REFUSED = {
    "weight drop": (lambda s, x, h: F.linear(h, F.dropout(s.r.weight, 0.5)) + s.w(x), "whole matrix"),
    "python's random": (lambda s, x, h: plain(s, x, h) * (random.random() < 2), "random numbers"),
    "buffer update": (lambda s, x, h: plain(s, x, h) * s.buffer.add_(0.1), "in place"),
    "counter": (counts, "changes an attribute"),
    "history": (records, "changes an attribute"),
    "branch on data": (
        lambda s, x, h: plain(s, x, h) if (h.abs().amax(1) < 0.5)[0] else h / 2,
        "reads a tensor's value",
    ),
    "branch on the whole batch": (lambda s, x, h: plain(s, x, h) if h.max() < 0.5 else h / 2, "batch"),
    "branch on a weight": (lambda s, x, h: plain(s, x, h) * s.p[0].item(), "reads a tensor's value"),
    "list of values": (lambda s, x, h: plain(s, x, h) * s.p.tolist()[0], "tolist"),
    "batch mean": (lambda s, x, h: plain(s, x, h - h.mean(0)), "mixes the samples"),
    "batch roll": (lambda s, x, h: plain(s, x, h).roll(1, 0), "mixes the samples"),
    "first sample": (lambda s, x, h: plain(s, x, h) + h[:1], "mixes the samples"),
    "batch product": (lambda s, x, h: (h @ h.T) @ plain(s, x, h), "mixes the samples"),
    "batch norm": (
        lambda s, x, h: F.batch_norm(plain(s, x, h), None, None, training=True),
        "mixes the samples",
    ),
    "batch size": (lambda s, x, h: plain(s, x, h) / x.shape[0], "batch size"),
    "sample number": (
        lambda s, x, h: plain(s, x, h) + torch.arange(len(x))[:, None],
        "from sample to sample",
    ),
    "large batches": (lambda s, x, h: plain(s, x, h) * (0.9 if len(x) > 3 else 0.8), "batch size 4"),
    "own gradient": (lambda s, x, h: Spike.apply(s.w(x) + h), "autograd.Function"),
    "tensor hook": (hooks_a_tensor, "register_hook"),
    "unknown operation": (
        lambda s, x, h: plain(s, x, h).sort(1)[0],
        r"aten.sort(.|\n)*test_staleness.py, line \d+",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_traced_is_refused_or_runs_eagerly_and_leaves_no_mark(name, recwarn):
    step, reason = REFUSED[name]
    cell = type(f"Cell{list(REFUSED).index(name)}", (Written,), {})(step, count=0, history=[])
    cell.register_buffer("buffer", torch.tensor(1.0))
    twin, outputs = copy.deepcopy(cell), []
    with pytest.raises(LonglagError, match=reason):
        Recurrent(cell, "fused")(X)
    for layer in (Recurrent(cell), Recurrent(twin, "eager")):
        torch.manual_seed(0)
        random.seed(0)
        outputs.append([layer(X)[0], layer(X)[0], random.random(), len(layer.cell.history)])
        assert layer.engine_used == "eager"
    torch.testing.assert_close(*outputs, rtol=0, atol=0)
    assert len([w for w in recwarn if "eager loop" in str(w.message)]) == 1


@pytest.mark.filterwarnings("ignore:.*eager loop")
def test_a_hook_added_later_is_called():
    layer = Recurrent(Written(plain))
    layer(X)
    calls = []
    layer.cell.u.register_forward_hook(lambda *_: calls.append(1))
    layer(X)
    assert len(calls) == X.shape[1]


def both(function):
    torch.manual_seed(0)
    cell = stock_cell("lstm")
    got, expected = (function(Recurrent(copy.deepcopy(cell), engine)) for engine in ("fused", "eager"))
    assert max(errors([g.detach() for g in got], [e.detach() for e in expected])) < 1e-5


def test_two_forward_passes_before_a_backward_one():
    long = torch.randn(8, 300, 3)

    def gradients(layer):
        y, state = layer(long)
        loss = y.sum() + layer(long.flip(1), state)[0].square().sum() + layer(2 * long)[0].sum()
        return torch.autograd.grad(loss, list(layer.parameters()))

    both(gradients)


def test_retain_graph():
    def gradients(layer):
        y = layer(torch.randn(8, 300, 3))[0]
        y.sum().backward(retain_graph=True)
        layer(torch.randn(8, 300, 3))
        y.square().sum().backward()
        return [p.grad for p in layer.parameters()]

    both(lambda layer: (torch.manual_seed(1), gradients(layer))[1])


def test_create_graph():
    def gradients(layer):
        x = X.clone().requires_grad_()
        first = torch.autograd.grad(
            layer(x, lengths=[6, 2, 0, 5])[0].square().sum(), [x, *layer.parameters()], create_graph=True
        )
        return [*first, *torch.autograd.grad(sum(g.square().sum() for g in first), [x, *layer.parameters()])]

    both(gradients)


def test_batched_gradients_and_activation_checkpointing():
    both(lambda layer: [torch.autograd.functional.jacobian(lambda x: layer(x)[0][:, -1], X, vectorize=True)])
    x = torch.randn(11, 4, 3)
    both(
        lambda layer: torch.autograd.grad(
            checkpoint(layer, x, use_reentrant=False)[0].sum(), list(layer.parameters())
        )
    )


def test_a_weight_changed_between_forward_and_backward_is_an_error_as_in_torch():
    layer = Recurrent(stock_cell("lstm"), "fused")
    y = layer(X)[0]
    with torch.no_grad():
        layer.cell.recurrent.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_autocast_computes_in_float32():
    layer = Recurrent(stock_cell("lstm"), "fused")
    x = X.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)[0]
    assert torch.equal(y, layer(x.float())[0])


@pytest.mark.filterwarnings("ignore:.*eager loop")
def test_half_precision_and_function_transforms_take_the_eager_loop():
    layer = Recurrent(stock_cell("lstm"))
    x = X.clone().requires_grad_()
    expected = torch.autograd.grad(layer(x)[0].sum(), x)[0]
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x)[0].sum())(X), expected)
    assert same(layer.bfloat16(), X.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(LonglagError, match="bfloat16"):
        Recurrent(layer.cell, "fused")(X.bfloat16())


def test_first_use_draws_nothing_calls_no_hook_and_works_in_inference_mode():
    layer, calls = Recurrent(Written(plain, fresh=object()), "fused"), []
    layer.cell.u.weight.register_hook(calls.append)
    before = torch.get_rng_state()
    with torch.inference_mode():
        layer(X)
    assert torch.equal(before, torch.get_rng_state())
    assert not calls and all(p.grad is None for p in layer.parameters())


def test_a_used_layer_can_be_copied_and_pickled():
    layer = Recurrent(stock_cell("lstm"), "fused")
    y = layer(X)[0]
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(X)[0], y)
