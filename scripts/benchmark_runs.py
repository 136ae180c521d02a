"""The sections of benchmark.py that time whole training commands, each in a new process."""

import csv
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
STEPS, LENGTH, BATCH, WIDTH = 400, 300, 48, 96
SHAPE = f"task.length={LENGTH} task.batch_size={BATCH} model.hidden_size={WIDTH}"
MINUTES = {
    "medium": SHAPE,
    "long": f"{SHAPE} task.length=3000",
    "long_narrow": "task.length=10000 model.hidden_size=32",
    "wide_stack": "task.length=1000 model.hidden_size=256 model.num_layers=2",
    "short_narrow": "task.length=20 model.hidden_size=16",
}
HEAVY = ("torch", "pytorch_lightning", "wandb")

# A plugin is the one way into an unchanged command. This one tells the time after the first update.
CLOCK = """\
import pathlib, time
from torch.optim.optimizer import register_optimizer_step_post_hook

def note(*_):
    pathlib.Path("first_step").write_text(repr(time.time()))

register_optimizer_step_post_hook(note)
"""


INTERPRETERS = [sys.executable]
"""`step` takes turns between these, each with its own installation of longlag."""


def python(*arguments: object, cwd: str = ".", interpreter: str = sys.executable) -> tuple[float, str]:
    """The seconds that a new interpreter takes, and what it wrote to stderr."""
    start = time.perf_counter()
    done = subprocess.run([interpreter, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stderr


def command(line: str, cwd: str = ".") -> float:
    return python("-m", "longlag", *line.split(), cwd=cwd)[0]


def spread(times: list[float]) -> str:
    ends = f" ({min(times):.1f} to {max(times):.1f})" if len(times) > 1 else ""
    return f"{statistics.median(times):.1f} s{ends}"


def race(rounds: int) -> None:
    """400 steps with all defaults, beside a PyTorch script that logs nothing."""
    for cell, peer in ("gru", "GRU"), ("lstm", "LSTM"):
        command(f"cell={cell} {SHAPE} task.length=4 trainer.max_steps=1 logger.mode=disabled")  # compiles
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(command(f"cell={cell} {SHAPE} trainer.max_steps={STEPS}"))
            theirs.append(python(SCRIPTS / "bare_pytorch.py", peer, STEPS, LENGTH, BATCH, WIDTH)[0])
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"cell={cell} {spread(ours)}, nn.{peer} {spread(theirs)}: {ratio:.2f}x")


def step(rounds: int) -> None:
    """A step so small that the trainer is most of it, with its share of validation, probes and files."""
    line = f"{MINUTES['short_narrow']} trainer.max_steps=2000 hydra.run.dir=small"
    times: dict[str, list[float]] = {interpreter: [] for interpreter in INTERPRETERS}
    for _ in range(rounds):
        for interpreter, taken in times.items():
            shutil.rmtree("small", ignore_errors=True)
            python("-m", "longlag", *line.split(), interpreter=interpreter)
            result = json.loads(Path("small/result.json").read_text())
            taken.append(1e3 * result["seconds"] / result["steps"])
    for interpreter, taken in times.items():
        print(f"{interpreter}: {statistics.median(taken):.2f} ms ({min(taken):.2f} to {max(taken):.2f})")


def quickstart(rounds: int) -> None:
    """The quickstart's nine runs and their report. Run it once beforehand, to compile the kernels."""
    print(spread([command("experiment=quickstart") for _ in range(rounds)]))


def start(rounds: int) -> None:
    """The time to the first training step, and what the light commands import."""
    Path("clocked/plugins").mkdir(parents=True)
    Path("clocked/plugins/clock.py").write_text(CLOCK)
    times = []
    for _ in range(1 + rounds):  # the first fills the kernel cache
        shutil.rmtree("clocked/run", ignore_errors=True)
        began = time.time()
        command("trainer.max_steps=1 hydra.run.dir=run", cwd="clocked")
        times.append(float(Path("clocked/first_step").read_text()) - began)
    print(f"first step after {spread(times[1:])}")
    for line in "--help", "list", "report clocked/run":
        taken, log = python("-X", "importtime", "-m", "longlag", *line.split())
        imported = {row.rpartition("|")[2].strip().partition(".")[0] for row in log.splitlines()}
        heavy = ", ".join(name for name in HEAVY if name in imported) or "none"
        print(f"{line.split()[0]} {taken:.1f} s; of {', '.join(HEAVY)} it imports {heavy}")


def share(_: int) -> None:
    """The part of a run of one minute that goes to the default probes and logging."""
    for name, sizes in MINUTES.items():
        command(f"{sizes} task.length=4 trainer.max_steps=1 logger.mode=disabled")  # compiles
        line = f"{sizes} trainer.max_steps=-1 trainer.max_time=00:00:00:55 hydra.run.dir={name}"
        taken, _log = python(__file__, *line.split())
        spent = json.loads(Path("spent.json").read_text())
        with Path(name, "metrics.csv").open(newline="") as file:
            probed = [row["step"] for row in csv.DictReader(file) if row["gradient_flow/horizon"]]
        parts = ", ".join(f"{part} {seconds:.1f} s" for part, seconds in spent.items())
        part = sum(spent.values()) / taken
        print(f"{sizes}\n  {probed[-1]} steps and {len(probed)} probes in {taken:.0f} s; {parts}: {part:.1%}")


def _train_with_stopwatches(arguments: list[str]) -> int:
    """Two runs of a minute differ by more than what is to be measured, so time the parts within one."""
    from longlag.cli import main
    from longlag.runs.history import History
    from longlag.training.callbacks.monitor import Monitor
    from longlag.training.callbacks.probe import Probe

    began = time.perf_counter()
    from longlag.training.tracking.tracker import Tracker

    spent = {"probes": 0.0, "wandb": time.perf_counter() - began, "files": 0.0}

    def watch(part: str, owner: type, name: str) -> None:
        method = getattr(owner, name)

        def watched(*given: object) -> object:
            began = time.perf_counter()
            result = method(*given)
            spent[part] += time.perf_counter() - began
            return result

        setattr(owner, name, watched)

    watch("probes", Probe, "measure")
    watch("files", Monitor, "log_window")
    watch("files", History, "save")
    for name in "__init__", "send", "finish":
        watch("wandb", Tracker, name)
    status = main(arguments)
    Path("spent.json").write_text(json.dumps(spent))
    return status


if __name__ == "__main__":
    sys.exit(_train_with_stopwatches(sys.argv[1:]))
