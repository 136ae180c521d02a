"""The GPU instructions that Triton has no words for. Each argument has one element a thread, or is a number.

Triton's interpreter cannot run these, so the tests run the compiled PTX on an emulator.
"""

import triton
import triton.language as tl

_QUAD = tl.constexpr((tl.float32,) * 4)


@triton.jit
def shared_memory(size: tl.constexpr) -> tl.tensor:
    """The address of `size` bytes that the program's threads share."""
    text: tl.constexpr = "{.shared .align 16 .b8 room[$1]; mov.u32 $0, room;}"
    return tl.inline_asm_elementwise(text, "=r,n", [size], tl.int32, False, 1)


@triton.jit
def put(address: tl.tensor, offset: int, x: tl.tensor, mask: tl.tensor) -> None:
    text: tl.constexpr = "@$4 st.shared.f32 [$1+$2], $3;"
    tl.inline_asm_elementwise(text, "=r,r,n,f,b", [address, offset, x, mask], tl.int32, False, 1)


@triton.jit
def put4(address: tl.tensor, offset: int, x: tl.tuple, mask: tl.tensor) -> None:
    text: tl.constexpr = "@$3 st.shared.v4.f32 [$1+$2], {$4, $5, $6, $7};"
    arguments = [address, offset, mask, x[0], x[1], x[2], x[3]]
    tl.inline_asm_elementwise(text, "=r,r,n,b,f,f,f,f", arguments, tl.int32, False, 1)


@triton.jit
def get(address: tl.tensor, offset: int) -> tl.tensor:
    text: tl.constexpr = "ld.shared.f32 $0, [$1+$2];"
    return tl.inline_asm_elementwise(text, "=f,r,n", [address, offset], tl.float32, False, 1)


@triton.jit
def get4(address: tl.tensor, offset: int) -> tl.tuple:
    text: tl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4+$5];"
    return tl.inline_asm_elementwise(text, "=f,=f,=f,=f,r,n", [address, offset], _QUAD, False, 1)


@triton.jit
def load4(place: tl.tensor, offset: int, mask: tl.tensor) -> tl.tuple:
    """Four floats from global memory, or zeros. Unlike Triton's load, it stays where the call stands."""
    text: tl.constexpr = (
        "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; "
        "@$6 ld.global.L1::evict_last.v4.f32 {$0, $1, $2, $3}, [$4+$5];"
    )
    return tl.inline_asm_elementwise(text, "=f,=f,=f,=f,l,n,b", [place, offset, mask], _QUAD, False, 1)


@triton.jit
def prefetch(place: tl.tensor, mask: tl.tensor) -> None:
    tl.inline_asm_elementwise("@$2 prefetch.global.L2 [$1];", "=r,l,b", [place, mask], tl.int32, False, 1)


@triton.jit
def shuffle(x: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """The value of the thread whose number is this one's xor `distance`, which is below 32."""
    text: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return tl.inline_asm_elementwise(text, "=f,f,r", [x, distance], tl.float32, False, 1)


@triton.jit
def mma(a: tl.tuple, b0: tl.tensor, b1: tl.tensor, c: tl.tuple) -> tl.tuple:
    """A warp's `[16, 8] @ [8, 8] + [16, 8]` on tensor cores. It ignores the last 13 bits of `a` and `b`."""
    text: tl.constexpr = (
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    arguments = [a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]]
    return tl.inline_asm_elementwise(text, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", arguments, _QUAD, False, 1)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    """Without the instructions for results under 1e-38, as is `reciprocal`."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
