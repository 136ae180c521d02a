import sys

import pytest
import torch
import torchrecurrent
from torch import nn

import longlag

CATALOGUE = [name for name in dir(torchrecurrent) if name.endswith("Cell")]


def adapted(target, input_size=3, **options):
    torch.manual_seed(0)
    return longlag.make_cell("module", input_size, 5, target=target, **options)


@pytest.mark.parametrize("name", CATALOGUE)
def test_each_torchrecurrent_cell_equals_its_own_layer(name):
    width = 5 if name == "IntersectionRNNCell" else 3
    delay = {"delay": 3} if name == "tauGRUCell" else {}
    cell = adapted(f"torchrecurrent.{name}", width, **delay)
    layer = getattr(torchrecurrent, name.removesuffix("Cell"))(width, 5, batch_first=True, **delay)
    layer.cells[0] = cell.module
    x = torch.randn(2, 7, width)
    model = longlag.Recurrent(cell, "eager")
    torch.testing.assert_close(model(x)[0], layer(x)[0])
    assert longlag.gradient_flow(model, x, lambda y: y.sum((1, 2))).whole_state().isfinite().all()


def test_the_catalogue_is_whole():
    assert len(CATALOGUE) == 41


class NeedsItsState(nn.Module):
    def __init__(self, input_size, hidden_size, rate=0.5):
        super().__init__()
        self.rate, self.input = rate, nn.Linear(input_size, hidden_size)

    def forward(self, x, state):
        a, b = state
        a = self.rate * a + self.input(x)
        return a, (a + b, a)


class StartsFromOne(NeedsItsState):
    def forward(self, x, state=None):
        return self.input(x) + (1 if state is None else state)


class LearnsItsStart(NeedsItsState):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.first = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x, state=None):
        return self.input(x) + (self.first if state is None else state)


@pytest.fixture
def here(monkeypatch):
    for kind in (NeedsItsState, StartsFromOne, LearnsItsStart):
        monkeypatch.setattr(nn, kind.__name__, kind, raising=False)


def test_a_module_without_a_default_state_gets_zeros_and_its_options(here):
    cell = adapted("torch.nn.NeedsItsState", options={"rate": 0.25})
    x = torch.randn(2, 2, 3)
    y, state = longlag.Recurrent(cell, "eager")(x)
    first, second = cell.module.input(x).unbind(1)
    torch.testing.assert_close(y[:, 1], 0.25 * first + second)
    assert len(state) == 2


def test_a_module_in_the_working_directory_is_found(tmp_path, monkeypatch):
    (tmp_path / "my_own_cells.py").write_text("from torch import nn\nclass Mine(nn.RNNCell): pass\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    assert type(adapted("my_own_cells.Mine").module).__name__ == "Mine"


def test_project_serves_a_module_that_needs_equal_sizes():
    with pytest.raises(longlag.LonglagError, match="project=true"):
        adapted("torchrecurrent.IntersectionRNNCell")
    cell = adapted("torchrecurrent.IntersectionRNNCell", project=True)
    assert longlag.Recurrent(cell, "eager")(torch.randn(2, 4, 3))[0].shape == (2, 4, 5)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("no_such_package.Cell", {}, "Cannot import"),
        ("torch.nn.NoCell", {}, "Cannot import"),
        ("math.hypot", {}, "subclass of torch.nn.Module"),
        ("torch.nn.Linear", {}, "not one step"),
        ("torch.nn.LSTM", {}, "whole layer"),
        ("torch.nn.GRUCell", {"bais": False}, "bais"),
        ("torch.nn.StartsFromOne", {}, "zero state"),
        ("torch.nn.LearnsItsStart", {}, "zero state"),
    ],
)
def test_what_is_no_cell_is_refused(here, target, options, message):
    with pytest.raises(longlag.LonglagError, match=message):
        adapted(target, options=options)
