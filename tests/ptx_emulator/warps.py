"""The instructions that a warp's 32 threads carry out together. Each array has one value a thread."""

import numpy as np

from ptx_emulator.memory import WARP


def shuffle(mode, values, operand):
    lane = np.arange(len(values)) % WARP
    source = {"bfly": lane ^ operand, "idx": operand}[mode] % WARP
    return values[np.arange(len(values)) - lane + source]


def multiply_tf32(a, b, c):
    """`mma.m16n8k8`, from the registers of each matrix.

    With thread 4g + q at [g, q] of a tile of 8 by 4, A is [[a0, a2], [a1, a3]] and B is [b0, b1] transposed.
    The result's registers hold the even and the odd columns of its upper half, and then of its lower half.
    """
    a0, a1, a2, a3, b0, b1 = ((bits & 0xFFFFE000).view(np.float32).reshape(-1, 8, 4) for bits in (*a, *b))
    product = np.block([[a0, a2], [a1, a3]]).astype(np.float64) @ np.block([b0, b1]).swapaxes(1, 2)
    parts = [half[:, :, odd::2].ravel() for half in np.split(product, 2, axis=1) for odd in (0, 1)]
    return [(part + addend).astype(np.float32) for part, addend in zip(parts, c, strict=True)]


def matrix_addresses(row_addresses, matrix):
    """For `ldmatrix` and `stmatrix`: thread 4g + q has word q of the row that thread 8 * matrix + g names."""
    lane = np.arange(len(row_addresses)) % WARP
    return shuffle("idx", row_addresses, 8 * matrix + lane // 4) + 4 * (lane % 4)
