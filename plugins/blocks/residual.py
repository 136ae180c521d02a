import math
from typing import Literal

import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn

from longlag import Block, Mix, register_block


class GatedMLP(nn.Module):
    """W_3 (silu(W_1 x) * W_2 x), about 8/3 times as wide inside (Shazeer 2020)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 8 * math.ceil(width / 3)
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Residual(Block):
    """The parts of a block with a skip connection around the cell, and another around a gated MLP."""

    def __init__(
        self,
        width: int,
        norm: Literal["rms", "layer", "none"] = "rms",
        conv: NonNegativeInt = 0,
        mlp: bool = True,
    ) -> None:
        super().__init__(width, conv)
        self.kind = {"rms": nn.RMSNorm, "layer": nn.LayerNorm, "none": nn.Identity}[norm]
        self.norm = self.new_norm()
        self.mlp = GatedMLP(width) if mlp else None
        self.mlp_norm = self.new_norm() if mlp else nn.Identity()

    def new_norm(self) -> nn.Module:
        return self.kind(self.width, eps=1e-5)


@register_block("prenorm")
class PreNorm(Residual):
    """x + cell(norm(x)), then x + mlp(norm(x)), and a norm after the top block: today's usual form."""

    def forward(self, x: Tensor, mix: Mix) -> Tensor:
        x = x + mix(self.norm(x))
        return x + self.mlp(self.mlp_norm(x)) if self.mlp else x

    def final(self) -> nn.Module:
        return self.new_norm()


@register_block("postnorm")
class PostNorm(Residual):
    """norm(x + cell(x)), then norm(x + mlp(x)), as in the first Transformer and in S4."""

    def forward(self, x: Tensor, mix: Mix) -> Tensor:
        x = self.norm(x + mix(x))
        return self.mlp_norm(x + self.mlp(x)) if self.mlp else x
