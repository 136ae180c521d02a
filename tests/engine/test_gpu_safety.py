"""What keeps a kernel off a card that it would harm, and the faults that the emulator must notice."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("triton")

import torch
from engine_cells import MATRIX_CELLS, arguments, assert_agrees, stock_cell
from ptx_emulator import Fault
from simulated_cards import Emulated, running_on

from longlag import LonglagError, Recurrent
from longlag.engine.gpu import build, faults
from longlag.engine.gpu.card import Card, load
from longlag.engine.gpu.rows.launcher import check_one_element_a_thread
from longlag.engine.gpu.rows.narrow import Narrow
from longlag.engine.gpu.rows.wide.tiling import Tiles
from longlag.engine.gpu.source import HEADER
from longlag.engine.graph import Unsupported

CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def card_with(major, minor, hip=None):
    properties = SimpleNamespace(name="A card", major=major, minor=minor, multi_processor_count=40)
    with (
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: properties),
        mock.patch.object(torch.version, "hip", hip),
    ):
        return build.card_of(CUDA)


def test_a_card_is_judged_before_anything_is_compiled():
    assert card_with(7, 5) == Card(75, 40)
    # An AMD card reports a capability too: this is an MI250's.
    with pytest.raises(Unsupported, match="ROCm"):
        card_with(9, 0, hip="6.4")
    for major, minor in ((7, 0), (13, 0)):
        with pytest.raises(Unsupported, match=f"A card is sm_{major}{minor}"):
            card_with(major, minor)


@pytest.mark.parametrize(("width", "batch"), [(19, 3), (330, 2)])
def test_sm_75_runs_kernels_without_tensor_cores_and_prints_nothing(width, batch, capfd):
    cell = stock_cell("rnn", 3, width)
    with running_on(Emulated(75, 40), "tf32"):
        assert_agrees(cell, *arguments(cell, batch, 2))
    assert capfd.readouterr() == ("", "")


def test_a_fault_that_ends_cuda_is_named_and_is_no_reason_for_the_eager_loop():
    lost = RuntimeError("CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be")
    with (
        mock.patch.object(torch.cuda, "synchronize", side_effect=[None, lost]),
        pytest.raises(
            LonglagError, match=r"kernel for LSTM: .*illegal memory access.*engine=eager"
        ) as caught,
        faults.watching(CUDA, "LSTM"),
    ):
        pass
    assert not isinstance(caught.value, Unsupported)


def test_an_earlier_fault_is_not_laid_to_the_kernel():
    with (
        mock.patch.object(torch.cuda, "synchronize", side_effect=RuntimeError("device-side assert")),
        pytest.raises(RuntimeError, match=r"^device-side assert"),
        faults.watching(CUDA, "LSTM"),
    ):
        pass


@pytest.mark.parametrize(("size", "fits"), [(64, True), (128, False), (32, False)])
def test_a_kernel_without_one_element_a_thread_is_refused(size, fits):
    source = "\n".join(
        [*HEADER, "@triton.jit", "def fill(x):", f"    tl.store(x + tl.arange(0, {size}), 1.0)"]
    )
    compiled = Card(90, 132).compile(load(source)["fill"], {}, 2, fp_fusion=True)
    if fits:
        check_one_element_a_thread(compiled, 2)
    else:
        with pytest.raises(Unsupported, match="one element"):
            check_one_element_a_thread(compiled, 2)


def test_rounding_does_not_follow_tritons_default(monkeypatch):
    source = "\n".join(
        [*HEADER, "@triton.jit", "def f(x):", "    tl.store(x, tl.load(x) * tl.load(x + 1) + 1.0)"]
    )
    for default, wanted in (("0", True), ("1", False)):
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", default)
        assert ("fma.rn" in Card(90, 132).compile(load(source)["f"], {}, 1, wanted).asm["ptx"]) == wanted


def without_barrier(number):
    """An edit that takes one barrier out of a kernel, if it has that many."""

    def edit(ptx):
        barriers = list(re.finditer(r"bar\.sync\s+0;", ptx))
        return ptx[: barriers[number].start()] + ptx[barriers[number].end() :] if barriers[number:] else ptx

    return edit


def run_edited(edit, cell, layout=None):
    with running_on(Emulated(edit=edit), layout=layout):
        assert_agrees(cell, *arguments(cell, 2, 3, padded=False))


@pytest.mark.parametrize(("layout", "barrier"), [(Narrow(4), 0), (Narrow(4), 1), (Tiles(8, 2, "ieee"), 0)])
def test_the_emulator_notices_a_removed_barrier(layout, barrier):
    run_edited(str, stock_cell("rnn"), layout)
    with pytest.raises(Fault, match=r"a race in shared memory: .* no barrier between"):
        run_edited(without_barrier(barrier), stock_cell("rnn"), layout)


def test_the_emulator_notices_a_removed_barrier_around_global_memory():
    def edit(ptx):
        return re.sub(r"bar\.sync\s+0;", "", ptx) if "backward" in ptx and ".shared." not in ptx else ptx

    with pytest.raises(Fault, match="a race in global memory"):
        run_edited(edit, MATRIX_CELLS["mlstm"](4))


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"@%p\d+ st\.global", "st.global", "out of bounds of global|a race in global"),
        (r"@%p\d+ ld\.global\.b32", "ld.global.b32", "out of bounds of global"),
        (r"room\[\d+\]", "room[16]", "out of bounds of shared"),
        (r"(ld\.shared\.v4.*)\]", r"\1+4]", "misaligned"),
        (r"@%p\d+ st\.shared.*", "", "nothing wrote"),
        (r"bar\.sync", "setp.eq.u32 %first, %tid.x, 0; @%first bar.sync", "only some of 128 threads"),
    ],
)
def test_the_emulator_notices_a_bad_access(pattern, replacement, fault):
    with pytest.raises(Fault, match=fault):
        run_edited(lambda ptx: re.sub(pattern, replacement, ptx), stock_cell("rnn"), Narrow(4))


def test_a_kernel_that_is_wrong_on_its_card_gives_way_to_the_eager_loop():
    layer, x = Recurrent(stock_cell("rnn"), "fused"), torch.randn(2, 3, 3)
    with running_on(Emulated(), layout=Narrow(4), guarded=True):
        layer(x)
    with (
        running_on(
            Emulated(edit=lambda ptx: ptx.replace("add.f32", "sub.f32")), layout=Narrow(4), guarded=True
        ),
        pytest.raises(Unsupported, match="disagree"),
    ):
        Recurrent(stock_cell("rnn"), "fused")(x)
