"""Times layers with a matrix state, projections included, beside their parallel forms in torch.

    python scripts/benchmark_matrix_states.py [CELL ... | wide | memory | compiling]

Forward plus backward in float32, with the input's gradient. The peer is the fastest of the eager loop and the
parallel form at each of three chunk sizes. Run nothing else meanwhile.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable

import chunkwise_peers
import torch
from benchmark_engine import PEAK_KIB, Call, fresh_process, side_by_side
from torch import Tensor

import longlag

Shape = tuple[int, int, int, int]  # width, head size, batch, length
SHAPES: list[Shape] = [
    (64, 16, 64, 128), (84, 28, 19, 333), (128, 32, 32, 256), (128, 64, 16, 1024), (200, 40, 27, 200),
    (256, 64, 16, 512),
]  # fmt: skip
WIDE: list[Shape] = [(256, 128, 16, 256)]
CELLS: dict[str, Callable[[int, int], longlag.Cell]] = {
    "gated_deltanet": lambda w, k: longlag.make_cell("gated_deltanet", w, w, heads=w // k),
    "mlstm": lambda w, k: longlag.make_cell("mlstm", w, w, heads=2 * w // k),
    "mamba2": lambda w, k: longlag.make_cell("mamba2", w, w, heads=2 * w // k, d_state=k),
    "mamba": lambda w, k: longlag.make_cell("mamba", w, w),
    "kda": lambda w, k: chunkwise_peers.KDA(w, w, w // k),
}
CHUNKS = {"mamba": [0], "kda": [4, 8, 16]}
_EAGER_STEPS = 16


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(name: str, shape: Shape) -> float:
    width, head, batch, length = shape
    cell, parallel = CELLS[name](width, head), getattr(chunkwise_peers, name)
    x, d_y = torch.randn(batch, length, width, requires_grad=True), torch.randn(batch, length, width)
    fused, eager = longlag.Recurrent(cell, "fused"), longlag.Recurrent(cell, "eager")
    torch.testing.assert_close(fused(x[:2])[0], parallel(cell, x[:2], 16), atol=1e-3, rtol=1e-3)

    def training(layer: Callable[[Tensor], Tensor], steps: int = length) -> Call:
        inputs = [x, *cell.parameters()]
        return lambda: torch.autograd.grad(
            layer(x if steps == length else x[:, :steps]), inputs, d_y[:, :steps]
        )

    chunks = CHUNKS.get(name, [16, 32, 64])
    peers = {
        f"chunks of {c}" if c else "parallel scan": training(functools.partial(parallel, cell, chunk=c))
        for c in chunks
    }
    times = {label: seconds(call) for label, call in peers.items()}
    # A few steps show whether the eager loop can be the fastest. All of them would take most of the time.
    peers["eager"] = training(lambda x: eager(x)[0])
    times["eager"] = seconds(training(lambda x: eager(x)[0], _EAGER_STEPS)) * length / _EAGER_STEPS
    best = min(times, key=times.__getitem__)
    ours, peer = side_by_side([training(lambda x: fused(x)[0]), peers[best]], "cpu", 0)
    print(f"  {shape!s:21}{1e3 * ours:8.1f} ms{1e3 * peer:9.1f} ms {peer / ours:6.2f}x  {best}", flush=True)
    return peer / ours


def table(name: str, shapes: list[Shape]) -> None:
    print(f"\n{name}")
    ratios = [compare(name, shape) for shape in shapes]
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


def memory() -> None:
    setup = """module = longlag.Recurrent(longlag.make_cell("gated_deltanet", 128, 128, heads=4))
x = torch.randn(256, 256, 128)
module(x[:, :2])[0].sum().backward()"""
    print(f"\nbatch 256, length 256, 4 heads of 32: {fresh_process(setup, PEAK_KIB) / 1024:.0f} MiB in all")


def compiling() -> None:
    print("\nthe first call in a new process, compiling")
    for name, width in (("gated_deltanet", 128), ("mlstm", 128), ("gated_deltanet", 1024), ("mlstm", 1024)):
        cell = f"longlag.make_cell({name!r}, {width}, {width})"
        setup = f"x, module = torch.randn(2, 10, {width}), longlag.Recurrent({cell}, 'fused')"
        with tempfile.TemporaryDirectory() as cache:
            print(
                f"  {name:15}{width:5}{fresh_process(setup, 'time.perf_counter()', cache):6.1f} s", flush=True
            )


def wide() -> None:
    for name in ("gated_deltanet", "mlstm", "mamba2", "kda"):
        table(name, WIDE)


if __name__ == "__main__":
    sections = {name: functools.partial(table, name, SHAPES) for name in CELLS}
    sections |= {section.__name__: functools.partial(section) for section in (wide, memory, compiling)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}")
    torch.manual_seed(0)
    # Subnormal numbers would slow the peers, and kernels flush them anyway.
    torch.set_flush_denormal(True)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; (width, head size, batch, length)")
    for section in parser.parse_args().sections or sections:
        sections[section]()
