"""`longlag check` on sound cells, and on planted faults whose line is marked."""

import re

import pytest
import torch
from stock_cells import STOCK
from torch import nn

import longlag
from longlag import LonglagError, cli
from longlag.registry import cells

TEMPLATE = """\
import itertools, random
import torch
from torch import nn
from longlag import Cell, register_cell

CLOCK = itertools.count()

class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient

def helper(h):
    {helper}
    return h

@register_cell("planted")
class Planted(Cell):
    def __init__(self, input_size, hidden_size, rate: float = 0.5):
        super().__init__(input_size, hidden_size)
        self.input, self.norm, self.t = nn.Linear(input_size, hidden_size), nn.BatchNorm1d(hidden_size), 0
        {build}

    def initial_state(self, batch_size):
        {initial}

    def step(self, x, state):
        (h,) = state
        drive = self.input(x)
        {step}
        h = helper(h)
        h = torch.tanh(0.5 * h + drive)
        {end}

    def output(self, x, state):
        {output}
"""
SOUND = {
    "helper": "pass",
    "build": "pass",
    "initial": "return super().initial_state(batch_size)",
    "step": "h = nn.functional.dropout(h, 0.3, self.training)",
    "end": "return (h,)",
    "output": "return state[0]",
}
FAULTS = [
    ("building", "build", "self.extra = nn.Linear(hidden, 3)"),
    ("building", "build", "self.extra = [nn.Linear(3, 3)]"),
    ("building", "build", "self.extra = torch.ones(3, requires_grad=True)"),
    ("building", "build", "self.extra = 0.1 * nn.Parameter(torch.ones(3))"),
    ("building", "build", "self.register_buffer('extra', self.input.weight.T)"),
    ("shapes", "step", "drive = drive + self.input(h)"),
    ("shapes", "end", "return h"),
    ("shapes", "end", "return (h.squeeze(),)"),
    ("shapes", "output", "return state[0][:, 1:]"),
    ("shapes", "initial", "return (torch.zeros(batch_size, self.hidden_size),)"),
    ("shapes", "initial", "return (self.input.bias.new_zeros(1, self.hidden_size),)"),
    ("shapes", "step", "h = h @ torch.eye(self.hidden_size)"),
    ("arguments", "step", "h += drive"),
    ("determinism", "step", "drive = drive + torch.randn_like(drive)"),
    ("determinism", "step", "h = nn.functional.dropout(h, 0.3)"),
    ("determinism", "step", "drive = drive * (random.random() if self.training else 1)"),
    ("determinism", "step", "drive = drive / (1 + next(CLOCK))"),
    ("determinism", "initial", "return (self.input.bias.new_full((batch_size, 32), random.random()),)"),
    ("shapes", "initial", "return (torch.randn_like(self.input.bias)[None],)"),
    ("chunks", "step", "self.t += 1; drive = drive / self.t"),
    ("chunks", "step", "self.input.weight.data.mul_(0.9)"),
    ("samples", "step", "centre = drive.mean(0)\n        drive = drive - centre"),
    ("samples", "step", "drive = self.norm(drive)"),
    ("samples", "step", "drive = drive / len(x)"),
    ("samples", "helper", "h = h.softmax(0)"),
    ("gradients", "step", "h = h.detach()"),
    ("gradients", "step", "drive = drive * self.input.bias.data"),
    ("gradients", "helper", "h = Doubling.apply(h)"),
    ("gradients", "step", "drive = drive.log()"),
    ("gradients", "step", "drive = (drive - drive).sqrt() + drive"),
    ("gradients", "step", "h = h.detach() if self.training else h"),
    ("gradients", "end", "h *= 2; return (h,)"),
    ("gates", "step", "h = self.name_gate('f', drive.sigmoid(), retains='c') * h"),
]


@pytest.fixture
def plant(tmp_path, monkeypatch):
    cells.all()
    monkeypatch.setattr(cells, "_plugins", dict(cells._plugins))

    def write(**lines):
        (tmp_path / "cell.py").write_text(TEMPLATE.format(**SOUND | lines))
        return tmp_path / "cell.py"

    return write


@pytest.mark.parametrize(("check", "place", "code"), FAULTS, ids=[code for _, _, code in FAULTS])
def test_a_planted_fault_is_found_at_its_line(plant, capsys, check, place, code):
    file = plant(**{place: code})
    number = 1 + TEMPLATE[: TEMPLATE.index(f"{{{place}}}")].count("\n")
    assert cli.main(["check", str(file), "--eager"]) == 1
    message = capsys.readouterr().err
    assert f"Check {check!r} failed" in message
    assert f"{file}:{number}\n    {code.splitlines()[0]}" in message


def test_a_sound_file_passes_and_shows_its_profile(plant, capsys):
    file = plant(build="self.rate = rate", end="return (self.rate * state[0] + drive,)")
    assert cli.main(["check", str(file), "rate=0.1", "--eager"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["building", "ok"] in rows
    assert ["gradients", "ok"] in rows and ["decay_per_step", "-1,", "horizon"] in [row[:3] for row in rows]
    assert next(row for row in rows if row[:1] == ["h"])[-1] == "-1000.0"


@pytest.mark.parametrize("name", STOCK)
def test_each_stock_cell_passes(name):
    longlag.check_cell(name, hidden_size=6, fused=False)


class Tanh(longlag.Cell):
    def __init__(self, input_size, hidden_size, wrap=lambda linear: linear, dropout=0.0):
        super().__init__(input_size, hidden_size)
        self.input, self.dropout = wrap(nn.Linear(input_size, hidden_size)), nn.Dropout(dropout)
        self.drive = lambda x: self.input(x)

    def step(self, x, state):
        return (torch.tanh(self.dropout(state[0]) + self.drive(x)),)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_lambda_on_self_and_normalised_weights_are_no_faults(wrap):
    longlag.check_cell(Tanh, fused=False, wrap=wrap)


def test_a_cell_that_trains_eagerly_is_not_called_fused():
    def step(self, x, state):
        h = state[0] + self.input(x)
        return (h.sort(dim=1).values if self.training else h,)

    with pytest.raises(LonglagError, match="cannot run fused"):
        longlag.check_cell(type("Sorting", (Tanh,), {"step": step}), fused=True)


def test_a_surrogate_gradient_passes_with_its_line_named(plant, capsys):
    code = "h = (drive > 0).float() + drive.sigmoid() - drive.sigmoid().detach()"
    assert cli.main(["check", str(plant(step=code)), "--eager"]) == 0
    assert re.search(rf"surrogate gradient.*\n.*\n +{re.escape(code)}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("build", "wide"),
    [("pass", r"ok, [\d.]+x as fast as eager at width 256"), ("assert input_size == 3", "not timed")],
)
def test_a_cell_is_timed_at_two_widths(plant, capsys, monkeypatch, build, wide):
    run = longlag.Recurrent.forward
    monkeypatch.setattr(
        longlag.Recurrent,
        "forward",
        lambda layer, *given: run(longlag.Recurrent(layer.cell, "eager"), *given),
    )
    assert cli.main(["check", str(plant(build=build))]) == 0
    assert re.search(rf"fused +ok, .* at width 32 .*\n  fused, wide +{wide}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"state_names": "hidden"}, "tuple of distinct names"),
        ({"state_names": ("h", "h")}, "tuple of distinct names"),
        ({"step": lambda self, x, h, c: (h, c)}, r"(?s)must take \(self, x, state\).*lambda self, x, h, c"),
        ({"output": lambda self, x, state: state[0] @ torch.eye(32)}, "not in float64.*register_buffer"),
        ({"step": lambda self, x, state: (self.name_gate("f", x, "h").sum(1, True) + state[0],)}, "retain"),
    ],
)
def test_a_slip_gets_its_own_advice(members, message):
    with pytest.raises(LonglagError, match=message):
        longlag.check_cell(type("Slip", (Tanh,), members), fused=False)


def test_a_built_cell_is_refused():
    with pytest.raises(LonglagError, match="Pass the class, Tanh"):
        longlag.check_cell(Tanh(3, 4))


def test_an_authors_test_takes_a_class_and_raises():
    class Cut(longlag.Cell):
        def step(self, x, state):
            return (x[:, :1] + state[0].detach(),)

    with pytest.raises(LonglagError, match=r"(?s)'gradients' failed.*state\[0\].detach"):
        longlag.check_cell(Cut, fused=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lsmt"], "Did you mean 'lstm'"),
        (["missing.py"], "does not exist"),
        (["lstm", "chorno=5"], "Did you mean 'chrono'"),
        (["lstm", "chrono"], "NAME=VALUE"),
        (["lstm", "chrono=[1"], "YAML"),
        (["lstm", "--hidden-size", "0"], "at least 1"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, message):
    assert cli.main(["check", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_cell_that_cannot_be_fused_passes_unless_fusing_is_demanded():
    class Sorting(longlag.Cell):
        def step(self, x, state):
            return ((state[0] + x).sort(dim=1).values,)

    longlag.check_cell(Sorting, 3, 3)
    with pytest.raises(LonglagError, match="sort"):
        longlag.check_cell(Sorting, 3, 3, fused=True)


def test_a_fused_result_that_differs_is_a_fault(monkeypatch):
    forward = longlag.Recurrent.forward

    def skewed(layer, *arguments):
        y, state = forward(longlag.Recurrent(layer.cell, "eager"), *arguments)
        return (y + 0.1 * (y - y.detach()) if layer.engine == "fused" else y), state

    monkeypatch.setattr(longlag.Recurrent, "forward", skewed)
    with pytest.raises(LonglagError, match="differ in the gradient of x"):
        longlag.check_cell("rnn", hidden_size=4)
