"""Layers of any kind on top of each other: cells, attention, both directions, with or without blocks."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longlag.cell import State, describe
from longlag.errors import LonglagError
from longlag.models.bidirectional import Bidirectional
from longlag.models.block import Block
from longlag.models.layers import Lengths
from longlag.models.mixer import Mixer, without_padding


class CausalConvolution(nn.Module):
    """A convolution of each channel over time. Its state is the last `width - 1` inputs."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, width, groups=channels)
        self.kept = width - 1

    def forward(self, x: Tensor, past: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        x = F.pad(x, (0, 0, self.kept, 0)) if past is None else torch.cat([past, x], dim=1)
        y = self.conv(x.mT).mT
        if lengths is None:
            return y, x[:, y.shape[1] :]
        steps = lengths.to(x.device)[:, None] + torch.arange(self.kept, device=x.device)
        return y, x.take_along_dim(steps[..., None], dim=1)


class BlockLayer(nn.Module):
    """A block around `mixer`, a layer that gives `mixed_size` features. Its call is `Recurrent`'s.

    Its state is the mixer's, followed by the convolution's if there is one.
    """

    def __init__(self, block: Block, mixer: nn.Module, mixed_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.block, self.mixer, self.dropout = block, mixer, dropout
        self.conv = CausalConvolution(block.width, block.conv) if block.conv else None
        fits = mixed_size == block.width
        self.project = nn.Identity() if fits else nn.Linear(mixed_size, block.width, bias=False)

    def forward(
        self, x: Tensor, state: State | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        new: list[State] = []

        def mix(z: Tensor) -> Tensor:
            first, extra = state, []
            if self.conv is not None:
                first, past = (None, None) if state is None else (state[:-1], state[-1])
                z, past = self.conv(z, past, lengths)
                z, extra = F.silu(z), [past]
            y, last = self.mixer(z, first, lengths)
            new.append((*last, *extra))
            y = self.project(y)
            return F.dropout(y, self.dropout, self.training) if self.dropout else y

        y, name = self.block(x, mix), type(self.block).__name__
        if len(new) != 1:
            raise LonglagError(f"{name}.forward must call mix once, and called it {len(new)} times.")
        if not isinstance(y, Tensor) or y.shape != x.shape:
            raise LonglagError(f"{name}.forward must keep the shape {list(x.shape)}, got {describe(y)}.")
        return y, new[0]


class Network(nn.Module):
    """`first`, then `layers` with `dropout` between them, then `final`. Its call is `Stack`'s."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        dropout: float = 0.0,
        first: nn.Module | None = None,
        final: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.first = nn.Identity() if first is None else first
        self.layers = nn.ModuleList(layers)
        self.final = nn.Identity() if final is None else final
        self.dropout = dropout

    def forward(
        self, x: Tensor, state: Sequence[State | None] | None = None, lengths: Lengths = None
    ) -> tuple[Tensor, list[State]]:
        """Outputs, `[batch, time, features]`, which are zero on padding, and one state for each layer."""
        if state is None:
            state = [None] * len(self.layers)
        if not isinstance(state, tuple | list) or len(state) != len(self.layers):
            raise LonglagError(
                f"Expected a list of {len(self.layers)} states, one per layer, got {describe(state)}."
            )
        lengths = None if lengths is None else torch.as_tensor(lengths)
        # Under autocast the linear map would otherwise leave all skip connections in half precision.
        x, last = self.first(without_padding(x, lengths)).to(x.dtype), []
        for index, (layer, first) in enumerate(zip(self.layers, state, strict=True)):
            if index and self.dropout:
                x = F.dropout(x, self.dropout, self.training)
            x, new = layer(x, first, lengths)
            last.append(new)
        return without_padding(self.final(x), lengths), last

    def named_mixers(self) -> Iterator[tuple[str, nn.Module]]:
        """Each `Recurrent` or `Mixer`, named "0", "0_reverse", "1" and so on."""
        for index, layer in enumerate(self.layers):
            mixer = layer.mixer if isinstance(layer, BlockLayer) else layer
            if isinstance(mixer, Bidirectional):
                yield str(index), mixer.forwards
                yield f"{index}_reverse", mixer.reverse
            else:
                yield str(index), mixer

    @property
    def records_input(self) -> bool:
        """Whether the probe also measures the gradient at each layer's input, which every layer has."""
        return any(isinstance(module, BlockLayer | Mixer) for module in self.modules())
