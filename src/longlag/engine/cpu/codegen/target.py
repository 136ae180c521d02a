"""The processor that kernels are built for, and the vector width and tile shape that suit it."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

TILE_ROWS = 4


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int
    """Floats in a vector register."""
    tile_vectors: int
    """A product accumulates `TILE_ROWS` rows of this many vectors in registers."""

    def panels(self, columns: int) -> list[int]:
        """The widths of the panels into which a product's columns are cut."""
        left, widths = -(-columns // self.lanes), []
        while left:
            widths.append(panel_vectors(left, self.tile_vectors))
            left -= widths[-1]
        return [self.lanes * width for width in widths]


def panel_vectors(left: int, most: int) -> int:
    """The next panel's width. The last two share what is left, as one vector cannot fill the units."""
    return left if left <= most else min(most, (left + 1) // 2)


@functools.cache
def target() -> Target:
    """The host, or what the variables that Numba also reads say."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    host = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", host)
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        features = features.replace("+avx", "-avx")
    triple, enabled = llvm.get_process_triple(), features.split(",")
    # AVX-512 and NEON have 32 vector registers, the others 16.
    if "+avx512f" in enabled:
        return Target(triple, cpu, features, 16, 4)
    if "+avx2" in enabled or "+avx" in enabled:
        return Target(triple, cpu, features, 8, 3)
    return Target(triple, cpu, features, 4, 2 if triple.startswith("x86") else 4)
