"""Stand-ins for a GPU, on which CPU tensors take the GPU back end."""

import contextlib
import re
import subprocess
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np
import ptx_emulator
import torch
import triton

from longlag.engine import fused, kernels
from longlag.engine.gpu import build
from longlag.engine.gpu.card import Card
from longlag.engine.gpu.rows import kernel as row_kernel
from longlag.engine.trace.reads import Reads
from longlag.engine.trace.tracer import trace

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Emulated(Card):
    """Compiles as for a real card, and runs the PTX on the emulator, after any `edit` of its text."""

    capability: int = 90
    multiprocessors: int = 132
    edit: Callable[[str], str] = str

    def launch(self, compiled, grid, arguments, count=None):
        kernel = ptx_emulator.parse(self.edit(compiled.asm["ptx"]), compiled.metadata.shared)
        for ending in [()] if count is None else np.ndindex(count):
            ptx_emulator.launch(kernel, grid, [*arguments, *ending])


@dataclass(frozen=True)
class Interpreted(Card):
    """Runs plain Triton as it is written. Triton must have been imported with TRITON_INTERPRET=1."""

    capability: int = 90
    multiprocessors: int = 132

    def compile(self, kernel, *_, **__):
        return kernel

    def launch(self, compiled, grid, arguments):
        with np.errstate(all="ignore"):
            compiled[grid](*arguments)


@contextlib.contextmanager
def running_on(card, precision="ieee", layout=None, guarded=False):
    """New kernels are built for this card, and row kernels in this layout if one is given. Gives their list.

    The comparison at first use is left out unless `guarded` is set, as tests make a stricter one.
    """
    built = []

    def for_card(step, device):
        built.append(build.kernel_for(step, device, card, precision))
        return built[-1]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(kernels, _build=for_card, _kernels=OrderedDict()))
        if layout:
            stack.enter_context(mock.patch.object(row_kernel, "layouts", lambda *_: [layout]))
        if not guarded:
            stack.enter_context(mock.patch.object(fused, "verify", lambda *_: None))
        # This fills new tensors with NaN, so that an element that no kernel wrote shows.
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)
        yield built


def step_of(cell):
    return trace(cell, [part.shape[1:] for part in cell.initial_state(1)], CPU, Reads()).step


def kernel_for(cell, card):
    return build.kernel_for(step_of(cell), CPU, card, "ieee")


def assert_plain_and_without_spills(cell, capability):
    for recurrence in kernel_for(cell, Card(capability, 100)).recurrences:
        for compiled in map(recurrence.compiled, ("forward", "backward")):
            assert "inline_asm" not in compiled.asm["ttir"]
            assert stack_bytes(compiled) == 0


def stack_bytes(compiled):
    """Registers spill to a thread's stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])
