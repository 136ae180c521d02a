"""The Triton back end on a real GPU. `scripts/check_gpu` runs these with the other checks that need one."""

import copy
import subprocess
import sys

import pytest
import torch
from engine_cells import (
    CATALOGUE,
    MATRIX_CELLS,
    ODD,
    STOCK,
    arguments,
    assert_agrees,
    catalogue_cell,
    errors,
    results,
    stock_cell,
)

import longlag
from longlag import Recurrent

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")


def check(cell, batch, time, floor=5e-6):
    assert_agrees(cell, *arguments(cell, batch, time), device="cuda", floor=floor)


@pytest.mark.parametrize("name", [*STOCK, *ODD, *CATALOGUE])
def test_a_narrow_cell_agrees(name):
    check(ODD[name]() if name in ODD else stock_cell(name) if name in STOCK else catalogue_cell(name), 7, 11)


@pytest.mark.parametrize("name", [name for name in STOCK if name not in MATRIX_CELLS])
def test_a_wide_cell_agrees_in_full_float32(name):
    check(stock_cell(name, 21, 301), 37, 9)


@pytest.mark.parametrize("head", [28, 64])
@pytest.mark.parametrize("name", MATRIX_CELLS)
def test_a_matrix_state_agrees_and_repeats(name, head):
    cell = MATRIX_CELLS[name](head)
    check(cell, 5, 37)
    call = arguments(cell, 5, 37)
    assert all(map(torch.equal, *(results(cell, "fused", *call, device="cuda") for _ in range(2))))


@pytest.mark.parametrize(
    ("name", "width", "batch"),
    [
        ("lstm", 97, 5),
        ("lstm", 389, 23),
        ("gru", 256, 300),
        ("rnn", 512, 129),
        ("lstm_layernorm", 200, 1),
    ],
)
def test_tf32_agrees_to_its_own_precision_and_repeats(name, width, batch, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    cell = stock_cell(name, 10, width)
    check(cell, batch, 8, floor=2e-2 if "norm" in name else 2e-3)
    call = arguments(cell, batch, 60)
    assert all(map(torch.equal, *(results(cell, "fused", *call, device="cuda") for _ in range(2))))


@pytest.mark.parametrize(
    ("name", "inputs", "width"),
    [("lstm", 3, 19), ("lstm_layernorm", 21, 47), ("gru", 3, 201), ("mlstm", 5, 56)],
)
def test_odd_sizes(name, inputs, width, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    check(stock_cell(name, inputs, width), 19, 4, floor=1e-2)


def test_what_does_not_fit_takes_the_eager_loop():
    layer = Recurrent(stock_cell("lstm", 10, 3000)).cuda()
    with pytest.warns(UserWarning, match="does not fit"):
        layer(torch.randn(3, 4, 10, device="cuda"))
    assert layer.engine_used == "eager"


@pytest.mark.parametrize("width", [40, 260])
def test_a_stack_equals_torchs_layer_with_and_without_gradients(width):
    theirs = torch.nn.GRU(3, width, num_layers=2, batch_first=True)
    moved = copy.deepcopy(theirs).cuda()
    ours = longlag.Stack(longlag.Recurrent(longlag.nn.stock_cell(moved, k), "fused") for k in range(2))
    x, d_y = torch.randn(5, 50, 3), torch.randn(5, 50, width)
    y = theirs.double()(x.double())[0]
    expected = [y.detach(), *torch.autograd.grad(y, [theirs.weight_hh_l0, theirs.weight_ih_l1], d_y.double())]
    y = ours(x.cuda())[0]
    got = [
        y.detach(),
        *torch.autograd.grad(y, [ours[0].cell.recurrent.weight, ours[1].cell.input.weight], d_y.cuda()),
    ]
    assert max(errors([tensor.cpu() for tensor in got], expected)) < 5e-6
    with torch.no_grad():
        assert torch.equal(ours(x.cuda())[0], y)


@pytest.mark.parametrize("width", [19, 301])
def test_nan_reaches_its_own_sample_only_and_nothing_waits_for_the_host(width):
    layer, x = Recurrent(stock_cell("lstm", 21, width), "fused").cuda(), torch.randn(5, 6, 21, device="cuda")
    x[2, 3] = torch.nan
    layer(x, lengths=[6, 5, 6, 1, 0])[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = layer(x, lengths=torch.tensor([6, 5, 6, 1, 0]))[0]
        y.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isnan().all(2).nonzero().tolist() == [[2, 3], [2, 4], [2, 5]]
    assert y.isnan().sum() == 3 * width


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("width", [19, 301])
def test_an_infinite_input_saturates_the_gates(width, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", precision)
    cell, x = stock_cell("gru_torch", 3, width).cuda(), torch.randn(5, 6, 3, device="cuda")
    x[1, :, 0], x[2, 3, 1] = torch.inf, -torch.inf
    fused, eager = (Recurrent(cell, engine)(x)[0] for engine in ("fused", "eager"))
    torch.testing.assert_close(fused, eager, rtol=0, atol=2e-3)


def test_a_kernel_that_ends_cuda_is_named_as_the_cause():
    code = """import torch, longlag
from longlag.engine.gpu.card import Card
# An index out of range fails an assertion on the card, which ends CUDA for this process alone.
Card.launch = lambda *_: torch.zeros(1).cuda()[torch.tensor([5]).cuda()]
longlag.Recurrent(longlag.make_cell("rnn", 3, 8)).cuda()(torch.randn(2, 5, 3).cuda())"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "LonglagError" in result.stderr and "engine=eager" in result.stderr


def test_jobs_and_streams_that_share_the_card_all_finish():
    code = """import time, torch, longlag
layer = longlag.Recurrent(longlag.make_cell("lstm", 10, 512), "fused").cuda()
x = torch.randn(64, 200, 10).cuda()
first = layer(x)[0]
first.sum().backward()
torch.cuda.synchronize()
streams, end = [torch.cuda.Stream() for _ in range(3)], time.time() + 5
while time.time() < end:
    outputs = []
    for stream in streams:
        with torch.cuda.stream(stream):
            outputs.append(layer(x)[0])
            torch.autograd.grad(outputs[-1].sum(), list(layer.parameters()))
    torch.cuda.synchronize()
    assert all(torch.equal(y, first) for y in outputs)"""
    jobs = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    try:
        assert [job.wait(300) for job in jobs] == [0, 0, 0]
    finally:
        for job in jobs:
            job.kill()
