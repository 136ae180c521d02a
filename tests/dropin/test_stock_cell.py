"""The stock cells over the weights of torch's layers."""

import pytest
import torch
from torch import nn

from longlag import LonglagError, Recurrent
from longlag.nn import stock_cell


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {}), ("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"})],
)
def test_the_cells_compute_the_layer_with_its_own_parameters(kind, options, bias):
    layer = getattr(nn, kind)(3, 5, 2, bias=bias, batch_first=True, bidirectional=True, **options).double()
    y = x = torch.randn(4, 6, 3, dtype=torch.float64)
    stream = torch.get_rng_state()
    for index in range(2):
        ahead, back = (Recurrent(stock_cell(layer, index, reverse), "eager") for reverse in (False, True))
        y = torch.cat([ahead(y)[0], back(y.flip(1))[0].flip(1)], -1)
    assert torch.equal(stream, torch.get_rng_state())
    expected, d_y, weights = layer(x)[0], torch.randn_like(y), list(layer.parameters())
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, weights, d_y) for out in (y, expected)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.GRUCell(2, 3),), "got GRUCell"),
        ((nn.GRU(2, 3), 1), "0 to 0"),
        ((nn.GRU(2, 3), 0, True), "reverse"),
    ],
)
def test_a_cell_that_the_layer_lacks_is_refused(arguments, message):
    with pytest.raises(LonglagError, match=message):
        stock_cell(*arguments)
