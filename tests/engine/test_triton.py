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
from engine_cells import ODD, Written, arguments, assert_agrees, stock_cell

from longlag import LonglagError, Recurrent
from longlag.engine.gpu.layouts import layouts
from longlag.engine.gpu.program import Program
from longlag.engine.gpu.rows import Rows
from longlag.engine.gpu.tiling import Tiles
from longlag.engine.plan.rows.plan import make_plan
from longlag.engine.trace.reads import Reads
from longlag.engine.trace.tracer import trace

CARDS = {80: 108, 90: 132}  # multiprocessors
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def in_a_process(*arguments, **environment):
    environment = os.environ | environment | {"PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run(
        [sys.executable, __file__, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


@needs_triton
@pytest.mark.parametrize("kernels", ["rows", "tiles", "calls"])
def test_kernels_agree_with_the_eager_loop_on_the_interpreter(kernels):
    in_a_process(kernels, TRITON_INTERPRET="1")


@needs_triton
def test_kernels_compile_for_sm_80_and_sm_90():
    in_a_process("compile", TRITON_INTERPRET="0")


def test_the_shape_follows_the_size():
    narrow, wide = (layouts(plan_of(stock_cell("lstm", 3, width)), 32, 132, "tf32") for width in (64, 256))
    assert isinstance(narrow[0], Rows) and isinstance(wide[0], Tiles)
    with pytest.raises(LonglagError, match="does not fit"):
        layouts(plan_of(stock_cell("lstm", 3, 2600)), 32, 132, "tf32")


def plan_of(cell):
    shapes = [part.shape[1:] for part in cell.initial_state(1)]
    return make_plan(trace(cell, shapes, torch.device("cpu"), Reads()).step, for_gpu=True)


def interpret(layout, cells, batch, floor=2e-6):
    import simulated_gpu

    simulated_gpu.install(layout)
    for cell in cells:
        assert_agrees(cell, *arguments(cell, batch, 3), floor=floor)


def odd(*names):
    return [ODD[name]() for name in names]


def rows():
    interpret(Rows(1), [stock_cell("gru", 3, 37), *odd("projected", "norms", "width_one")], 3)
    cells = [stock_cell(name) for name in ("lstm", "rnn", "slstm", "indrnn")]
    interpret(
        Rows(4), [*cells, stock_cell("gru_torch", 18), *odd("weights_alone", "scalar_state", "swap")], 3
    )


def tiles():
    diagonal = Written(lambda s, x, h: (s.p * h + s.w(x)).tanh(), hidden_size=37)
    cells = [stock_cell("lstm", 3, 37), stock_cell("gru", 18), diagonal, *odd("norms", "scalar_state")]
    interpret(Tiles(8, 3, "tf32"), cells, 11, floor=2e-3)
    interpret(Tiles(32, 1, "tf32"), odd("projected"), 19, floor=2e-3)
    # More programs than a sample has threads.
    normed = Written(lambda s, x, h: (s.w(x) + h).softmax(1), hidden_size=133)
    interpret(Tiles(32, 9, "tf32"), [normed], 2, floor=2e-3)
    interpret(Tiles(16, 2, "ieee"), [stock_cell("rnn", 3, 21)], 13)


def calls():
    """The ways of calling, with an input that is multiplied in the loop, before it, and not at all."""
    frozen, bare = stock_cell("rnn"), Written(lambda s, x, h: (x * h + s.u(h)).tanh(), 20, 20)
    frozen.input.requires_grad_(False)
    for cell in (stock_cell("lstm", 3, 7), stock_cell("lstm", 18, 7), frozen, bare):
        interpret(Rows(1), [cell], 2)
        x, weights = torch.randn(3, 2, cell.input_size).transpose(0, 1), [*cell.parameters()]
        weights = [weight for weight in weights if weight.requires_grad]
        fused, eager = (Recurrent(cell, engine)(x)[0] for engine in ("fused", "eager"))
        for options in ({"retain_graph": True}, {"create_graph": True}):
            gradients = (
                torch.autograd.grad(y.sum(), weights, allow_unused=True, **options) for y in (fused, eager)
            )
            torch.testing.assert_close(*gradients)
        with torch.no_grad():
            torch.testing.assert_close(Recurrent(cell, "fused")(x)[0], eager)


def compile_for_cards():
    from triton.backends.compiler import GPUTarget

    from longlag.engine.gpu import language
    from longlag.engine.gpu.launcher import compiled, load

    for capability, multiprocessors in CARDS.items():
        target = GPUTarget("cuda", capability, 32)
        assert compiled(language.gather, 4, target=target).asm["cubin"]
        for name, width, precision in (("lstm", 47, "tf32"), ("gru", 260, "tf32"), ("rnn", 330, "ieee")):
            plan = plan_of(stock_cell(name, 10, width))
            layout = layouts(plan, 8, multiprocessors, precision)[0]
            kernels = load(Program(plan, layout).source)
            for kernel in (kernels["forward"], kernels["backward"]):
                code = compiled(kernel, layout.warps, target).asm
                assert code["cubin"] and "convert_layout" not in code["ttgir"]
                assert ("mma.sync" in code["ptx"]) == (name == "gru")


if __name__ == "__main__":
    torch.manual_seed(0)
    {"rows": rows, "tiles": tiles, "calls": calls, "compile": compile_for_cards}[sys.argv[1]]()
