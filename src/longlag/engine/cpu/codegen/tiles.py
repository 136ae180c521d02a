"""The inner loop of every matrix product: a tile of the result, accumulated in registers."""

from typing import Any, NamedTuple

from llvmlite import ir

from longlag.engine.cpu.codegen.builder import WORD, Builder, builtin
from longlag.engine.cpu.codegen.lanes import Lanes
from longlag.engine.cpu.codegen.target import TILE_ROWS, target


class _Panel(NamedTuple):
    """c[rows, vectors * lanes] = a[rows, depth] @ b[depth, vectors * lanes], or += if `add`."""

    vectors: Any
    rows: Any
    a: Any
    a_row: Any
    a_step: Any
    b: Any
    b_step: Any
    c: Any
    c_row: Any
    depth: Any
    add: Any
    ahead: Any
    """Memory to fetch meanwhile, `ahead_step` floats of it for each tile and unit of depth."""
    ahead_step: Any


@builtin
def panel(builder: Builder, *arguments: Any) -> None:
    p = _Panel(*map(builder.word, arguments))
    whole, rest = builder.udiv(p.rows, WORD(TILE_ROWS)), builder.urem(p.rows, WORD(TILE_ROWS))
    for width in range(1, target().tile_vectors + 1):
        with builder.if_then(builder.icmp_signed("==", p.vectors, WORD(width))):
            with builder.loop(0, whole) as index:
                _tile(builder, p, index, TILE_ROWS, width)
            for height in range(1, TILE_ROWS):
                with builder.if_then(builder.icmp_signed("==", rest, WORD(height))):
                    _tile(builder, p, whole, height, width)


def _tile(builder: Builder, p: _Panel, index: Any, height: int, width: int) -> None:
    # A vector of float64 takes two registers, so its tile goes through the panel in narrower parts.
    most = max(1, target().tile_vectors * 4 // builder.float_bytes)
    for start in range(0, width, most):
        _part_of_tile(builder, p, index, height, range(start, min(width, start + most)))


def _part_of_tile(builder: Builder, p: _Panel, index: Any, height: int, vectors: range) -> None:
    lanes = WORD(target().lanes)
    vector = ir.VectorType(builder.real, target().lanes)

    def at(base: Any, *steps: tuple[Any, Any], kind: Any = vector) -> Any:
        place = builder.pointer(base, builder.real)
        for count, stride in steps:
            place = builder.gep(
                place, [builder.mul(WORD(count) if isinstance(count, int) else count, stride)]
            )
        return builder.bitcast(place, kind.as_pointer())

    first = builder.mul(index, WORD(TILE_ROWS))
    keys = [(r, v) for r in range(height) for v in vectors]
    results = {(r, v): at(p.c, (first, p.c_row), (r, p.c_row), (v, lanes)) for r, v in keys}
    sums = {key: builder.variable(vector, vector(None)) for key in keys}
    for place in results.values():
        builder.prefetch(place, nearest=True)
    with builder.loop(0, p.depth) as k:
        builder.prefetch(at(p.ahead, (builder.mul(index, p.depth), p.ahead_step), (k, p.ahead_step)))
        columns = {v: builder.load(at(p.b, (k, p.b_step), (v, lanes)), align=4) for v in vectors}
        for r in range(height):
            factor = builder.load(at(p.a, (first, p.a_row), (r, p.a_row), (k, p.a_step), kind=builder.real))
            factors = Lanes(builder, builder.splat(factor, target().lanes))
            for v, column in columns.items():
                total = factors * factors.new(column) + factors.new(builder.load(sums[r, v]))
                builder.store(total.value, sums[r, v])
    with builder.if_then(builder.icmp_signed("!=", p.add, WORD(0))):
        for key, place in results.items():
            builder.store(builder.fadd(builder.load(sums[key]), builder.load(place, align=4)), sums[key])
    for key, place in results.items():
        builder.store(builder.load(sums[key]), place, align=4)
