"""`LSTM`, `GRU` and `RNN` with torch's arguments, call and `state_dict`, run by longlag's engine."""

from longlag.models.torch_cells import stock_cell
from longlag.nn.layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "stock_cell"]
