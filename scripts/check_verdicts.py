"""Does the report name the right cause or none, and how often does it call equal cells different?

python scripts/check_verdicts.py [planted|equal] [--seeds N] [--sweeps N] [--out DIR]
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from longlag.cli import main as longlag
from longlag.report.analyse.causes import causes
from longlag.report.analyse.findings import findings
from longlag.report.analyse.grouping import group_runs
from longlag.report.analyse.significance import pair_level
from longlag.report.read.run import Run
from longlag.report.read.runs import read_runs

COMMON = (
    "logger.mode=disabled model.hidden_size=16 trainer.max_steps=400 "
    "trainer.val_check_interval=50 training.stop_after_solved=0"
)
ORDER = "task=temporal_order task.variant=pascanu task.length=40 model.embedding_std=0.1"
RNN = f"{ORDER} cell=rnn cell.init=orthogonal model.hidden_size=32 trainer.max_steps=800"
SGD = "cell.gain=1.2 optimizer=sgd optimizer.lr=0.1"
ADDING = "task=adding task.length=50 optimizer.lr=0.02 cells.gru.chrono=50"
# By name: the causes that would be true to name, and the overrides of each command in the sweep.
PLANTED: dict[str, tuple[set[str], list[str]]] = {
    "small weights": ({"vanishing"}, [f"{RNN} cell.gain=0.3,1.0"]),
    "no gates": ({"vanishing"}, [f"{ADDING} cell=rnn,gru"]),
    "large weights": ({"exploding"}, [f"{RNN} cell.gain=1.0,4.0"]),
    "no clipping": (
        {"exploding"},
        [f"{RNN} {SGD} trainer.gradient_clip_val=null,1"],
    ),
    "truncation": ({"truncation"}, [f"{RNN} training.truncate=null,10"]),
    "two units": ({"capacity"}, [f"{RNN} model.hidden_size=2,32"]),
    "a linear cell": (
        {"capacity"},
        ["task=last_xor task.length=200 optimizer.lr=0.01 cell=gru,lru cells.lru.r_max=0.95"],
    ),
    "bad rates": ({"low rate", "high rate"}, [f"{ADDING} cell=gru optimizer.lr=0.00001,0.02,10"]),
    "a bad rate for another cell": (
        {"low rate"},
        [f"{ADDING} cell=gru", f"{ADDING} cell=gru_torch optimizer.lr=0.00001"],
    ),
    "a crash": ({"crash"}, [f"{ADDING} cell=gru,broken"]),
}
PLUGINS = """
import math
import numpy as np
from torch import nn
from longlag import Batch, Cell, Classification, register_cell, register_task
from longlag.data import Generated

@register_task("last_xor")
class LastXor(Classification, Generated):
    input_size = output_size = 2

    def generate(self, rng, length):
        bits = self.below(rng, 2, self.batch_size, length)
        last_two = np.tile(np.arange(length) >= length - 2, (len(bits), 1))
        return Batch.at_end(bits, bits[:, -2:].sum(1) % 2, relevant=last_two)

    def baseline(self):
        return math.log(2)

@register_cell("broken")
class Broken(Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.input = nn.Linear(input_size, hidden_size)

    def step(self, x, state):
        raise KeyError("a fault in the cell")
"""


def planted(seeds: int) -> bool:
    """Train each sweep in the working directory, and check the causes that the report names."""
    Path("plugins").mkdir(exist_ok=True)
    Path("plugins/planted.py").write_text(PLUGINS)
    sound = True
    for name, (true, commands) in PLANTED.items():
        folder = Path(name.replace(" ", "_"))
        for number, command in enumerate(commands):
            words = f"{COMMON} {command} seed=range({seeds}) hydra.sweep.dir={folder}/{number}"
            # A later value of a key replaces an earlier one.
            overrides = {word.partition("=")[0]: word for word in words.split()}
            with (
                Path("log").open("a") as log,
                contextlib.redirect_stdout(log),
                contextlib.redirect_stderr(log),
            ):
                status = longlag(["-m", *overrides.values()])
            if status > 128:  # a signal
                sys.exit(status)
        groups = group_runs(read_runs([folder]))
        (finding,) = findings(groups)
        named = {cause.kind for cause in causes(groups, pair_level(groups)) if cause.kind}
        named |= {"crash" for reason in finding.reasons if "a crash" in reason}
        # "setting" only points at the one key that differs, which is the planted one.
        verdict = "WRONG" if named - true - {"setting"} else "named" if named & true else "declined"
        sound &= verdict != "WRONG"
        print(f"{name}: {verdict}", finding.result, *finding.reasons, sep="\n    ", flush=True)
    return sound


def equal(sweeps: int) -> bool:
    """Simulate sweeps in which every cell and rate draws its results from one distribution."""
    rng, worst = np.random.default_rng(0), 0.0
    print("outcome          cells  rates  seeds  sweeps with a claim")
    shapes = (2, 1, 3), (2, 1, 6), (2, 1, 12), (3, 1, 10), (3, 3, 14)
    for solvable, (cells, rates, seeds) in itertools.product((False, True), shapes):
        claims = 0
        for _ in range(sweeps):
            reasons = findings(group_runs(_simulated(rng, solvable, cells, rates, seeds)))[0].reasons
            claims += any(reason.startswith(("Significant", "Why")) for reason in reasons)
        worst = max(worst, claims / sweeps)
        outcome = "all or nothing" if solvable else "a skewed loss"
        print(f"{outcome:<15}{cells:>7}{rates:>7}{seeds:>7}  {claims / sweeps:.1%}", flush=True)
    return bool(worst <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / sweeps))


def _simulated(rng: np.random.Generator, solvable: bool, cells: int, rates: int, seeds: int) -> list[Run]:
    runs, luck = [], rng.normal(size=seeds)
    for cell, rate, seed in itertools.product(range(cells), range(rates), range(seeds)):
        loss = float(np.exp(0.5 * luck[seed] + rng.normal()))
        solved = loss < 1 if solvable else None
        result = {"metrics.val/loss": loss, "metrics.test/loss": loss, "solved": solved}
        result["solved_at_step"] = 100 * int(1 + 5 * loss) if solved else None
        config = {"cell.name": f"c{cell}", "task.name": "t", "optimizer.lr": 10.0**-rate, "seed": seed}
        runs.append(Run(Path(f"{cell}-{rate}-{seed}"), "finished", config, result))
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=("planted", "equal"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sweeps", type=int, default=1000)
    parser.add_argument("--out", type=Path, help="keep the planted runs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        os.chdir(out)
        passed = arguments.only == "equal" or planted(arguments.seeds)
        passed &= arguments.only == "planted" or equal(arguments.sweeps)
    sys.exit(not passed)
