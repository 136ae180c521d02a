"""What the kernels of both plans hold: their source, and the tables for weights and their gradients."""

import torch
from torch import Tensor

from longlag.engine.cpu.codegen import native
from longlag.engine.cpu.moves import Tables
from longlag.engine.cpu.shared import gather
from longlag.engine.emit.weights import Packer, Unpacker
from longlag.engine.graph import Indices, Step

# For floats of each size, the relative error over a few steps that is beyond rounding.
_TOLERANCES = {4: 1e-3, 8: 1e-10}


class CpuKernel:
    def __init__(
        self, step: Step, source: str, packer: Packer, tables: Tables, sums: list[tuple[Indices, Indices]]
    ) -> None:
        self.step, self.tolerance, self._source = step, _TOLERANCES[step.float_bytes], source
        self._order = packer.order(len(step.trainable), torch.device("cpu"))
        self._tables = tables.tensor()
        self._unpack = Unpacker(step.trainable, sums, torch.device("cpu"))

    def source(self, batch: int) -> str:
        return self._source

    def fall_back(self, batch: int) -> bool:
        return False

    def _routine(self, name: str, source: str = "") -> int:
        return native.routine(name, source or self._source, self.step.float_bytes)

    def _constants_gradient(self, sums: Tensor) -> Tensor:
        """From each thread's sums."""
        return self._unpack(gather(sums, self._unpack.source))
