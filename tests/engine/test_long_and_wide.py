"""Very long sequences, whose steps are taken again, and wide layers, whose columns are shared out."""

import pytest
import torch
from engine_cells import arguments, assert_agrees, errors, results, stock_cell

from longlag import Recurrent
from longlag.engine import segments


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "_MOST_BYTES", 0)
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", 0)
    monkeypatch.setattr(segments, "_SHORTEST", 7)


@pytest.mark.parametrize("name", ["lstm", "gated_deltanet"])
def test_segments_give_the_same_outputs_and_gradients(name, request):
    torch.manual_seed(0)
    cell = stock_cell(name)
    call = arguments(cell, 5, 40)
    whole = results(cell, "fused", *call)
    request.getfixturevalue("short_segments")
    cut = results(cell, "fused", *call)
    assert torch.equal(cut[0], whole[0]) and max(errors(cut, whole)) < 2e-6
    assert_agrees(cell, *call)


def test_a_long_sequence_keeps_little_more_than_its_input():
    layer, x, sizes = Recurrent(stock_cell("lstm", 2, 24), "fused"), torch.randn(4, 60_000, 2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        layer(x)
    assert sum(sizes) < 2.1 * x.numel()


@pytest.mark.parametrize("batch", [1, 3, 7])
def test_threads_that_share_out_columns_change_no_bit_even_without_cores(batch, monkeypatch):
    torch.manual_seed(0)
    cell = stock_cell("lstm", 7, 301)
    call, found = arguments(cell, batch, 9), []
    for threads in (1, 2, 9):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(results(cell, "fused", *call))
    assert all(all(map(torch.equal, found[0], other)) for other in found[1:])
    assert_agrees(cell, *call)
