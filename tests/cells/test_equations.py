"""Each stock cell against its equations, written again in NumPy and float64."""

import numpy as np
import pytest
import torch
from scipy.special import expit as sigmoid

import longlag
from longlag.registry import cells

INPUT, HIDDEN = 3, 5


def affine(w, x, h, gates):
    """W [h, x] + b of each gate."""
    matrix = np.concatenate([w["recurrent.weight"], w["input.weight"]], axis=1)
    return np.split(matrix @ np.concatenate([h, x]) + w["input.bias"], gates)


def rnn(w, x, h):
    h = np.tanh(affine(w, x, h, 1)[0])
    return h, (h,)


def lstm(w, x, h, c):
    i, f, g, o = affine(w, x, h, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    return h, (h, c)


def gru(w, x, h):
    (w_r, w_z, w_h), (b_r, b_z, b_h) = np.split(w["input.weight"], 3), np.split(w["input.bias"], 3)
    u_r, u_z = np.split(w["recurrent.weight"], 2)
    r, z = sigmoid(u_r @ h + w_r @ x + b_r), sigmoid(u_z @ h + w_z @ x + b_z)
    h = (1 - z) * h + z * np.tanh(w["candidate.weight"] @ (r * h) + w_h @ x + b_h)
    return h, (h,)


def gru_torch(w, x, h):
    a = np.split(w["input.weight"] @ x + w["input.bias"], 3)
    b = np.split(w["recurrent.weight"] @ h + w["recurrent.bias"], 3)
    r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
    h = (1 - z) * np.tanh(a[2] + r * b[2]) + z * h
    return h, (h,)


def lstm_1997(w, x, h, c):
    i, g, o = affine(w, x, h, 3)
    c = c + sigmoid(i) * 2 * np.tanh(g / 2)
    h = sigmoid(o) * np.tanh(c / 2)
    return h, (h, c)


def lstm_peephole(w, x, h, c):
    (i, f, g, o), p = affine(w, x, h, 4), w["peephole"]
    c = sigmoid(f + p[1] * c) * c + sigmoid(i + p[0] * c) * np.tanh(g)
    h = sigmoid(o + p[2] * c) * np.tanh(c)
    return h, (h, c)


def lstm_layernorm(w, x, h, c):
    def norm(v, name):
        return (v - v.mean()) / np.sqrt(v.var() + 1e-5) * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    total = norm(w["input.weight"] @ x, "input_norm") + norm(w["recurrent.weight"] @ h, "recurrent_norm")
    i, f, g, o = np.split(total, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(norm(c, "cell_norm"))
    return h, (h, c)


def janet(w, x, h):
    s, g = affine(w, x, h, 2)
    h = sigmoid(s) * h + (1 - sigmoid(s - 0.7)) * np.tanh(g)
    return h, (h,)


def indrnn(w, x, h):
    h = np.maximum(w["input.weight"] @ x + w["u"] * h + w["input.bias"], 0)
    return h, (h,)


def cornn(w, x, y, z):
    drive = w["position.weight"] @ y + w["velocity.weight"] @ z + w["input.weight"] @ x + w["input.bias"]
    z = z + 0.3 * np.tanh(drive) - 0.3 * 2.0 * y - 0.3 * 0.5 * z
    y = y + 0.3 * z
    return y, (y, z)


def lem(w, x, y, z):
    v, u = np.split(w["input.weight"] @ x + w["input.bias"], 4), np.split(w["recurrent.weight"] @ y, 3)
    fast, slow = 0.6 * sigmoid(v[0] + u[0]), 0.6 * sigmoid(v[1] + u[1])
    z = z + fast * (np.tanh(v[2] + u[2]) - z)
    y = y + slow * (np.tanh(v[3] + w["coupling.weight"] @ z) - y)
    return y, (y, z)


def mingru(w, x, h):
    z, candidate = np.split(w["input.weight"] @ x + w["input.bias"], 2)
    h = h + sigmoid(z) * (candidate - h)
    return h, (h,)


def lru(w, x, re, im):
    b, c = (w[name][0].T + 1j * w[name][1].T for name in "bc")
    s = np.exp(-np.exp(w["nu"]) + 1j * np.exp(w["theta"])) * (re + 1j * im) + np.exp(w["gamma"]) * (b @ x)
    return (c @ s).real + w["d"].T @ x, (s.real, s.imag)


def slstm(w, x, h, c, n, m):
    """Without the stabiliser, which must not change the output."""
    i, f, z, o = affine(w, x, h, 4)
    c, n = sigmoid(f) * c + np.exp(i) * np.tanh(z), sigmoid(f) * n + np.exp(i)
    h = sigmoid(o) * c / n
    return h, (h, c, n, m)


EQUATIONS = [rnn, lstm, gru, gru_torch, lstm_1997, lstm_peephole, lstm_layernorm, janet, indrnn, cornn, lem]
EQUATIONS += [mingru, lru, slstm]
# These are in test_published.py.
PUBLISHED = {"deltanet", "gated_deltanet", "deltaproduct", "gla", "mamba", "mamba2", "mlstm", "rglru", "lmu"}
PUBLISHED |= {"exprnn", "attention"}
OPTIONS = {
    "janet": {"beta": 0.7},
    "cornn": {"dt": 0.3, "gamma": 2.0, "epsilon": 0.5},
    "lem": {"dt": 0.6},
}


@pytest.mark.parametrize("equations", EQUATIONS, ids=lambda equations: equations.__name__)
def test_a_cell_computes_its_equations(equations):
    torch.manual_seed(0)
    name = equations.__name__
    cell = longlag.make_cell(name, INPUT, HIDDEN, **OPTIONS.get(name, {})).double().requires_grad_(False)
    for parameter in cell.parameters():
        parameter.normal_(0, 0.6)
    weights = {key: value.numpy() for key, value in cell.named_parameters()}
    x = torch.randn(2, 9, INPUT, dtype=torch.float64)
    y, last = longlag.Recurrent(cell, "eager")(x)
    for b, sample in enumerate(x.numpy()):
        state = [np.zeros(HIDDEN) for _ in cell.state_names]
        for t, x_t in enumerate(sample):
            expected, state = equations(weights, x_t, *state)
            np.testing.assert_allclose(y[b, t], expected, rtol=1e-10, atol=1e-12)
        if name != "slstm":
            np.testing.assert_allclose([part[b] for part in last], state, rtol=1e-10, atol=1e-12)


def test_every_stock_cell_has_its_equations_here():
    stock = {
        name for name, plugin in cells.all().items() if plugin.cls.__module__.startswith("longlag.plugins")
    }
    assert stock == {equations.__name__ for equations in EQUATIONS} | PUBLISHED | {"module"}


@pytest.mark.parametrize("scale", [-300.0, 300.0])
def test_slstm_stays_finite_at_any_input_gate(scale):
    cell = longlag.make_cell("slstm", INPUT, HIDDEN)
    cell.input.bias.detach()[:HIDDEN] = scale
    y, _ = longlag.Recurrent(cell, "eager")(torch.randn(2, 20, INPUT))
    assert 0 < y.abs().max() <= 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {}), ("GRU", {}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("LSTM", {"bias": False})],
)
def test_core_cells_equal_torch_layers_forward_and_backward(kind, options):
    torch.manual_seed(0)
    layer = getattr(torch.nn, kind)(INPUT, HIDDEN, 2, batch_first=True, **options).double()
    model = longlag.Stack(longlag.Recurrent(longlag.nn.stock_cell(layer, k), "eager") for k in range(2))
    x = torch.randn(4, 11, INPUT, dtype=torch.float64, requires_grad=True)
    seed = torch.randn(4, 11, HIDDEN, dtype=torch.float64)
    expected, found = layer(x)[0], model(x)[0]
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(
        torch.autograd.grad(found, [x, model[0].cell.recurrent.weight, model[1].cell.input.weight], seed),
        torch.autograd.grad(expected, [x, layer.weight_hh_l0, layer.weight_ih_l1], seed),
        rtol=1e-10,
        atol=1e-12,
    )
