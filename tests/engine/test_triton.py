"""The Triton back end without a GPU: on Triton's interpreter, and compiled for real cards.

Triton chooses between the two when it is imported, so each runs this file in a process of its own.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engine_cells import ODD, arguments, assert_agrees, stock_cell

from longlag import LonglagError, Recurrent
from longlag.engine import fused
from longlag.engine.gpu.program import Program, layouts
from longlag.engine.gpu.rows import Rows
from longlag.engine.gpu.tiles import Tiles
from longlag.engine.plan import make_plan
from longlag.engine.trace import trace

CPU = torch.device("cpu")
CARDS = {80: 166_912, 90: 232_448}  # bytes of shared memory
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def in_a_process(*arguments, **environment):
    environment = os.environ | environment | {"PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run(
        [sys.executable, __file__, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


@needs_triton
@pytest.mark.parametrize("shape", ["rows", "tiles"])
def test_kernels_agree_with_the_eager_loop_on_the_interpreter(shape):
    in_a_process("interpret", shape, TRITON_INTERPRET="1")


@needs_triton
def test_kernels_compile_for_sm_80_and_sm_90():
    in_a_process("compile", TRITON_INTERPRET="0")


def test_the_shape_follows_the_size():
    narrow, wide = (layouts(plan_of(stock_cell("lstm", 3, width)), CARDS[80], "tf32") for width in (128, 129))
    assert isinstance(narrow[0], Rows) and isinstance(wide[0], Tiles)
    with pytest.raises(LonglagError, match="513 does not fit"):
        layouts(plan_of(stock_cell("rnn", 3, 513)), CARDS[80], "tf32")


def plan_of(cell):
    return make_plan(trace(cell, [part.shape[1:] for part in cell.initial_state(1)], CPU), read_next=False)


def interpret(shape):
    from longlag.engine.gpu import kernel

    kernel.layouts = lambda *_: [Rows(1) if shape == "rows" else Tiles(4, "ieee", 2, 4000)]
    kernel.shared_bytes = lambda _: CARDS[90]
    fused._back_end = lambda traced, device: kernel.GpuKernel(traced, device, "ieee")
    fused.verify = lambda *_: None  # the same comparison, and the interpreter is slow
    torch.manual_seed(0)
    cells = [stock_cell(name) for name in ("lstm", "gru", "rnn", "slstm", "indrnn")]
    cells += [stock_cell(name, 18, 37) for name in ("gru_torch", "lru")]
    cells += [
        ODD[name]() for name in ("projected", "norms", "weights_alone", "scalar_state", "swap", "width_one")
    ]
    for cell in cells:
        assert_agrees(cell, *arguments(cell, 3 if shape == "rows" else 19, 4))
    x, layer = torch.randn(2, 5, 3), Recurrent(cells[0], "fused")
    expected = Recurrent(cells[0], "eager")(x)[0]
    weights = list(layer.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights) for y in (layer(x)[0], expected)))
    with torch.no_grad():
        torch.testing.assert_close(layer(x)[0], expected)


def compile_for_cards():
    import triton
    from triton.backends.compiler import GPUTarget

    from longlag.engine.gpu.launcher import load

    for name, width in (("lstm", 47), ("gru", 200)):
        plan = plan_of(stock_cell(name, 10, width))
        for capability, shared in CARDS.items():
            layout = layouts(plan, shared, "tf32")[0]
            kernels = load(Program(plan, layout).source)
            for kernel in (kernels["forward"], kernels["backward"]):
                kinds = {p.name: "i32" if p.do_not_specialize else "*fp32" for p in kernel.params} | {
                    "lengths": "*i64"
                }
                aligned = {
                    (i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds.values()) if "*" in kind
                }
                source = triton.compiler.ASTSource(kernel, kinds, attrs=aligned)
                compiled = triton.compile(
                    source, GPUTarget("cuda", capability, 32), {"num_warps": layout.warps}
                )
                assert compiled.asm["cubin"] and compiled.metadata.shared <= shared
                assert ("mma" in compiled.asm["ptx"]) == isinstance(layout, Tiles)


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_cards}[sys.argv[1]](*sys.argv[2:])
