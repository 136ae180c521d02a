"""The language of generated CPU kernels: a Numba type for a vector of floats, and what can be done with one.

Addresses are integers that count floats, so `load(row + j, 8)` reads eight floats from column `j` on.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model

from longlag.engine.cpu import simd
from longlag.engine.cpu.simd import FLOAT, INT, Lanes

WORD = ir.IntType(64)


class Vector(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vector({count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(FLOAT, kind.count))


def pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, WORD(2)), kind.as_pointer())


def fetch(builder: Any, place: Any, nearest: bool = False) -> None:
    """Ask for a cache line, into the first level or the second. Any address is safe."""
    hints = INT(0), INT(3 if nearest else 2), INT(1)
    simd.call(builder, "llvm.prefetch.p0", ir.VoidType(), [builder.bitcast(place, cgutils.voidptr_t), *hints])


def builtin(result: Callable[..., Any], *kinds: Any, key: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, result's LLVM type, *values)` callable from Numba.

    `result` gives the Numba type from the arguments' types. This compiles much faster than `intrinsic`.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def name(*args: Any) -> Any: ...

        # Numba registers a function under the name that its module gives it.
        name.__name__ = name.__qualname__ = f"_builtin_{id(name)}"
        globals()[name.__name__] = name

        @templates.infer_global(key or name)
        class Typing(templates.AbstractTemplate):
            prefer_literal = types.IntegerLiteral in kinds

            def generic(self, args: Any, _: Any) -> Any:
                fits = len(args) == len(kinds) and all(map(isinstance, args, kinds))
                return (
                    result(*args)(
                        *(types.int64 if k is types.Integer else a for a, k in zip(args, kinds, strict=True))
                    )
                    if fits
                    else None
                )

        @lower_builtin(key or name, *kinds)
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, context.get_value_type(signature.return_type), *args)

        return name

    return decorate


def _elementwise(function: Callable[..., Lanes], arity: int, key: Any = None) -> Any:
    @builtin(lambda first, *_: first, *[Vector] * arity, key=key)
    def emit(builder: Any, _: Any, *values: Any) -> Any:
        return function(*(Lanes(builder, value) for value in values)).value

    return emit


for _operator in (operator.add, operator.sub, operator.mul, operator.truediv):
    _elementwise(_operator, 2, key=_operator)
_elementwise(operator.neg, 1, key=operator.neg)

_ARITIES = {"where": 3, "pow": 2, "maximum": 2, "lt": 2, "le": 2, "eq": 2}
globals().update({name: _elementwise(f, _ARITIES.get(name, 1)) for name, f in simd.FUNCTIONS.items()})


def _counted(_: Any, count: Any) -> Vector:
    return Vector(count.literal_value)


@builtin(_counted, types.Integer, types.IntegerLiteral)
def load(builder: Any, kind: Any, address: Any, _: Any) -> Any:
    return builder.load(pointer(builder, address, kind), align=4)


@builtin(lambda *_: types.none, types.Integer, Vector)
def store(builder: Any, kind: Any, address: Any, value: Any) -> Any:
    builder.store(value, pointer(builder, address, value.type), align=4)
    return kind(None)


@builtin(_counted, types.Integer, types.IntegerLiteral)
def spread(builder: Any, kind: Any, address: Any, _: Any) -> Any:
    """The float at an address, in every lane."""
    return simd.splat(builder, builder.load(pointer(builder, address, FLOAT)), kind.count)


@builtin(lambda _: types.none, types.Integer)
def prefetch(builder: Any, none: Any, address: Any) -> Any:
    fetch(builder, pointer(builder, address, FLOAT))
    return none(None)


@builtin(_counted, types.Float, types.IntegerLiteral)
def full(builder: Any, kind: Any, number: Any, _: Any) -> Any:
    return simd.splat(builder, builder.fptrunc(number, FLOAT), kind.count)


@builtin(lambda vector, _: vector, Vector, types.Integer)
def skip(builder: Any, kind: Any, value: Any, count: Any) -> Any:
    """Zero the first lanes: those that the last vector of a row shares with the one before."""
    lanes = ir.VectorType(INT, kind.count)([INT(lane) for lane in range(kind.count)])
    shared = builder.icmp_signed("<", lanes, simd.splat(builder, builder.trunc(count, INT), kind.count))
    return builder.select(shared, kind(None), value)


def _across(combine: Callable[[Lanes, Lanes], Lanes]) -> Any:
    @builtin(lambda _: Vector(1), Vector)
    def emit(builder: Any, _: Any, value: Any) -> Any:
        def lanes(vector: Lanes, start: int, count: int) -> Lanes:
            mask = ir.VectorType(INT, count)([INT(start + lane) for lane in range(count)])
            return vector.new(builder.shuffle_vector(vector.value, vector.value, mask))

        vector, count = Lanes(builder, value), value.type.count
        while count % 2 == 0:
            count //= 2
            vector = combine(lanes(vector, 0, count), lanes(vector, count, count))
        return functools.reduce(combine, (lanes(vector, lane, 1) for lane in range(count))).value

    return emit


row_sum, row_max = _across(operator.add), _across(simd.maximum)


@builtin(lambda *_: types.int64, types.Integer, types.Integer)
def word(builder: Any, _: Any, table: Any, index: Any) -> Any:
    """An entry of a table of 64-bit integers."""
    return builder.load(builder.gep(pointer(builder, table, WORD), [index]))


@builtin(lambda *_: types.none, types.Integer, types.Integer, types.Integer)
def set_word(builder: Any, kind: Any, table: Any, index: Any, value: Any) -> Any:
    builder.store(value, builder.gep(pointer(builder, table, WORD), [index]))
    return kind(None)


def _call(_: Any, routine: Any, args: Any) -> Any:
    """Call compiled code at an address, with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [WORD] * len(args))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.int64, len(args))), emit


call: Any = intrinsic(_call)
