"""The inner loop of every matrix product: a tile of the result, accumulated in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from longlag.engine.cpu.simd import FLOAT, INT, Lanes, call, splat
from longlag.engine.cpu.target import TILE_ROWS, target
from longlag.engine.cpu.vector import WORD, builtin, pointer


@builtin(lambda *_: types.none, *[types.Integer] * 12)
def panel(builder: Any, none: Any, vectors: Any, rows: Any, *operands: Any) -> Any:
    """c[rows, vectors * lanes] = a[rows, depth] @ b[depth, vectors * lanes], or += if `add`.

    The arguments are `vectors, rows, a, a_row, a_step, b, b_step, c, c_row, depth, add, ahead`. Memory from
    `ahead` on is fetched meanwhile, a panel's worth in all.
    """
    a, a_row, a_step, b, b_step, c, c_row, depth, add, ahead = operands
    whole = builder.udiv(rows, WORD(TILE_ROWS))

    def tile(height: int, width: int, index: Any) -> None:
        row = builder.mul(index, WORD(TILE_ROWS))
        first_a, first_c = builder.add(a, builder.mul(row, a_row)), builder.add(c, builder.mul(row, c_row))
        share = builder.add(ahead, builder.mul(builder.mul(builder.and_(index, WORD(1)), depth), WORD(16)))
        _tile(
            builder, height, width, (first_a, a_row, a_step), (b, b_step), (first_c, c_row), depth, add, share
        )

    for width in range(1, target().tile_vectors + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, WORD(width))):
            with cgutils.for_range(builder, whole) as loop:
                tile(TILE_ROWS, width, loop.index)
            for height in range(1, TILE_ROWS):
                with builder.if_then(
                    builder.icmp_signed("==", builder.urem(rows, WORD(TILE_ROWS)), WORD(height))
                ):
                    tile(height, width, whole)
    return none(None)


def _tile(
    builder: Any, height: int, width: int, a: Any, b: Any, c: Any, depth: Any, add: Any, ahead: Any
) -> None:
    lanes = target().lanes
    vector = ir.VectorType(FLOAT, lanes)

    def at(base: Any, *steps: tuple[Any, Any], kind: Any = vector) -> Any:
        place = pointer(builder, base, FLOAT)
        for count, stride in steps:
            place = builder.gep(
                place, [builder.mul(WORD(count) if isinstance(count, int) else count, stride)]
            )
        return builder.bitcast(place, kind.as_pointer())

    def prefetch(place: Any, locality: int) -> None:
        call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            [builder.bitcast(place, cgutils.voidptr_t), INT(0), INT(locality), INT(1)],
        )

    results = {(r, v): at(c[0], (r, c[1]), (v, WORD(lanes))) for r in range(height) for v in range(width)}
    sums = {key: cgutils.alloca_once_value(builder, vector(None)) for key in results}
    for place in results.values():
        prefetch(place, 3)
    with cgutils.for_range(builder, depth) as loop:
        prefetch(at(ahead, (loop.index, WORD(16))), 2)
        columns = [
            builder.load(at(b[0], (loop.index, b[1]), (v, WORD(lanes))), align=4) for v in range(width)
        ]
        for r in range(height):
            factor = builder.load(at(a[0], (r, a[1]), (loop.index, a[2]), kind=FLOAT))
            factors = Lanes(builder, splat(builder, factor, lanes))
            for v, column in enumerate(columns):
                total = factors * factors.new(column) + factors.new(builder.load(sums[r, v]))
                builder.store(total.value, sums[r, v])
    with builder.if_then(builder.icmp_signed("!=", add, WORD(0))):
        for key, place in results.items():
            builder.store(builder.fadd(builder.load(sums[key]), builder.load(place, align=4)), sums[key])
    for key, place in results.items():
        builder.store(builder.load(sums[key]), place, align=4)
