"""Times fused layers beside their peers: forward plus backward in float32, in turns, in one process.

    python scripts/benchmark_engine.py [--device cuda] [SECTION ...]

Run nothing else meanwhile. For a tuned allocator, set MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import torch
from torch import nn

import longlag
from longlag.models.layers import Engine

Shape = tuple[int, int, int]  # length, batch, width
Call = Callable[[], object]
INPUTS = 10
SHAPES: dict[str, list[Shape]] = {
    "cpu": [
        (100, 16, 32), (2000, 128, 32), (777, 33, 47), (300, 64, 64), (1000, 19, 97), (500, 64, 128),
        (150, 101, 150), (200, 32, 256), (130, 23, 389), (100, 16, 512), (100, 128, 512),
    ],
    "cuda": [
        (200, 16, 32), (2000, 256, 32), (777, 33, 47), (1000, 32, 64), (2000, 19, 97), (1000, 64, 128),
        (300, 201, 150), (1000, 128, 256), (450, 23, 389), (500, 64, 512), (200, 256, 512),
    ],
}  # fmt: skip
PEERS = {"lstm": nn.LSTM, "gru_torch": nn.GRU, "rnn": nn.RNN}
PEAK_KIB = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
UNTUNED = ["gru", "lem", "lstm_layernorm", "slstm"]


def side_by_side(calls: Sequence[Call], device: str, seconds: float = 0.4) -> list[float]:
    """Each call's median time in seconds, over at least three rounds after one to warm up."""

    def timed(call: Call) -> float:
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for call in calls:
        timed(call)
    rounds: list[list[float]] = []
    while len(rounds) < 3 or sum(map(sum, rounds)) < seconds:
        rounds.append([timed(call) for call in calls])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def training_step(module: nn.Module, shape: Shape, device: str, last_only: bool = False) -> Call:
    length, batch, width = shape
    x, d_y = (
        torch.randn(batch, length, INPUTS, device=device),
        torch.randn(batch, length, width, device=device),
    )
    if last_only:
        d_y[:, :-1] = 0
    weights = list(module.to(device).parameters())
    return lambda: torch.autograd.grad(module(x)[0], weights, d_y)


def layer(name: str, width: int, engine: Engine = "fused") -> nn.Module:
    return longlag.Recurrent(longlag.make_cell(name, INPUTS, width), engine)


def graphed(call: Call) -> Call:
    """The call replayed as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()

    def replay(inputs: Call = call) -> None:  # the call keeps the graph's inputs alive
        graph.replay()

    return replay


def table(title: str, shapes: Sequence[Shape], calls: Callable[[Shape], Sequence[Call]], device: str) -> None:
    """The first call's time, then each other's with its ratio."""
    print(f"\n{title}")
    ratios = []
    for shape in shapes:
        ours, *peers = side_by_side(calls(shape), device)
        ratios.append([peer / ours for peer in peers])
        print(f"  {shape!s:17}{1e3 * ours:9.2f} ms", *(f"{1e3 * p:9.2f} ms {p / ours:6.2f}x" for p in peers))
    for column in zip(*ratios, strict=True):
        print(
            f"  geometric mean {statistics.geometric_mean(column):.2f}x, worst {min(column):.2f}x", flush=True
        )


def peers(device: str) -> None:
    for name, kind in PEERS.items():

        def calls(shape: Shape, name: str = name, kind: Callable[..., nn.Module] = kind) -> list[Call]:
            modules = layer(name, shape[2]), kind(INPUTS, shape[2], batch_first=True)
            return [training_step(module, shape, device) for module in modules]

        table(f"{name} against nn.{kind.__name__}", SHAPES[device], calls, device)


def untuned(device: str, shapes: Sequence[Shape] = (), names: Sequence[str] = UNTUNED) -> None:
    for name in names:

        def calls(shape: Shape, name: str = name) -> list[Call]:
            steps = [
                training_step(layer(name, shape[2], engine), shape, device) for engine in ("fused", "eager")
            ]
            if device == "cuda":
                steps.append(graphed(training_step(layer(name, shape[2], "eager"), shape, device)))
            return steps

        title = f"{name} against its eager loop{', and that as a CUDA graph' * (device == 'cuda')}"
        table(title, shapes or SHAPES[device][::2], calls, device)


def edges(device: str) -> None:
    untuned(device, [(300, 1, 32), (300, 1, 256), (30, 1, 1024), (30, 32, 1024)], ["lstm", "gru"])


def small_batches(device: str) -> None:
    def calls(shape: Shape) -> list[Call]:
        modules = layer("lstm", shape[2]), nn.LSTM(INPUTS, shape[2], batch_first=True)
        return [training_step(module, shape, device) for module in modules]

    shapes = [(300, 1, 450), (200, 2, 768), (250, 3, 400), (150, 6, 555), (100, 8, 1024)]
    table("lstm at small batches against nn.LSTM", shapes, calls, device)


def million(device: str) -> None:
    print("\nlstm at batch 4 and width 24: microseconds a step, and MiB beyond the input and the output")
    for length in (8000, 1_000_000):
        (seconds,) = side_by_side([training_step(layer("lstm", 24), (length, 4, 24), device)], device)
        module = "longlag.Recurrent(longlag.make_cell('lstm', 10, 24))"
        setup = f"x, module = torch.randn(4, {length}, 10), {module}\nmodule(x[:, :2])[0].sum().backward()"
        extra = fresh_process(setup, PEAK_KIB) / 1024 - 4 * length * 24 * 4 / 2**20
        print(f"  length {length:<10}{1e6 * seconds / length:6.2f}{extra:6.0f}")


def ceiling(device: str) -> None:
    print("\nlstm's share of the rate of a large matrix product, the better of MKL's and oneDNN's")
    size = 2048
    dense = torch.randn(size, size)
    packed = dense.to_mkldnn()
    for shape in (shape for shape in SHAPES[device] if shape[2] >= 128):
        length, batch, width = shape
        calls = [training_step(layer("lstm", width), shape, device), lambda: dense @ dense]
        ours, *products = side_by_side([*calls, lambda: nn.functional.linear(packed, packed)], device, 2)
        rate, best = (
            2 * length * batch * 4 * width * (3 * width + 2 * INPUTS) / ours,
            2 * size**3 / min(products),
        )
        print(f"  {shape!s:17}{rate / 1e9:6.0f} of {best / 1e9:.0f} GFLOP/s {rate / best:5.0%}")


def vanishing(device: str) -> None:
    def calls(shape: Shape) -> list[Call]:
        return [
            training_step(layer("rnn", shape[2]), shape, device, last_only) for last_only in (False, True)
        ]

    table(
        "rnn with a loss at every step, against a vanishing gradient",
        [(200, 32, 64), (300, 64, 128)],
        calls,
        device,
    )


def scan(device: str) -> None:
    from jax_peers import scan_step

    for name in PEERS:

        def calls(shape: Shape, name: str = name) -> list[Call]:
            return [training_step(layer(name, shape[2]), shape, device), scan_step(name, *shape, INPUTS)]

        table(f"{name} against jax.lax.scan", SHAPES[device][::2], calls, device)


def fresh_process(setup: str, measure: str, cache: str = "") -> float:
    """How far the expression `measure` rises over one forward and backward pass of what `setup` defines."""
    code = f"""import time, torch, longlag
{setup}
before = {measure}
module(x)[0].sum().backward()
print({measure} - before)"""
    environment = os.environ | ({"LONGLAG_CACHE": cache} if cache else {})
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def compiling(device: str) -> None:
    print("\nthe first call in a new process: compiled, and from the cache")
    for name, width in (("lstm", 32), ("lstm", 512), ("lstm_layernorm", 128)):
        cell = f"longlag.make_cell({name!r}, 10, {width})"
        setup = f"x, module = torch.randn(16, 10, 10), longlag.Recurrent({cell})"
        with tempfile.TemporaryDirectory() as cache:
            print(
                f"  {name:15}{width:4}",
                *(f"{fresh_process(setup, 'time.perf_counter()', cache):6.2f} s" for _ in range(2)),
            )


def memory(device: str) -> None:
    print("\npeak memory at batch 16 and width 64: lstm, and nn.LSTM")
    modules = (
        "longlag.Recurrent(longlag.make_cell('lstm', 10, 64))",
        "torch.nn.LSTM(10, 64, batch_first=True)",
    )
    for length in (2000, 20_000):
        setups = [f"x, module = torch.randn(16, {length}, 10), {m}\nmodule(x[:, :2])" for m in modules]
        print(
            f"  length {length:<10}",
            *(f"{fresh_process(setup, PEAK_KIB) / 1024:6.0f} MiB" for setup in setups),
        )


SECTIONS = {
    f.__name__: f
    for f in (peers, untuned, edges, small_batches, ceiling, vanishing, compiling, memory, million, scan)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; scan needs jax")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; (length, batch, width)")
    for section in arguments.sections or list(SECTIONS)[: 2 if arguments.device == "cuda" else -1]:
        SECTIONS[section](arguments.device)
