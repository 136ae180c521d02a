"""The functions that generated GPU kernels call. Each tensor has one element a thread."""

import triton
import triton.language as tl

from longlag.engine.gpu import ptx

GATHERED = tl.constexpr(512)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return ptx.reciprocal(1.0 + ptx.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The usual formula cancels near zero, so a fitted polynomial takes over there.
    s = x * x
    near = -0.33333289 + s * (0.13331613 + s * (-0.053753689 + s * (0.020684544 - s * 0.0057560923)))
    far = 1.0 - 2.0 * ptx.reciprocal(1.0 + ptx.exp2(x * 2.8853900817779268))
    return tl.where(s < 0.38, x + x * s * near, far)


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
    return a % b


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
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def given(place: tl.tensor) -> tl.tensor:
    """Whether an optional argument is there."""
    return place.to(tl.int64) != 0


@triton.jit
def dot4(w: tl.tuple, x: tl.tuple, total: tl.tensor) -> tl.tensor:
    return tl.fma(w[3], x[3], tl.fma(w[2], x[2], tl.fma(w[1], x[1], tl.fma(w[0], x[0], total))))


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    return ptx.tf32(x).to(tl.float32, bitcast=True)


@triton.jit
def gather(source: tl.tensor, order: tl.tensor, weights: tl.tensor, size: int) -> None:
    """A kernel: `weights = source[order]`. The complement of an index asks for the nearest tf32."""
    place = tl.program_id(0) * GATHERED + tl.arange(0, GATHERED)
    index = tl.load(order + place, place < size, 0)
    value = tl.load(source + tl.maximum(index, ~index))
    tl.store(
        weights + place,
        tl.where(index < 0, rounded(value), value),
        place < size,
    )


# A block product is a warp's `[16 columns, 16 rows] @ [16 rows, 8 samples]`, added to `total`. Thread 4g + q
# has rows 4q to 4q + 3: of sample g in `x`, and of columns g and g + 8, in turn, in `low` and `high`. It gets
# samples 2q and 2q + 1 of column g, then of column g + 8.


@triton.jit
def quad_place(g: tl.tensor, q: tl.tensor) -> tl.tensor:
    """Where in a block's shared memory that thread's four sums go, in bytes."""
    return (q * 8 + (g ^ q * 2)) * 16


@triton.jit
def tf32_block(low: tl.tuple, high: tl.tuple, x: tl.tuple, total: tl.tuple) -> tl.tuple:
    # Tensor cores round a sum towards zero, so the long one is kept out of them.
    zero = tl.full(x[0].shape, 0.0, tl.float32)
    part = ptx.mma(high, x[2], x[3], ptx.mma(low, x[0], x[1], (zero, zero, zero, zero)))
    return total[0] + part[0], total[1] + part[1], total[2] + part[2], total[3] + part[3]


@triton.jit
def of_sample(x: tl.tuple, thread: tl.tensor, turn: tl.constexpr) -> tl.tuple:
    """This thread's rows of sample 2q xor `turn`. `ieee_block` takes all eight turns as its `x`."""
    distance = (thread % 4 * 8 ^ turn * 4 ^ thread) & 28
    return (
        ptx.shuffle(x[0], distance),
        ptx.shuffle(x[1], distance),
        ptx.shuffle(x[2], distance),
        ptx.shuffle(x[3], distance),
    )


@triton.jit
def ieee_block(low: tl.tuple, high: tl.tuple, x: tl.tuple, total: tl.tuple) -> tl.tuple:
    near, far = (low[0], low[2], high[0], high[2]), (low[1], low[3], high[1], high[3])
    return (
        _over_quad(near, x, 0, total[0]),
        _over_quad(near, x, 1, total[1]),
        _over_quad(far, x, 0, total[2]),
        _over_quad(far, x, 1, total[3]),
    )


@triton.jit
def _over_quad(w: tl.tuple, x: tl.tuple, odd: tl.constexpr, total: tl.tensor) -> tl.tensor:
    zero = tl.full(total.shape, 0.0, tl.float32)
    pair = dot4(w, x[odd], zero) + ptx.shuffle(dot4(w, x[2 + odd], zero), 1)
    return total + (
        pair + ptx.shuffle(dot4(w, x[4 + odd], zero), 2) + ptx.shuffle(dot4(w, x[6 + odd], zero), 3)
    )
