import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from longlag import Mixer, register_cell


@register_cell("attention")
class Attention(Mixer):
    """Causal softmax attention, as a baseline (Vaswani et al. 2017). It sees every earlier step directly.

    q, k, v = W x     y_t = W_o sum over s <= t of softmax_s(q_t . k_s / sqrt(K)) v_s

    With `rotary`, q and k are turned by angles that grow with the position (Su et al. 2021).
    """

    def __init__(
        self, input_size: int, hidden_size: int, heads: PositiveInt = 4, rotary: bool = True
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.heads, self.K, self.rotary = heads, 2 * math.ceil(hidden_size / heads / 2), rotary
        self.qkv = nn.Linear(input_size, 3 * heads * self.K, bias=False)
        self.out = nn.Linear(heads * self.K, hidden_size, bias=False)

    def mix(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2))
        if self.rotary:
            q, k = turned(q), turned(k)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    def state_size(self, length: int) -> int:
        return 2 * length * self.heads * self.K


def turned(x: Tensor) -> Tensor:
    """`x`, `[..., time, K]`, with features i and i + K/2 rotated by the angle t / 10000^(2i/K)."""
    a, b = x.chunk(2, dim=-1)
    t, i = (torch.arange(n, dtype=torch.float64, device=x.device) for n in a.shape[-2:])
    angle = torch.outer(t, 10_000 ** (-i / len(i)))
    cos, sin = angle.cos().to(x), angle.sin().to(x)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
