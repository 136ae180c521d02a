"""What generated GPU kernels call. It all runs on Triton's interpreter too, so nothing is from libdevice."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The usual formula cancels near zero, so Lambert's continued fraction takes over there.
    s = x * x
    near = s < 0.39
    grown = tl.exp2(tl.minimum(x, 10.0, propagate_nan=tl.PropagateNan.ALL) * 2.8853900817779268)
    top = tl.where(near, x * (945.0 + s * (105.0 + s)), grown - 1.0)
    return top / tl.where(near, 945.0 + s * (420.0 + s * 15.0), grown + 1.0)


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
def row_sum(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, x, 0.0), -1, keep_dims=True)


@triton.jit
def row_max(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    # tl.max drops NaN, and the sum brings it back.
    return tl.max(tl.where(inside, x, -float("inf")), -1, keep_dims=True) + row_sum(x, inside & (x != x))


@triton.jit
def quads(threads: tl.constexpr, lanes: tl.constexpr, chunks: tl.constexpr) -> tl.tensor:
    """Offsets, `[thread, chunk, 4]`, that deal runs of four floats to each group of `lanes` threads."""
    lane = tl.arange(0, threads)[:, None, None] % lanes
    return (tl.arange(0, chunks)[None, :, None] * lanes + lane) * 4 + tl.arange(0, 4)[None, None, :]


@triton.jit
def lane_sum(x: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Give each thread the sum over its group of `lanes` neighbours."""
    if lanes > 1:
        groups = tl.reshape(x, (x.shape[0] // lanes, lanes))
        x = tl.reshape(tl.broadcast_to(tl.sum(groups, 1, keep_dims=True), groups.shape), x.shape)
    return x


@triton.jit
def rounded(x: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """The nearest tf32. Tensor cores would cut the rest off, and so shrink a gradient at every step."""
    if precision == "tf32":
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def prefetch(place: tl.tensor) -> None:
    """Start fetching into the second-level cache."""
    if not _INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [place], tl.int32, False, 1)


@triton.jit
def gather_rounded(
    flat: tl.tensor, order: tl.tensor, out: tl.tensor, size: int, precision: tl.constexpr
) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(flat + tl.load(order + i, i < size, 0))
    tl.store(out + i, rounded(values, precision), i < size)
