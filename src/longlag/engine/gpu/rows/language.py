"""The functions that only row kernels call. Each tensor has one element a thread."""

import triton
import triton.language as tl

from longlag.engine.gpu.functions import tanh_given
from longlag.engine.gpu.rows import ptx

GATHERED = tl.constexpr(512)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return ptx.reciprocal(1.0 + ptx.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return tanh_given(x, 1.0 - 2.0 * ptx.reciprocal(1.0 + ptx.exp2(x * 2.8853900817779268)))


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
    """The nearest tf32. Cutting the rest off would shrink a gradient at every step.

    The instruction for this is missing before sm_80, where `gather` has to compile too.
    """
    nearest = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, nearest.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def gather(source: tl.tensor, order: tl.tensor, weights: tl.tensor, size: int) -> None:
    """A kernel: `weights = source[order]`. The complement of an index asks for the nearest tf32."""
    place = tl.program_id(0) * GATHERED + tl.arange(0, GATHERED)
    index = tl.load(order + place, place < size, 0)
    value = tl.load(source + tl.maximum(index, ~index))
    tl.store(weights + place, tl.where(index < 0, rounded(value), value), place < size)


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
