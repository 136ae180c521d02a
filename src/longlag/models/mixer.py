"""The contract of a layer that takes whole sequences and has no state, such as attention."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from longlag.cell import State, describe
from longlag.errors import LonglagError


class Mixer(nn.Module, ABC):
    """A baseline to put in a cell's place. It is registered, selected and given options as a cell is."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.output_size = self.hidden_size = hidden_size

    @abstractmethod
    def mix(self, x: Tensor) -> Tensor:
        """`[batch, time, output_size]` from `[batch, time, input_size]`. No step may see a later one."""

    def state_size(self, length: int) -> int:
        """How many numbers it would have to keep of one sequence of `length` steps, to go on from there."""
        return length * self.input_size

    def forward(
        self, x: Tensor, state: State | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """The same call as `Recurrent`'s. The state that it returns is empty."""
        if state is not None:
            raise LonglagError(
                f"{type(self).__name__} has no state, so it cannot go on from an earlier call."
            )
        y = self.mix(without_padding(x, lengths))
        shape = [*x.shape[:2], self.output_size]
        if not isinstance(y, Tensor) or list(y.shape) != shape:
            raise LonglagError(f"{type(self).__name__}.mix must return the shape {shape}, got {describe(y)}.")
        return without_padding(y, lengths), ()


def without_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`x`, `[batch, time, features]`, with zeros from each sample's length on, even where it held NaN."""
    if lengths is None:
        return x
    live = torch.arange(x.shape[1], device=x.device) < torch.as_tensor(lengths, device=x.device)[:, None]
    return torch.where(live[..., None], x, 0)
