"""The contract of a block: what stands around a cell in each layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn

Mix = Callable[[Tensor], Tensor]


class Block(nn.Module, ABC):
    """Norms, skip connections and the like around a cell, on `[batch, time, width]`.

    A block never sees the state or the lengths: `mix` takes care of both. With `conv`, `mix` first applies
    a causal convolution of each channel over so many steps, and a SiLU.
    """

    def __init__(self, width: int, conv: int = 0) -> None:
        super().__init__()
        self.width, self.conv = width, conv

    @abstractmethod
    def forward(self, x: Tensor, mix: Mix) -> Tensor:
        """The block's output. It calls `mix` once, which runs the cell over time and keeps the shape."""

    def final(self) -> nn.Module:
        """A new module to follow the top block, such as a last norm."""
        return nn.Identity()
