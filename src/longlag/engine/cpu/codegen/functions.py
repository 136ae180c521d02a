"""Element-wise functions on vectors of float32 or float64.

They are accurate to a few units in the last place, near zero and in saturation too, and pass on NaN and
infinity. float32's polynomials are fitted here, by Chebyshev interpolation; float64's are Taylor series.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from longlag.engine.cpu.codegen.lanes import Lanes, fma


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


class _Format(NamedTuple):
    mantissa: int
    bias: int
    ln2: tuple[float, float]
    """The first part has few enough bits that a whole multiple of it is exact."""
    expm1: list[float]
    atanh: list[float]
    saturated: float
    """From here on, exp(-x) is lost beside 1."""

    @property
    def rounder(self) -> float:
        """Adding this leaves the nearest integer in the lowest bits."""
        return 1.5 * 2.0**self.mantissa

    def limit(self, beyond: float) -> float:
        """The argument at which exp reaches 2 to the power of the bias plus `beyond`."""
        return (self.bias + beyond) * math.log(2)


def _ln2(bits: int) -> tuple[float, float]:
    exact = Decimal(2).ln()
    high = int(exact * 2**bits) / 2**bits
    return high, float(exact - Decimal(high))


_EXPM1 = [1 / math.factorial(k + 2) for k in range(12)]
_ATANH = [2 / (2 * k + 3) for k in range(10)]
_FORMATS = {
    32: _Format(
        23,
        127,
        _ln2(15),
        _fit(Polynomial(_EXPM1), -0.3466, 0.3466, 4),
        _fit(Polynomial(_ATANH), 0, 0.0295, 2),
        20,
    ),
    64: _Format(52, 1023, _ln2(40), _EXPM1, _ATANH, 40),
}
_ERF_NEAR = _fit(lambda z: math.erf(math.sqrt(z)) / math.sqrt(z), 0, 1, 6)
_ERF_FAR = _fit(lambda x: math.log(math.erfc(x + 1)), 0, 3, 8)
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_PI_HIGH = int(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)


def _reduced(x: Lanes) -> tuple[Lanes, Lanes]:
    """With x = n ln 2 + r: a float whose lowest bits hold n plus the bias, and expm1(r)."""
    f = _FORMATS[x.size]
    marked = x * (1 / math.log(2)) + (f.rounder + f.bias)
    n = marked - (f.rounder + f.bias)
    r = (x - n * f.ln2[0]) - n * f.ln2[1]
    return marked, r + (r * r) * r.polynomial(f.expm1)


def _power_of_two(marked: Lanes) -> Lanes:
    return marked.bits("shl", _FORMATS[marked.size].mantissa)


def exp(x: Lanes) -> Lanes:
    f = _FORMATS[x.size]
    marked, rest = _reduced(x.at_least(-f.limit(0)).at_most(f.limit(1.4)))
    # Two to the power of the bias plus one is no float, yet times a factor below one it is.
    halved = _power_of_two(x.choose(">", 0, marked - 1, marked))
    return (rest * halved + halved) * x.choose(">", 0, 2, 1)


def _expm1(x: Lanes) -> Lanes:
    marked, rest = _reduced(x)
    scale = _power_of_two(marked)
    return rest * scale + (scale - 1)


def expm1(x: Lanes) -> Lanes:
    most = _FORMATS[x.size].saturated
    return x.choose(">", most, exp(x), _expm1(x.at_least(-most).at_most(most)))


def sigmoid(x: Lanes) -> Lanes:
    f = _FORMATS[x.size]
    marked, rest = _reduced((-x).at_least(-f.saturated).at_most(f.limit(0.96)))
    # The power is infinite at the upper limit, which gives the zero that is due.
    return 1 / ((rest + 1) * _power_of_two(marked) + 1)


def tanh(x: Lanes) -> Lanes:
    size = abs(x).at_most(_FORMATS[x.size].saturated / 2)
    grown = _expm1(size + size)
    return (grown / (grown + 2)).with_sign_of(x)


def log(x: Lanes) -> Lanes:
    # x = 2^n m, with m between sqrt(1/2) and sqrt(2), and ln m = 2 atanh((m - 1) / (m + 1)).
    f = _FORMATS[x.size]
    exponent = x.bits("sub", x.like(math.sqrt(0.5))).bits("ashr", f.mantissa)
    m = x.bits("sub", exponent.bits("shl", f.mantissa))
    n = exponent.bits("add", x.like(f.rounder)) - f.rounder
    s = (m - 1) / (m + 1)
    value = n * math.log(2) + s * (2 + (s * s) * (s * s).polynomial(f.atanh))
    return x.choose(">", 0, x.choose("<", math.inf, value, x), x.choose("==", 0, -math.inf, math.nan))


def log1p(x: Lanes) -> Lanes:
    u = x + 1
    return log(u) + abs(x).choose("<", 1, (x - (u - 1)) / u, 0)


def erf(x: Lanes) -> Lanes:
    if x.size == 64:
        return x.by_library("erf")
    size = abs(x).at_most(4)
    far = 1 - exp((size - 1).polynomial(_ERF_FAR))
    return size.choose("<", 1, size * (size * size).polynomial(_ERF_NEAR), far).with_sign_of(x)


def _wave(x: Lanes, name: str, shift: float) -> Lanes:
    """sin(x + shift pi). float32 goes through float64, in which whole turns can be taken off exactly."""
    if x.size == 64:
        return x.llvm(name)
    wide, rounder = x.wide(), _FORMATS[64].rounder
    marked = (wide * (1 / math.pi) + shift) + rounder
    turns = (marked - rounder) - shift
    r = (wide - turns * _PI_HIGH) - turns * _PI_LOW
    value = (r * (r * r).polynomial(_SINE)).bits("xor", marked.bits("shl", 63))
    return value.narrow().unless(abs(x).test(">", 1e6), lambda: x.llvm(name))


def power(x: Lanes, exponent: Lanes) -> Lanes:
    if x.size == 64:
        return x.llvm("pow", exponent)
    logarithm = exponent.wide() * log(x.wide())
    # Zero, negative and infinite arguments have rules of their own.
    special = x.builder.not_(abs(logarithm).test("<", math.inf))
    return exp(logarithm).narrow().unless(special, lambda: x.llvm("pow", exponent))


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return a.choose(">=", b, a, a.choose("<", b, b, math.nan))


FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    **{f.__name__: f for f in (exp, expm1, sigmoid, tanh, log, log1p, erf, maximum, fma)},
    "abs": lambda x: abs(x),
    "fmod": lambda a, b: a.new(a.builder.frem(a.value, b.value)),
    "sqrt": lambda x: x.llvm("sqrt"),
    "floor": lambda x: x.llvm("floor"),
    "sin": lambda x: _wave(x, "sin", 0),
    "cos": lambda x: _wave(x, "cos", 0.5),
    "pow": power,
    "lt": lambda a, b: a.choose("<", b, 1, 0),
    "le": lambda a, b: a.choose("<=", b, 1, 0),
    "eq": lambda a, b: a.choose("==", b, 1, 0),
    "where": lambda condition, a, b: condition.choose("==", 0, b, a),
    "stop": lambda x: x,
}
