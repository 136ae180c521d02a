"""Times each kind of GPU kernel beside cuDNN, the chunkwise form and the eager loop, and states the goals.

    python scripts/benchmark_gpu.py [--rehearse]

Forward plus backward, at torch's default precision. `benchmark_engine.py --device cuda` has more sizes.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence

import chunkwise_peers
import torch
from benchmark_engine import INPUTS, PEERS, Call, Shape, layer, side_by_side, training_step
from benchmark_matrix_states import CELLS
from torch import Tensor

import longlag

SHAPES: list[Shape] = [(500, 32, 64), (500, 19, 97), (300, 128, 256), (200, 64, 512)]
MATRIX_SHAPES: list[Shape] = [(256, 32, 64), (512, 16, 256)]
HEADS = 4
GOALS = {"cuDNN": 2.0, "eager": 30.0}
Calls = Callable[[Shape, str], dict[str, Call]]


def vector_state(name: str, shape: Shape, device: str) -> dict[str, Call]:
    modules = {"fused": layer(name, shape[2])}
    if name in PEERS:
        modules["cuDNN"] = PEERS[name](INPUTS, shape[2], batch_first=True)
    modules["eager"] = layer(name, shape[2], "eager")
    return {label: training_step(module, shape, device) for label, module in modules.items()}


def matrix_state(name: str, shape: Shape, device: str) -> dict[str, Call]:
    length, batch, width = shape
    cell = CELLS[name](width, width // HEADS).to(device)
    x, d_y = torch.randn(2, batch, length, width, device=device)
    fused, eager = longlag.Recurrent(cell, "fused"), longlag.Recurrent(cell, "eager")
    outputs: dict[str, Callable[[], Tensor]] = {
        "fused": lambda: fused(x)[0],
        "chunkwise": lambda: getattr(chunkwise_peers, name)(cell, x, 64),
        "eager": lambda: eager(x)[0],
    }
    torch.testing.assert_close(outputs["fused"](), outputs["chunkwise"](), atol=1e-2, rtol=1e-2)

    def with_backward(output: Callable[[], Tensor]) -> Call:
        return lambda: torch.autograd.grad(output(), list(cell.parameters()), d_y)

    return {label: with_backward(output) for label, output in outputs.items()}


def table(name: str, calls: Calls, shapes: Sequence[Shape], device: str) -> Iterator[str]:
    yield f"\n{name}"
    ratios: dict[str, list[float]] = {}
    for shape in shapes:
        found = calls(shape, device)
        ours, *others = side_by_side(list(found.values()), device)
        for label, seconds in zip(list(found)[1:], others, strict=True):
            ratios.setdefault(label, []).append(seconds / ours)
        yield f"  {shape!s:17}{1e3 * ours:9.2f} ms" + "".join(
            f"  {k} {r[-1]:6.2f}x" for k, r in ratios.items()
        )
    for label, column in ratios.items():
        mean = statistics.geometric_mean(column)
        goal = (
            f"; the goal of {GOALS[label]:g}x is {'met' if mean >= GOALS[label] else 'missed'}"
            if label in GOALS
            else ""
        )
        yield f"  over {label}: geometric mean {mean:.2f}x, worst {min(column):.2f}x{goal}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="try this script on a CPU, at one tiny size")
    device = "cpu" if parser.parse_args().rehearse else "cuda"
    torch.manual_seed(0)
    where = torch.cuda.get_device_name() if device == "cuda" else "a CPU, so that no figure here is a GPU's"
    print(
        f"torch {torch.__version__} on {where}; (length, batch, width), and how many times as long peers take"
    )
    kinds = [
        (vector_state, [*PEERS, "lem"], SHAPES),
        (matrix_state, ["mlstm", "mamba2", "mamba", "gated_deltanet"], MATRIX_SHAPES),
    ]
    for kind, names, shapes in kinds:
        for name in names:
            sizes = shapes if device == "cuda" else [(8, 2, 16)]
            for line in table(name, functools.partial(kind, name), sizes, device):
                print(line, flush=True)
