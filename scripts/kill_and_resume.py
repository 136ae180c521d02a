"""Kill a sweep at random moments, and check that it ends exactly as one that was left alone.

python scripts/kill_and_resume.py [--kills 50] [--seed 0] [OVERRIDE ...]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch

# Dropout and weight noise draw random numbers, and frequent validation makes many kills land in a write.
SWEEP = """
    -m cell=gru,lstm task.length=20 model.hidden_size=16 model.num_layers=2 model.dropout=0.2
    training.weight_noise=0.02 trainer.max_steps=1003 trainer.val_check_interval=7 trainer.log_every_n_steps=3
    trainer.limit_val_batches=1 probe.every=90
""".split()  # noqa: SIM905


def start(sweep: Path, overrides: list[str]) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "longlag", *SWEEP, *overrides, f"hydra.sweep.dir={sweep}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, text=True, start_new_session=True)


def outcome(run: Path) -> dict[str, Any]:
    """Everything in a run's directory that does not depend on the clock."""
    result = json.loads((run / "result.json").read_text())
    (log,) = run.glob("wandb/offline-run-*/run-*.wandb")
    inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(log)]
    records = map(json.loads, subprocess.check_output(inspect, text=True).splitlines())
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    found = {
        "result.json": {name: value for name, value in result.items() if "seconds" not in name},
        "metrics.csv": (run / "metrics.csv").read_bytes(),
        "gradient_flow.parquet": pq.read_table(run / "gradient_flow.parquet"),
        "wandb": [
            (row["_step"], row.get("train/loss"), row.get("gradient_flow/unit_table.sha256")) for row in rows
        ],
    }
    for name in ("best.ckpt", "last.ckpt"):
        weights = torch.load(run / "checkpoints" / name, weights_only=True)["state_dict"]
        found[name] = {key: value.numpy().tobytes() for key, value in weights.items()}
    return found


def kill_once(sweep: Path, overrides: list[str], rng: random.Random) -> str | None:
    """Start the sweep and signal it. Returns the signal's name, or None if the sweep ended first."""

    def saved() -> list[int]:
        return [file.stat().st_mtime_ns for file in sweep.glob("*/checkpoints/last.ckpt")]

    before, process = saved(), start(sweep, overrides)
    if rng.random() < 0.2:  # while it starts, or restores
        time.sleep(rng.uniform(0, 6))
    else:
        while saved() == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 1.5))
    if process.poll() == 0:
        return None
    if process.returncode is not None:
        sys.exit(f"The sweep failed by itself, with status {process.returncode}.")
    number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    # A terminal sends Ctrl-C to the whole process group; `kill` reaches one process.
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    return number.name if process.wait() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on SIG_IGN
    rng, kills = random.Random(arguments.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        if start(Path(folder, "alone"), arguments.overrides).wait():
            sys.exit("The undisturbed sweep failed.")
        expected = {run.parent.name: outcome(run.parent) for run in Path(folder).glob("alone/*/result.json")}
        while kills.total() < arguments.kills:
            sweep = Path(tempfile.mkdtemp(dir=folder))
            while kills.total() < arguments.kills and (name := kill_once(sweep, arguments.overrides, rng)):
                kills[name] += 1
            if start(sweep, arguments.overrides).wait():
                sys.exit("The sweep did not resume.")
            for job, files in expected.items():
                if differing := [
                    name for name, found in outcome(sweep / job).items() if found != files[name]
                ]:
                    sys.exit(f"Job {job} differs in {', '.join(differing)}.")
            print(f"Equal bit for bit after {kills.total()} kills: {dict(kills)}", flush=True)


if __name__ == "__main__":
    main()
