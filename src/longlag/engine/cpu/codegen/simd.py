"""Element-wise functions on LLVM vectors of float32.

They are accurate to a few units in the last place, near zero and in saturation too, and pass on NaN and
infinity. Polynomials are fitted here, by Chebyshev interpolation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from longlag.engine.cpu.codegen.builder import INT

_LN2_HIGH = 355 / 512  # few enough bits that a whole multiple is exact
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the lowest bits
_SIGN = -(2**31)


def _binary(instruction: str, swap: bool = False) -> Callable[["Lanes", "Lanes | float"], "Lanes"]:
    def operator(self: "Lanes", other: "Lanes | float") -> "Lanes":
        a, b = self.value, self.like(other).value
        a, b = (b, a) if swap else (a, b)
        # LLVM may not fuse a product with a sum by itself: it might do so in one pass and not in another.
        if instruction in ("fadd", "fsub") and "fmul" in (
            getattr(a, "opname", None),
            getattr(b, "opname", None),
        ):
            sign = (lambda x: x) if instruction == "fadd" else self.builder.fneg
            if getattr(a, "opname", None) == "fmul":
                return fma(*map(self.new, (*a.operands, sign(b))))
            return fma(*map(self.new, (sign(b.operands[0]), b.operands[1], a)))
        return self.new(getattr(self.builder, instruction)(a, b))

    return operator


@dataclass
class Lanes:
    """A vector under construction, with Python's operators."""

    builder: Any
    value: Any

    __add__ = __radd__ = _binary("fadd")
    __mul__ = __rmul__ = _binary("fmul")
    __sub__, __rsub__ = _binary("fsub"), _binary("fsub", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv"), _binary("fdiv", swap=True)

    def __neg__(self) -> "Lanes":
        return self.new(self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        return self.llvm("fabs")

    def new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)

    def like(self, other: "Lanes | float") -> "Lanes":
        return other if isinstance(other, Lanes) else self.new(self.value.type(float(other)))

    def test(self, comparison: str, other: "Lanes | float") -> Any:
        """False wherever either side is NaN."""
        return self.builder.fcmp_ordered(comparison, self.value, self.like(other).value)

    def choose(
        self, comparison: str, other: "Lanes | float", a: "Lanes | float", b: "Lanes | float"
    ) -> "Lanes":
        return self.new(
            self.builder.select(self.test(comparison, other), self.like(a).value, self.like(b).value)
        )

    def at_most(self, limit: float) -> "Lanes":
        return self.choose(">", limit, limit, self)

    def at_least(self, limit: float) -> "Lanes":
        return self.choose("<", limit, limit, self)

    def bits(self, instruction: str, other: "Lanes | int") -> "Lanes":
        """An integer instruction on the bits of each float."""
        kind = ir.VectorType(INT, self.value.type.count)
        b = self.builder.bitcast(other.value, kind) if isinstance(other, Lanes) else kind(other)
        result = getattr(self.builder, instruction)(self.builder.bitcast(self.value, kind), b)
        return self.new(self.builder.bitcast(result, self.value.type))

    def with_sign_of(self, other: "Lanes") -> "Lanes":
        return self.bits("or_", other.bits("and_", _SIGN))

    def llvm(self, name: str, *others: "Lanes") -> "Lanes":
        kind, args = self.value.type, [self.value, *(other.value for other in others)]
        return self.new(self.builder.external(f"llvm.{name}.v{kind.count}f32", kind, args))

    def polynomial(self, coefficients: Sequence[float]) -> "Lanes":
        result = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = result * self + coefficient
        return result


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """a b + c, rounded once where the processor can."""
    return a.llvm("fmuladd", b, c)


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


_EXPM1 = _fit(lambda r: sum(r**k / math.factorial(k + 2) for k in range(12)), -0.3466, 0.3466, 4)
_ATANH = _fit(lambda z: sum(2 * z**k / (2 * k + 3) for k in range(12)), 0, 0.0295, 2)
_ERF_NEAR = _fit(lambda z: math.erf(math.sqrt(z)) / math.sqrt(z), 0, 1, 6)
_ERF_FAR = _fit(lambda x: math.log(math.erfc(x + 1)), 0, 3, 8)


def _reduced(x: Lanes) -> tuple[Lanes, Lanes]:
    """With x = n ln 2 + r: a float whose lowest bits hold n + 127, and expm1(r)."""
    marked = x * (1 / math.log(2)) + (_ROUNDER + 127)
    n = marked - (_ROUNDER + 127)
    r = (x - n * _LN2_HIGH) - n * (math.log(2) - _LN2_HIGH)
    return marked, r + (r * r) * r.polynomial(_EXPM1)


def exp(x: Lanes) -> Lanes:
    marked, rest = _reduced(x.at_least(-88).at_most(89))
    # 2^128 is no float, yet times a factor below one it is.
    halved = x.choose(">", 0, marked - 1, marked).bits("shl", 23)
    return (rest * halved + halved) * x.choose(">", 0, 2, 1)


def _expm1(x: Lanes) -> Lanes:
    marked, rest = _reduced(x)
    scale = marked.bits("shl", 23)
    return rest * scale + (scale - 1)


def expm1(x: Lanes) -> Lanes:
    return x.choose(">", 20, exp(x), _expm1(x.at_least(-20).at_most(20)))


def sigmoid(x: Lanes) -> Lanes:
    marked, rest = _reduced((-x).at_least(-20).at_most(88.7))
    scale = marked.bits("shl", 23)  # infinite from 88.4 on, which gives the zero that is due
    return 1 / ((rest + 1) * scale + 1)


def tanh(x: Lanes) -> Lanes:
    size = abs(x).at_most(10)
    grown = _expm1(size + size)
    return (grown / (grown + 2)).with_sign_of(x)


def log(x: Lanes) -> Lanes:
    # x = 2^n m, with m between sqrt(1/2) and sqrt(2), and ln m = 2 atanh((m - 1) / (m + 1)).
    exponent = x.bits("sub", x.like(math.sqrt(0.5))).bits("ashr", 23)
    m = x.bits("sub", exponent.bits("shl", 23))
    n = exponent.bits("add", x.like(_ROUNDER)) - _ROUNDER
    s = (m - 1) / (m + 1)
    value = n * math.log(2) + s * (2 + (s * s) * (s * s).polynomial(_ATANH))
    return x.choose(">", 0, x.choose("<", math.inf, value, x), x.choose("==", 0, -math.inf, math.nan))


def log1p(x: Lanes) -> Lanes:
    u = x + 1
    return log(u) + abs(x).choose("<", 1, (x - (u - 1)) / u, 0)


def erf(x: Lanes) -> Lanes:
    size = abs(x).at_most(4)
    far = 1 - exp((size - 1).polynomial(_ERF_FAR))
    return size.choose("<", 1, size * (size * size).polynomial(_ERF_NEAR), far).with_sign_of(x)


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return a.choose(">=", b, a, a.choose("<", b, b, math.nan))


FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    **{f.__name__: f for f in (exp, expm1, sigmoid, tanh, log, log1p, erf, maximum, fma)},
    "abs": lambda x: abs(x),
    "fmod": lambda a, b: a.new(a.builder.frem(a.value, b.value)),
    "sqrt": lambda x: x.llvm("sqrt"),
    "floor": lambda x: x.llvm("floor"),
    "sin": lambda x: x.llvm("sin"),
    "cos": lambda x: x.llvm("cos"),
    "pow": lambda x, power: x.llvm("pow", power),
    "lt": lambda a, b: a.choose("<", b, 1, 0),
    "le": lambda a, b: a.choose("<=", b, 1, 0),
    "eq": lambda a, b: a.choose("==", b, 1, 0),
    "where": lambda condition, a, b: condition.choose("==", 0, b, a),
    "stop": lambda x: x,
}
