"""The stock cells over the weights of torch's recurrent layers.

Each class here inherits `step` from a stock cell and replaces only the constructor, which would draw weights.
"""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from longlag.cell import Cell, State, describe
from longlag.errors import LonglagError
from longlag.plugins.cells import gru_torch, lstm, rnn


def stock_cell(layer: nn.RNNBase, index: int = 0, reverse: bool = False) -> Cell:
    """The cell of one layer and direction of an `nn.LSTM`, `nn.GRU` or `nn.RNN`, over its own weights.

    Nothing is copied, so gradients reach `layer`. A weight that is computed, as by a parametrisation, is
    read once, now. A reverse cell is an ordinary cell, to be run over the flipped sequence.
    """
    if not isinstance(layer, nn.LSTM | nn.GRU | nn.RNN):
        raise LonglagError(f"Expected an nn.LSTM, nn.GRU or nn.RNN, got {describe(layer)}.")
    if not 0 <= index < layer.num_layers:
        raise LonglagError(f"Expected a layer from 0 to {layer.num_layers - 1}, got {index}.")
    if reverse and not layer.bidirectional:
        raise LonglagError(f"This {type(layer).__name__} is not bidirectional, so it has no reverse cell.")
    weights = layer.all_weights[index * (1 + layer.bidirectional) + reverse]
    return cell_over(layer.mode, weights).train(layer.training)


def cell_over(mode: str, weights: Sequence[Tensor]) -> "TorchCell":
    """The cell for a layer's `mode`, over one entry of its `all_weights`."""
    if mode == "LSTM":
        return (ProjectedLSTMCell if len(weights) % 2 else LSTMCell)(weights)
    if mode == "GRU":
        return GRUCell(weights)
    cell = RNNCell(weights)
    cell.nonlinearity = mode.removeprefix("RNN_").lower()
    return cell


class Affine(nn.Module):
    """`nn.Linear` over given tensors, which need not be parameters."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class TorchCell(Cell):
    """A cell whose weights come in torch's order: `w_ih`, `w_hh`, then any `b_ih`, `b_hh` and `w_hr`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        w_ih, w_hh = weights[:2]
        hidden_size = weights[-1].shape[1] if len(weights) % 2 else w_hh.shape[1]
        Cell.__init__(self, w_ih.shape[1], hidden_size)
        self.output_size = w_hh.shape[1]
        for name, (weight, bias) in _by_map(weights).items():
            self.add_module(name, Affine(cast(Tensor, weight), bias))

    def rebind(self, weights: Sequence[Tensor | None]) -> None:
        """Put other tensors of the same shapes in the place of weights that are not parameters."""
        for part, (weight, bias) in zip(self.children(), _by_map(weights).values(), strict=True):
            vars(part).update(weight=weight, bias=bias)

    def initial_state(self, batch_size: int) -> State:
        like = cast(Affine, self.recurrent).weight
        widths = (self.output_size, self.hidden_size)[: len(self.state_names)]
        return tuple(like.new_zeros(batch_size, width) for width in widths)


class RNNCell(TorchCell, rnn.RNN):
    nonlinearity: str


class GRUCell(TorchCell, gru_torch.TorchGRU):
    pass


class LSTMCell(TorchCell, lstm.LSTM):
    pass


class ProjectedLSTMCell(LSTMCell):
    """An LSTM with `proj_size`: h' = W_hr (o * tanh(c'))."""

    projection: Affine

    def step(self, x: Tensor, state: State) -> State:
        h, c = lstm.LSTM.step(self, x, state)
        return self.projection(h), c


def _by_map(weights: Sequence[Tensor | None]) -> dict[str, tuple[Tensor | None, Tensor | None]]:
    """The weight and bias of each linear map, under the name that the stock cells give it."""
    b_ih, b_hh = weights[2:4] if len(weights) >= 4 else (None, None)
    maps = {"input": (weights[0], b_ih), "recurrent": (weights[1], b_hh)}
    return maps | {"projection": (weights[-1], None)} if len(weights) % 2 else maps
