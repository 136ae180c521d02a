"""Each fused operation against torch's own, on infinities, NaN, zeros and ties, in both plans."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from engine_cells import Written, planned_as

from longlag import Recurrent

INF, NAN = math.inf, math.nan
SPECIAL = [-INF, -30.0, -3.0, -1.0, -0.5, 0.0, 0.25, 0.5, 1.0, 3.0, 30.0, INF, NAN]
UNARY = {
    **{name: getattr(torch, name) for name in (
        "abs", "ceil", "cos", "cosh", "erf", "exp", "exp2", "expm1", "floor", "frac", "log", "log10", "log1p",
        "log2", "nan_to_num", "reciprocal", "relu", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt",
        "square", "tan", "tanh", "trunc",
    )},
    **{name: getattr(F, name) for name in (
        "celu", "elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid", "mish", "relu6",
        "selu", "silu", "softplus", "softsign",
    )},
    "clamp": lambda a: a.clamp(-0.5, 1), "power": lambda a: a**1.5, "inverse square": lambda a: a**-2,
    "isnan": lambda a: a.isnan().float(), "isinf": lambda a: a.isinf().float(),
    "isfinite": lambda a: torch.where(a.isfinite(), a, 0), "as a power": lambda a: 2.0**a,
    "tanh gelu": lambda a: F.gelu(a, approximate="tanh"),
}  # fmt: skip
BINARY = {
    **{name: getattr(torch, name) for name in (
        "add", "div", "fmod", "logaddexp", "maximum", "minimum", "mul", "pow", "remainder", "sub",
    )},
    **{name: lambda a, b, name=name: getattr(torch, name)(a, b).float() for name in (
        "eq", "ge", "gt", "le", "logical_and", "logical_or", "lt", "ne",
    )},
    "lerp from": lambda a, b: torch.lerp(a, b, 0.25), "lerp to": lambda a, b: torch.lerp(a, b, 0.75),
    "lerp by": lambda a, b: torch.lerp(a, torch.ones_like(a), b), "clamp by": lambda a, b: a.clamp(min=b),
}  # fmt: skip
ORDER = torch.randperm(24, generator=torch.Generator().manual_seed(0))
ALONG_A_ROW = {
    "flip": lambda a: a.flip(1),
    "roll": lambda a: a.roll(1, 1),
    "shift": lambda a: F.pad(a[:, :-1], (1, 0), value=-INF),
    "index": lambda a: a[:, ORDER],
    "repeated index": lambda a: a[:, ORDER // 3],
    "gather": lambda a: a.gather(1, ORDER.expand(len(a), -1)),
    "transpose": lambda a: a.view(-1, 4, 6).mT.flatten(1),
    "interleave": lambda a: torch.stack([a[:, :12], a[:, 12:]], 2).flatten(1),
    "cumsum": lambda a: a.cumsum(1),
    "sums of one": lambda a: a.view(-1, 1, 24).repeat(1, 2, 1).sum(1),
    "tril": lambda a: a.view(-1, 4, 6).tril().flatten(1),
    "logsumexp": lambda a: a.view(-1, 8, 3).logsumexp(2).repeat(1, 3),
    "softmax": lambda a: a.view(-1, 8, 3).softmax(2).flatten(1),
    "log_softmax": lambda a: a.view(-1, 3, 8).log_softmax(1).flatten(1),
    "amax": lambda a: a.view(-1, 8, 3).amax(2).repeat_interleave(3, 1),
    "first max": lambda a: a.view(-1, 8, 3).max(2).values.repeat(1, 3),
    "first min": lambda a: a.view(-1, 3, 8).min(1).values.repeat(1, 3),
    "norm": lambda a: a.view(-1, 8, 3).norm(dim=2).repeat(1, 3),
    "attention": lambda a: F.scaled_dot_product_attention(
        *[a.nan_to_num(0, 1, -1).view(-1, 2, 3, 4)] * 3
    ).flatten(1),
    "winner": lambda a: a * (a == a.amax(1, keepdim=True)),
}


def assert_like_torch(function, x, width, plan):
    """Equal values, NaN included, and equal gradients wherever torch's are finite."""
    x = x[None].requires_grad_()
    expected = function(x[0])
    with planned_as(plan):
        got = Recurrent(Written(lambda s, x, h: function(x), x.shape[2], width), "fused")(x)[0][0]
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
    if expected.requires_grad:
        seed = torch.rand(expected.shape) + 0.5
        ours, theirs = (torch.autograd.grad(y, x, seed, materialize_grads=True)[0] for y in (got, expected))
        known = theirs.isfinite() & x.isfinite()
        torch.testing.assert_close(ours[known], theirs[known], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_value(name):
    assert_like_torch(UNARY[name], torch.tensor(SPECIAL)[:, None], 1, "rows")


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_values(name):
    pairs = torch.tensor(list(itertools.product(SPECIAL, repeat=2)))
    assert_like_torch(lambda x: BINARY[name](x[:, :1], x[:, 1:]), pairs, 1, "rows")


@pytest.mark.parametrize("plan", ["rows", "stages"])
@pytest.mark.parametrize("name", ALONG_A_ROW)
def test_a_value_reaches_only_the_columns_that_it_reaches_in_torch(name, plan):
    torch.manual_seed(0)
    x = torch.randint(-2, 3, (60, 24)).float()
    x[torch.arange(45), torch.randint(24, (45,))] = torch.tensor([INF, -INF, NAN]).repeat(15)
    x[:2, :6] = -INF
    assert_like_torch(ALONG_A_ROW[name], x, 24, plan)
