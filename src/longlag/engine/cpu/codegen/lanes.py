"""An LLVM vector of floats with Python's operators, in which the element-wise functions are written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from longlag.engine.cpu.codegen.builder import DOUBLE, FLOAT, INT


def _binary(instruction: str, swap: bool = False) -> Callable[["Lanes", "Lanes | float"], "Lanes"]:
    def operator(self: "Lanes", other: "Lanes | float") -> "Lanes":
        a, b = self.value, self.like(other).value
        a, b = (b, a) if swap else (a, b)
        # LLVM may not fuse a product with a sum by itself: it might do so in one pass and not in another.
        products = [getattr(side, "opname", None) == "fmul" for side in (a, b)]
        if instruction in ("fadd", "fsub") and any(products):
            sign = (lambda x: x) if instruction == "fadd" else self.builder.fneg
            if products[0]:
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

    @property
    def size(self) -> int:
        """The bits of each float."""
        return 64 if self.value.type.element == DOUBLE else 32

    def wide(self) -> "Lanes":
        return self.new(self.builder.fpext(self.value, ir.VectorType(DOUBLE, self.value.type.count)))

    def narrow(self) -> "Lanes":
        return self.new(self.builder.fptrunc(self.value, ir.VectorType(FLOAT, self.value.type.count)))

    def unless(self, rare: Any, otherwise: Callable[[], "Lanes"]) -> "Lanes":
        """These lanes, but those of a slower computation where `rare` is true. It runs only if one is."""
        builder = self.builder
        result = builder.variable(self.value.type, self.value)
        with builder.if_then(builder.truth(builder.bitcast(rare, ir.IntType(rare.type.count))), likely=False):
            builder.store(builder.select(rare, otherwise().value, self.value), result)
        return self.new(builder.load(result))

    def by_library(self, name: str) -> "Lanes":
        """A function of the C library on doubles, lane by lane."""
        result = self.value
        for lane in map(INT, range(result.type.count)):
            value = self.builder.external(name, DOUBLE, [self.builder.extract_element(self.value, lane)])
            result = self.builder.insert_element(result, value, lane)
        return self.new(result)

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
        kind = ir.VectorType(ir.IntType(self.size), self.value.type.count)
        b = self.builder.bitcast(other.value, kind) if isinstance(other, Lanes) else kind(other)
        result = getattr(self.builder, instruction)(self.builder.bitcast(self.value, kind), b)
        return self.new(self.builder.bitcast(result, self.value.type))

    def with_sign_of(self, other: "Lanes") -> "Lanes":
        return self.bits("or_", other.bits("and_", -(2 ** (self.size - 1))))

    def llvm(self, name: str, *others: "Lanes") -> "Lanes":
        kind, args = self.value.type, [self.value, *(other.value for other in others)]
        return self.new(self.builder.external(f"llvm.{name}.v{kind.count}f{self.size}", kind, args))

    def polynomial(self, coefficients: Sequence[float]) -> "Lanes":
        result = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = result * self + coefficient
        return result


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """a b + c, rounded once where the processor can."""
    return a.llvm("fmuladd", b, c)
