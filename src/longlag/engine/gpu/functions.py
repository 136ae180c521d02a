"""The element-wise functions that generated kernels call, in plain Triton."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return tanh_given(x, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x)))


@triton.jit
def tanh_given(x: tl.tensor, usual: tl.tensor) -> tl.tensor:
    """The usual formula cancels near zero, so a fitted polynomial takes over there."""
    s = x * x
    near = -0.33333289 + s * (0.13331613 + s * (-0.053753689 + s * (0.020684544 - s * 0.0057560923)))
    return tl.where(s < 0.38, x + x * s * near, usual)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    half = tanh(0.5 * x)
    return tl.where(tl.abs(x) < 1.0, 2.0 * half / (1.0 - half), tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    u = x + 1.0
    return tl.log(u) + tl.where(tl.abs(x) < 1.0, (x - (u - 1.0)) / u, 0.0)


@triton.jit
def pow(x: tl.tensor, power: tl.tensor) -> tl.tensor:
    size = tl.where(power == 0.0, 1.0, tl.exp(power * tl.log(tl.abs(x))))
    signed = tl.where(tl.floor(0.5 * power) == 0.5 * power, size, -size)
    return tl.where(x < 0.0, tl.where(tl.floor(power) == power, signed, tl.sqrt(x)), size)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # The operator rounds the quotient first, and so can be a whole divisor off.
    return libdevice.fmod(a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def lt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a < b, 1.0, 0.0)


@triton.jit
def le(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a <= b, 1.0, 0.0)


@triton.jit
def eq(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a == b, 1.0, 0.0)


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0.0, a, b)


@triton.jit
def take(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Those elements of a vector, and zero for -1."""
    return tl.where(index >= 0, tl.gather(x, tl.maximum(index, 0), 0), 0.0)
