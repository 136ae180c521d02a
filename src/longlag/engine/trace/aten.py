"""The ATen operations that can be fused, by name. One more is one more line in one of these tables.

A composite must have torch's gradient as well as its value: at ties, at zero, and where a branch that
is not taken would overflow.
"""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, where

from longlag.engine.graph import Node, Unsupported, apply

# These move elements without computing. Those that take indices are fused only if the indices are constants.
INDEXING = ("gather", "index", "index_select")
REARRANGEMENTS = (
    *("alias", "cat", "clone", "diagonal", "expand", "flip", "permute", "repeat", "roll", "select", "slice"),
    *("split", "split_with_sizes", "squeeze", "stack", "t", "transpose", "unbind", "unfold", "unsafe_split"),
    *("unsafe_split_with_sizes", "unsqueeze", "view", "_unsafe_view", "select_scatter", "slice_scatter"),
    *("reflection_pad1d", "replication_pad1d", *INDEXING),
)

_PRIMITIVES = (
    *("abs", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "neg", "sigmoid", "sin", "sqrt", "tanh"),
    *("add", "div", "eq", "le", "lt", "fmod", "maximum", "mul", "pow", "sub", "where"),
    *("lerp", "logaddexp", "tap"),
)
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in _PRIMITIVES},
    "detach": partial(apply, "stop"),
    "rsub": lambda a, b: b - a,
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "ne": lambda a, b: 1 - apply("eq", a, b),
    "minimum": lambda a, b: -apply("maximum", -a, -b),
    # Through floor, a sign has a gradient of zeros as in torch. Comparisons alone would have none.
    "sign": lambda a: apply(
        "floor", apply("where", apply("eq", a, 0), a, apply("lt", 0, a) - apply("lt", a, 0))
    ),
    "ceil": lambda a: -apply("floor", -a),
    "relu": lambda a: apply("where", apply("le", a, 0), 0, a),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a: apply("eq", a, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: apply("where", a, 1 - apply("eq", b, 0), 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: 1 - apply("eq", a, 0) * apply("eq", b, 0)),
}

Dims = int | Sequence[int] | None


def axes(x: Tensor, dims: Dims) -> list[int]:
    """The axes that a reduction's `dim` argument names."""
    return [d % x.dim() for d in ([dims] if isinstance(dims, int) else dims or range(x.dim()))]


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.shape[d] for d in axes(x, dims))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        x = where((x < min) | (min != min) if isinstance(min, Tensor) else x < min, min, x)
    if max is not None:
        x = where((x > max) | (max != max) if isinstance(max, Tensor) else x > max, max, x)
    return x


@functools.cache
def clamp_passes_gradient_at_bounds() -> bool:
    """Releases of torch differ in this. It must first be asked outside a trace."""
    with torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=1), x)[0])


def _clamp_as_torch(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if clamp_passes_gradient_at_bounds():
        return _clamp(x, min, max)
    if min is not None:
        x = torch.maximum(x, min) if isinstance(min, Tensor) else where(x <= min, min, x)
    if max is not None:
        x = torch.minimum(x, max) if isinstance(max, Tensor) else where(x >= max, max, x)
    return x


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return where(x <= low, low, where(x >= high, high, x))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    z = x if beta == 1 else x * beta
    smooth = _clamp(z, max=threshold).exp().log1p()
    return where(z > threshold, x, smooth if beta == 1 else smooth / beta)


def _log_sigmoid(x: Tensor) -> tuple[Tensor]:
    return (torch.minimum(x, torch.zeros_like(x)) - (-x.abs()).exp().log1p(),)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return where(x > 0, x * scale, (_clamp(x, max=0) * input_scale).expm1() * (alpha * scale))


def _root(x: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as in torch's norms."""
    return where(x == 0, 0, where(x == 0, 1, x).sqrt())


def _norm(x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if ord not in (1, 2, math.inf):
        raise Unsupported(f"only the norms 1, 2 and inf are fused, not {ord}")
    dim = axes(x, dim)
    if ord == 2:
        return _root((x * x).sum(dim, keepdim))
    return x.abs().sum(dim, keepdim) if ord == 1 else x.abs().amax(dim, keepdim)


def _var(x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    dim = axes(x, dim)
    centred = x - x.mean(dim, True)
    return (centred * centred).sum(dim, keepdim) / (
        _count(x, dim) - (1 if correction is None else correction)
    )


def _scaled(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor]:
    square = (x * x).mean(list(range(-len(shape), 0)), True)
    x = x * (square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x if weight is None else x * weight,)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor]:
    (x,) = _scaled(x - x.mean(list(range(-len(shape), 0)), True), shape, weight, eps)
    return (x if bias is None else x + bias,)


def _group_norm(x: Tensor, weight: Any, bias: Any, n: int, c: int, hw: int, groups: int, eps: float) -> Any:
    y = _layer_norm(x.view(n, groups, -1), [1], None, None, eps)[0].view(n, c, hw)
    y = y if weight is None else y * weight.view(c, 1)
    return (y if bias is None else y + bias.view(c, 1),)


def _shifted(x: Tensor, dim: Dims, finite: bool = False) -> tuple[Tensor, Tensor]:
    top = torch.ops.aten.detach(x.amax(axes(x, dim), True))
    top = where(top.abs() == math.inf, 0, top) if finite else top
    return x - top, top


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = _shifted(x, dim)[0].exp()
    return weights / weights.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    x = _shifted(x, dim)[0]
    return x - x.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x, top = _shifted(x, dim, finite=True)
    return x.exp().sum(axes(x, dim), True).log() + top


def _cumsum(x: Tensor, dim: int) -> Tensor:
    """By doubling. A product with a triangle of ones would carry an infinity back to earlier elements."""
    size, distance = x.shape[dim], 1
    while distance < size:
        later = x.narrow(dim, distance, size - distance) + x.narrow(dim, 0, size - distance)
        x, distance = torch.cat([x.narrow(dim, 0, distance), later], dim), 2 * distance
    return x.clone()


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Tensor:
    transposed, _, groups = rest
    if transposed or x.dim() != 3:
        raise Unsupported("only nn.Conv1d is fused")
    x = _pad(x, [padding[0]] * 2) if padding[0] else x
    windows = x.unfold(2, (weight.shape[2] - 1) * dilation[0] + 1, stride[0])[..., :: dilation[0]]
    windows, weight = windows.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    if weight.shape[2] == 1:
        y = (windows * weight[:, :, 0, None]).sum(-1).flatten(1, 2)
    else:
        y = torch.einsum("bgitk,goik->bgot", windows, weight).flatten(1, 2)
    return y if bias is None else y + bias[:, None]


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> tuple[Tensor]:
    if dropout or causal or q.shape[1] != k.shape[1]:
        raise Unsupported("attention is fused only without dropout, a causal mask and grouped heads")
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    # A query that may see nothing gives zeros.
    blind = scores.amax(-1, True) == -math.inf
    return (where(blind, 0, where(blind, 0, scores).softmax(-1)) @ v,)


def _bernoulli(x: Tensor, p: float | None = None) -> Tensor:
    return (torch.rand_like(x) < x).to(x.dtype) if p is None else torch.empty_like(x).bernoulli_(p)


def _triangle(x: Tensor, keep: Callable[[Tensor], Tensor]) -> Tensor:
    return where(keep(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)), x, 0)


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    if offset:
        raise Unsupported("only the main diagonal is fused")
    square = where(torch.eye(x.shape[-1], dtype=torch.bool, device=x.device), x.unsqueeze(-1), 0)
    return square.movedim((-2, -1), (dim1, dim2))


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    most = torch.finfo(x.dtype).max
    x = where(x == math.inf, most if posinf is None else posinf, where(x != x, nan or 0, x))
    return where(x == -math.inf, -most if neginf is None else neginf, x)


def _remainder(a: Tensor, b: Any) -> Tensor:
    rest = a.fmod(b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _index_put(x: Tensor, indices: Sequence[Tensor], value: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate or value.dim() or len(indices) > 1 or indices[0].shape != x.shape:
        raise Unsupported("only `x[mask] = number` is fused; use torch.where")
    return where(indices[0], value, x)


def _first_max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor]:
    """Unlike amax, it sends the whole gradient to the first of equal values."""
    top = x.detach().amax(dim, True)
    countdown = torch.arange(x.shape[dim], 0, -1, dtype=x.dtype, device=x.device)
    ranks = where(x == top, countdown.view(-1, *[1] * (x.dim() - 1 - dim % x.dim())), 0)
    chosen = ranks == ranks.amax(dim, True)
    return (where(top == top, where(chosen, x, 0).sum(dim, True), top),)


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(range(-1, -x.dim(), -1), pad[::2], pad[1::2], strict=False):
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        edge = torch.full_like(x.narrow(dim, 0, 1), value)
        x = torch.cat(
            [edge.repeat_interleave(max(before, 0), dim), x, edge.repeat_interleave(max(after, 0), dim)], dim
        )
    return x


def _trunc(x: Tensor) -> Tensor:
    return where(x < 0, x.ceil(), x.floor())


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _pow(x: Any, power: Any) -> Tensor | None:
    if isinstance(power, Tensor):
        return None
    if power in (0.5, -0.5):
        return x.sqrt() if power > 0 else x.rsqrt()
    if power in range(-4, 5) and power:
        whole = math.prod([x] * (abs(int(power)) - 1), start=x)
        return whole if power > 0 else whole.reciprocal()
    return None


# Written in other operations. None leaves the call to ELEMENTWISE. Only the first of several results is
# given, and only its elements and their order count, not its shape.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: None if alpha == 1 else a + b * alpha,
    "sub": lambda a, b, alpha=1: None if alpha == 1 else a - b * alpha,
    "rsub": lambda a, b, alpha=1: None if alpha == 1 else -alpha * a + b,
    "pow": _pow,
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "remainder": _remainder,
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "addcmul": lambda x, a, b, value=1: x + _times(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _times(a / b, value),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": _clamp_as_torch,
    "clamp_min": _clamp_as_torch,
    "clamp_max": lambda x, max: _clamp_as_torch(x, max=max),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: (_hardtanh(x, -3, 3) + 3) / 6,
    "hardswish": lambda x: x * (_hardtanh(x, -3, 3) + 3) / 6,
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * _softplus(x).tanh(),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "addmm": lambda bias, a, b, beta=1, alpha=1: _times(a.mm(b), alpha) + _times(bias, beta),
    "baddbmm": lambda bias, a, b, beta=1, alpha=1: _times(a.bmm(b), alpha) + _times(bias, beta),
    "mv": lambda a, b: a.mm(b.unsqueeze(1)),
    "mean": lambda x, dim=None, keepdim=False: x.sum(axes(x, dim), keepdim) / _count(x, dim),
    "amin": lambda x, dim=None, keepdim=False: -(-x).amax(axes(x, dim), keepdim),
    "max": lambda x, dim=None, keepdim=False: x.amax() if dim is None else _first_max(x, dim),
    "min": lambda x, dim=None, keepdim=False: x.amin() if dim is None else -_first_max(-x, dim)[0],
    "cumsum": _cumsum,
    "convolution": _convolution,
    "bernoulli": _bernoulli,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "tril": lambda x, diagonal=0: _triangle(x, lambda ones: ones.tril(diagonal)),
    "triu": lambda x, diagonal=0: _triangle(x, lambda ones: ones.triu(diagonal)),
    "diag_embed": _diag_embed,
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "nan_to_num": _nan_to_num,
    "index_put": _index_put,
    "constant_pad_nd": _pad,
    "var": _var,
    "std": lambda *args, **kwargs: _root(_var(*args, **kwargs)),
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_fused_rms_norm": _scaled,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
}
