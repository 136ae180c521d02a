"""Compiles generated source for a card with Triton, and launches it."""

import functools
import hashlib
import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

Argument = Tensor | int | None
"""A kernel sees a tensor as its address, and None as a null pointer."""


@functools.cache
def load(source: str) -> dict[str, Any]:
    """The names that generated source defines. Triton reads a kernel's text back, through `linecache`."""
    name = f"<longlag kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "longlag_kernel"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


@dataclass(frozen=True)
class Card:
    """All that kernels ask of a GPU. Compiling needs none."""

    capability: int
    """90 for sm_90."""
    multiprocessors: int

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80

    def compile(
        self, kernel: Any, kinds: Mapping[str, str], warps: int, fp_fusion: bool, registers: int | None = None
    ) -> Any:
        """Arguments that `kinds` does not name point to floats. `registers` is the most for a thread.

        Triton's own call would compile again for some lengths and alignments. Here the code that was compared
        with the eager loop serves every call. The default of `fp_fusion` differs between Triton's versions.
        """
        source = triton.compiler.ASTSource(
            kernel, {name: kinds.get(name, "*fp32") for name in kernel.arg_names}
        )
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": fp_fusion, "maxnreg": registers}
        return triton.compile(source, GPUTarget("cuda", self.capability, 32), options)

    def launch(
        self,
        compiled: Any,
        grid: tuple[int, int, int],
        arguments: Sequence[Argument],
        count: int | None = None,
    ) -> None:
        """Once, or `count` times with the launch's number as one more argument."""
        # Triton would ask the driver about each tensor, but takes an address as it is.
        numbers = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
        with torch.cuda.device_of(next(a for a in arguments if isinstance(a, Tensor))):
            run = compiled[grid]
            if count is None:
                run(*numbers)
            for launch in range(count or 0):
                run(*numbers, launch)
