"""A layer that reads each sequence in both directions."""

import torch
from torch import Tensor, nn

from longlag.cell import State
from longlag.errors import LonglagError


class Bidirectional(nn.Module):
    """Two layers side by side, of which `reverse` starts at each sample's last step. Outputs are joined.

    With `summary`, for the top layer, the reverse outputs stay in the order in which they were computed.
    A sample's last step then holds the final output of both directions, each having read all of it.
    """

    def __init__(self, forwards: nn.Module, reverse: nn.Module, summary: bool = False) -> None:
        super().__init__()
        self.forwards, self.reverse, self.summary = forwards, reverse, summary

    def forward(
        self, x: Tensor, state: State | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """The same call as `Recurrent`'s. The state that it returns is empty."""
        if state is not None:
            raise LonglagError("A bidirectional layer cannot go on from an earlier call.")
        y, _ = self.forwards(x, None, lengths)
        backwards, _ = self.reverse(reverse(x, lengths), None, lengths)
        return torch.cat([y, backwards if self.summary else reverse(backwards, lengths)], dim=2), ()


def reverse(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`x`, `[batch, time, ...]`, with each sample's steps in reverse order. Padding stays at the end."""
    if lengths is None:
        return x.flip(1)
    steps = torch.arange(x.shape[1], device=x.device)
    ends = torch.as_tensor(lengths, device=x.device)[:, None]
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x[rows, torch.where(steps < ends, ends - 1 - steps, steps)]
