"""The functions that CPU kernels call: on vectors of floats of any length, and on tables of integers.

`load(row + j, 20)` reads twenty floats from column `j` on. They lie in as many registers as they need, and
the spare lanes of the last one hold no meaning.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from longlag.engine.cpu.codegen import functions
from longlag.engine.cpu.codegen.builder import INT, WORD, Builder, builtin
from longlag.engine.cpu.codegen.lanes import Lanes
from longlag.engine.cpu.codegen.target import target

LANES = target().lanes
inf, nan = math.inf, math.nan


class Vector(NamedTuple):
    registers: list[Any]
    count: int  # type: ignore[assignment]


def _register(builder: Builder) -> Any:
    """float64 has as many lanes as float32, in two real registers, so that all layouts are the same."""
    return ir.VectorType(builder.real, LANES)


def register_counts(count: int) -> list[int]:
    """How many lanes of each register a vector fills."""
    return [min(LANES, count - start) for start in range(0, count, LANES)]


def each(instruction: Callable[..., Any], *vectors: Vector) -> Vector:
    groups = zip(*(vector.registers for vector in vectors), strict=True)
    return Vector([instruction(*group) for group in groups], vectors[0].count)


def _inlined(builder: Builder, name: str, function: Callable[..., Lanes]) -> Callable[..., Any]:
    """The function on registers. Its instructions are written once, and LLVM copies them to each call."""
    if f"simd.{name}" not in builder.module.globals:
        arity = len(inspect.signature(function).parameters)
        defined = ir.Function(
            builder.module, ir.FunctionType(_register(builder), [_register(builder)] * arity), f"simd.{name}"
        )
        defined.linkage = "internal"
        defined.attributes.add("alwaysinline")
        inner = Builder(defined.append_basic_block(), builder.float_bytes)
        inner.ret(function(*(Lanes(inner, argument) for argument in defined.args)).value)
    return lambda *registers: builder.call(builder.module.globals[f"simd.{name}"], registers)


def _elementwise(name: str, builder: Builder, *vectors: Vector) -> Vector:
    return each(_inlined(builder, name, functions.FUNCTIONS[name]), *vectors)


globals().update({name: builtin(functools.partial(_elementwise, name)) for name in functions.FUNCTIONS})


def _places(builder: Builder, address: Any, count: int) -> list[tuple[Any, int]]:
    first = builder.pointer(address, builder.real)
    return [
        (
            builder.bitcast(
                builder.gep(first, [WORD(index * LANES)]), ir.VectorType(builder.real, n).as_pointer()
            ),
            n,
        )
        for index, n in enumerate(register_counts(count))
    ]


def _padded(builder: Builder, value: Any) -> Any:
    count = value.type.count
    return value if count == LANES else builder.shuffle(value, [min(lane, count) for lane in range(LANES)])


def _uniform(register: Any, count: int) -> Vector:
    return Vector([register] * len(register_counts(count)), count)


@builtin
def load(builder: Builder, address: Any, count: int, stride: int = 1) -> Vector:
    if stride == 1:
        places = _places(builder, address, count)
        return Vector([_padded(builder, builder.load(place, align=4)) for place, _ in places], count)
    first, loaded = builder.pointer(address, builder.real), _uniform(_register(builder)(None), count)
    for index in range(count):
        number, scalar = index // LANES, builder.load(builder.gep(first, [WORD(index * stride)]))
        loaded.registers[number] = builder.insert_element(
            loaded.registers[number], scalar, INT(index % LANES)
        )
    return loaded


@builtin
def store(builder: Builder, address: Any, value: Vector, stride: int = 1) -> None:
    if stride == 1:
        for (place, n), register in zip(_places(builder, address, value.count), value.registers, strict=True):
            builder.store(register if n == LANES else builder.shuffle(register, range(n)), place, align=4)
        return
    first = builder.pointer(address, builder.real)
    for index in range(value.count):
        scalar = builder.extract_element(value.registers[index // LANES], INT(index % LANES))
        builder.store(scalar, builder.gep(first, [WORD(index * stride)]))


@builtin
def spread(builder: Builder, address: Any, count: int) -> Vector:
    """The float at an address, in every lane."""
    return _uniform(builder.splat(builder.load(builder.pointer(address, builder.real)), LANES), count)


@builtin
def full(builder: Builder, number: float, count: int) -> Vector:
    return _uniform(_register(builder)(float(number)), count)


@builtin
def prefetch(builder: Builder, address: Any) -> None:
    builder.prefetch(builder.pointer(address, builder.real))


@builtin
def skip(builder: Builder, value: Vector, count: Any) -> Vector:
    """Zero the first lanes: those that the last vector of a row shares with the one before."""
    limit, kept = builder.splat(builder.trunc(builder.word(count), INT), LANES), []
    for number, register in enumerate(value.registers):
        lanes = ir.VectorType(INT, LANES)([INT(number * LANES + lane) for lane in range(LANES)])
        kept.append(
            builder.select(builder.icmp_signed("<", lanes, limit), _register(builder)(None), register)
        )
    return Vector(kept, value.count)


class _Reduction(NamedTuple):
    combine: Callable[[Builder], Callable[[Any, Any], Any]]
    identity: float

    def into(self, builder: Builder, partial: Vector, *factors: Vector) -> Vector:
        """One register of partial results, with the lanes of a vector, or of the product of two, taken in."""
        (total,) = partial.registers
        for count, *group in zip(
            register_counts(factors[0].count), *(f.registers for f in factors), strict=True
        ):
            if len(group) == 1:
                new = self.combine(builder)(total, *group)
            else:
                new = _inlined(builder, "fma", functions.fma)(*group, total)
            lanes = [lane + LANES * (lane >= count) for lane in range(LANES)]
            total = new if count == LANES else builder.shuffle(new, lanes, total)
        return Vector([total], LANES)

    def across(self, builder: Builder, address: Any, count: int) -> Vector:
        """A lane for each of the `count` registers that lie in memory from `address` on."""
        rows, combine = load.emit(builder, address, count * LANES).registers, self.combine(builder)
        registers = []
        for start in range(0, count, LANES):
            level = rows[start : start + LANES]
            # Each round halves the lanes of every row, and so packs two registers into one.
            for low, high in _rounds():
                pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
                level = [combine(builder.shuffle(a, low, b), builder.shuffle(a, high, b)) for a, b in pairs]
            registers += level
        return Vector(registers, count)

    def whole(self, builder: Builder, value: Vector) -> Vector:
        """A vector of one float."""
        (total,) = self.into(builder, full.emit(builder, self.identity, LANES), value).registers
        for distance in (1 << level for level in reversed(range(LANES.bit_length() - 1))):
            total = self.combine(builder)(total, builder.shuffle(total, [k ^ distance for k in range(LANES)]))
        return Vector([total], 1)


def _rounds() -> list[tuple[list[int], list[int]]]:
    """The lanes of two registers that each round of `across` combines.

    The first two rounds stay within groups of four lanes, where a processor shuffles fastest.
    """
    groups = range(0, LANES, 4)
    near = [start + lane for start in groups for lane in (0, 2, LANES, LANES + 2)]
    far = [start + lane for start in range(0, 2 * LANES, 8) for lane in range(4)]
    rounds = [(near, [lane + 1 for lane in near])] * 2
    return rounds + [(far, [lane + 4 for lane in far])] * (len(groups).bit_length() - 1)


_SUM = _Reduction(lambda builder: builder.fadd, 0.0)
_MAX = _Reduction(lambda builder: _inlined(builder, "maximum", functions.maximum), -inf)
sum_into, sum_across, row_sum = builtin(_SUM.into), builtin(_SUM.across), builtin(_SUM.whole)
max_into, max_across, row_max = builtin(_MAX.into), builtin(_MAX.across), builtin(_MAX.whole)


@builtin
def copy(builder: Builder, to: Any, source: Any, count: Any) -> None:
    ends = [builder.pointer(address, ir.IntType(8)) for address in (to, source)]
    size = builder.bytes(count)
    builder.external("llvm.memmove.p0.p0.i64", ir.VoidType(), [*ends, size, ir.IntType(1)(0)])


@builtin
def clear(builder: Builder, to: Any, count: Any) -> None:
    place, size = builder.pointer(to, ir.IntType(8)), builder.bytes(count)
    builder.external("llvm.memset.p0.i64", ir.VoidType(), [place, ir.IntType(8)(0), size, ir.IntType(1)(0)])


@builtin
def word(builder: Builder, table: Any, index: Any) -> Any:
    """An entry of a table of 64-bit integers."""
    return builder.load(builder.gep(builder.pointer(table, WORD), [builder.word(index)]))


@builtin
def set_words(builder: Builder, table: Any, first: Any, *values: Any) -> None:
    """Write entries of such a table, from the index `first` on."""
    start = builder.gep(builder.pointer(table, WORD), [builder.word(first)])
    for index, value in enumerate(values):
        builder.store(builder.word(value), builder.gep(start, [WORD(index)]))


@builtin
def entry(builder: Builder, table: Any, index: Any) -> Any:
    """An entry of a table of 32-bit integers."""
    return builder.sext(builder.load(builder.gep(builder.pointer(table, INT), [builder.word(index)])), WORD)


@builtin
def call(builder: Builder, routine: Any, *arguments: Any) -> None:
    """Call the compiled routine at an address."""
    kind = ir.FunctionType(WORD, [WORD] * len(arguments))
    builder.call(builder.inttoptr(routine, kind.as_pointer()), [builder.word(value) for value in arguments])
