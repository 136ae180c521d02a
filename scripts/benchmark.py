"""Times every feature on a small input and on one ten times as large, and whole runs.

    python scripts/benchmark.py [--rounds N] [SECTION ...]

It makes its own data and works in a temporary directory. Run nothing else meanwhile.
benchmark_engine.py compares the layers with their peers.
"""

import argparse
import contextlib
import io
import itertools
import os
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import benchmark_flow
import benchmark_runs
import torch
from benchmark_files import FORMATS, made

import longlag
from longlag.cli import main
from longlag.registry import tasks
from longlag.training import load_run

Call = Callable[[], object]
TOO_STEEP = 15
"""Ten times the input may take this much longer before the row is marked."""


def compare(name: str, at_scale: Callable[[int], Call], rounds: int) -> None:
    """Print the best time at each scale. The small call has a round more, which imports and compiles."""
    small, large = (
        min(map(benchmark_flow.seconds, [at_scale(scale)] * count))
        for scale, count in ((1, rounds + 1), (10, rounds))
    )
    mark = "  WORSE THAN LINEAR" if large > TOO_STEEP * small else ""
    print(f"{name:<52}{small * 1e3:9.2f} ms{large * 1e3:10.2f} ms{large / small:6.1f}x{mark}")


def run(line: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main(line.split()):
            sys.exit(f"longlag {line} failed.")


def commands(rounds: int) -> None:
    """Each command without its start-up, which the section `start` has."""
    fresh = itertools.count()

    def train(options: str) -> str:
        folder = f"run{next(fresh)}"
        run(f"{options} hydra.run.dir={folder}")
        return folder

    def row(name: str, action: Callable[[str], object], line: Callable[[int], str]) -> None:
        compare(name, lambda scale: partial(action, line(scale)), rounds)

    studies = {}

    def sweep(jobs: int) -> None:
        studies[jobs] = train(f"-m seed=range({jobs}) task.length=20 trainer.max_steps=10")

    row("train 50 steps: length 50, 500", train, lambda n: f"task.length={50 * n} trainer.max_steps=50")
    row("train at length 50: 50, 500 steps", train, lambda n: f"task.length=50 trainer.max_steps={50 * n}")
    compare("sweep and report: 2, 20 jobs", lambda n: partial(sweep, 2 * n), rounds)
    row("report: 2, 20 runs", run, lambda n: f"report {studies[2 * n]}")
    compare("load_runs: 2, 20 runs", lambda n: lambda: longlag.load_runs(studies[2 * n]).metrics, rounds)
    row("probe: length 30, 300", run, lambda n: f"probe {studies[2]}/0 --length {30 * n}")
    row("check: width 16, 160", run, lambda n: f"check lstm --hidden-size {16 * n}")
    for name, rows in ("texts.csv", 1000), ("history.csv", 3000):
        model = train(f"task={FORMATS[name][0]} task.path={made(name, 1)} trainer.max_steps=1")
        lines = {n: f"predict {model} {made(name, n)}" for n in (1, 10)}
        row(f"predict {name}: {rows}, {10 * rows} rows", run, lines.__getitem__)
    options = "task.length=5 trainer.max_steps=1 engine=eager model.hidden_size="
    row("load_run: width 16, 160", load_run, lambda n: train(f"{options}{16 * n}"))


def layers(rounds: int) -> None:
    """The Python layer, forward and backward: an LSTM of width 64 on 32 sequences of 100 and 1,000 steps."""

    def step(model: Any, x: torch.Tensor, lengths: torch.Tensor | None, train: bool) -> None:
        with torch.set_grad_enabled(train):
            y, _ = model(x, lengths=lengths)
        if train:
            y.sum().backward()

    def at_scale(model: Any, padded: bool, train: bool, scale: int) -> Call:
        lengths = torch.randint(1, 100 * scale + 1, (32,)) if padded else None
        return partial(step, model, torch.randn(32, 100 * scale, 10), lengths, train)

    cell = longlag.make_cell("lstm", 10, 64)
    fused = longlag.Recurrent(cell)
    stack = longlag.Stack([fused, longlag.Recurrent(longlag.make_cell("lstm", 64, 64))])
    for name, options in {
        "Recurrent": (fused, False, True),
        "Recurrent with lengths": (fused, True, True),
        "Recurrent, forward alone": (fused, False, False),
        "Recurrent, eager": (longlag.Recurrent(cell, "eager"), False, True),
        "Stack of two": (stack, False, True),
    }.items():
        compare(name, partial(at_scale, *options), 3 * rounds)


def _first_batch(name: str, path: str) -> longlag.Task:
    task = longlag.make_task(name, path=path)
    task.batch("train", 0, 0)
    task.baseline()
    return task


def readers(rounds: int) -> None:
    """From `make_task` to the first batch and the baseline, for each format."""

    def at_scale(file: str, scale: int) -> Call:
        return partial(_first_batch, FORMATS[file][0], made(file, scale))

    for file, (name, _) in FORMATS.items():
        compare(f"{name}: {file}", partial(at_scale, file), rounds)


def memory(_: int) -> None:
    """The most that Python and NumPy hold while each format is read, at one and ten times the size."""
    for file, (name, _writer) in FORMATS.items():
        peaks = []
        for path in [made(file, scale) for scale in (1, 1, 10)]:  # the first round imports
            tracemalloc.start()
            _first_batch(name, path)
            peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
            tracemalloc.stop()
        print(f"{f'{name}: {file}':<52}{peaks[1]:9.1f} MB{peaks[2]:10.1f} MB{peaks[2] / peaks[1]:6.1f}x")


def batches(rounds: int) -> None:
    """Twenty batches of 32: at lengths 100 and 1,000, or from a file and one ten times as large."""
    files = {name: file for file, (name, _) in reversed(FORMATS.items())}

    def at_scale(name: str, scale: int) -> Call:
        if name in files:
            task = _first_batch(name, made(files[name], scale))
        else:
            task = longlag.make_task(name, length=100 * scale)
        return lambda: [task.batch("train", 0, step) for step in range(20)]

    for name in tasks.all():
        compare(name, partial(at_scale, name), 3 * rounds)


def diagnostics(_: int) -> None:
    """Each diagnostic of an LSTM of width 32, on 16 sequences."""
    benchmark_flow.diagnostics()


def flow(_: int) -> None:
    """`gradient_flow` beside the float64 loop with `retain_grad`, and its memory at 50,000 steps."""
    benchmark_flow.loop()
    benchmark_flow.memory()


RUNS = [getattr(benchmark_runs, name) for name in ("start", "step", "quickstart", "race", "share")]
SECTIONS = {
    part.__name__: part for part in (*RUNS, flow, commands, layers, diagnostics, readers, memory, batches)
}

if __name__ == "__main__":
    listing = "\n".join(f"  {name:<13}{section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"sections:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="by default all")
    parser.add_argument("--rounds", type=int, default=3, help="how often to repeat a measurement")
    parser.add_argument(
        "--against", action="append", default=[], metavar="PYTHON", help="another installation, for `step`"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not set(arguments.sections) <= set(SECTIONS):
        parser.error(f"give at least one round, and sections among {', '.join(SECTIONS)}")
    os.environ["WANDB_MODE"] = "offline"
    benchmark_runs.INTERPRETERS += map(os.path.abspath, arguments.against)
    for chosen in arguments.sections or SECTIONS:
        print(f"\n{chosen}: {SECTIONS[chosen].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            SECTIONS[chosen](arguments.rounds)
