"""Tiny runs, and readers of what they leave behind."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import hydra
import pyarrow.parquet as pq
import torch

from longlag.cli.hydra.compose import resolve, store_groups
from longlag.training.job import run_job

TINY = [
    "engine=eager",
    "task.length=6",
    "task.batch_size=4",
    "model.hidden_size=5",
    "trainer.max_steps=12",
    "trainer.val_check_interval=5",
    "trainer.log_every_n_steps=2",
    "trainer.limit_val_batches=2",
    "trainer.limit_test_batches=2",
    "probe.every=4",
    "logger.mode=disabled",
]
RANDOM = ["model.num_layers=2", "model.dropout=0.3", "training.weight_noise=0.05"]

TRAP = """
import os, signal
import torch
from torch import nn
from longlag import Cell, register_cell

@register_cell("trap")
class Trap(Cell):
    '''A plain RNN. In its training batch number `at`, it does what `does` or the variable TRAP says.'''

    def __init__(self, input_size: int, hidden_size: int, at: int = 8, does: str = "") -> None:
        super().__init__(input_size, hidden_size)
        self.at, self.does, self.batches = at, does, 0
        self.linear = nn.Linear(input_size + hidden_size, hidden_size)

    def initial_state(self, batch_size):
        self.batches += self.training
        state = super().initial_state(batch_size)
        does = self.does or os.environ.get("TRAP")
        if not (self.training and does and self.batches == self.at):
            return state
        if does == "raise":
            raise RuntimeError("planted fault")  # planted
        if does == "exit":
            raise SystemExit(0)
        if does == "nan":
            return (state[0] + torch.nan,)
        os.kill(os.getpid(), getattr(signal, does))
        return state

    def step(self, x, state):
        return (torch.tanh(self.linear(torch.cat([x, state[0]], 1))),)
"""


def tiny(*overrides):
    """The tiny run's overrides, less those that the given ones replace."""
    return list({word.partition("=")[0]: word for word in (*TINY, *overrides)}.values())


def config_of(*overrides):
    store_groups()
    words = tiny(*overrides)
    with hydra.initialize_config_module("longlag.conf", version_base="1.3"):
        return resolve(hydra.compose("config", words), words)


def train(path, *overrides):
    return run_job(config_of(*overrides), Path(path))


def start(*arguments, **options):
    """The command, in a process group of its own."""
    command = [sys.executable, "-m", "longlag", *map(str, arguments)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def result_of(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(Path(path, "result.json").read_text(), parse_constant=refuse)


def rows_of(path):
    with Path(path, "metrics.csv").open(newline="") as file:
        return [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]


def column_of(path, name):
    return {int(row["step"]): row[name] for row in rows_of(path) if name in row}


def weights_of(path, name="last"):
    return torch.load(Path(path, "checkpoints", f"{name}.ckpt"), weights_only=True)["state_dict"]


def assert_same_run(one, other):
    """Weights, metrics and curves agree bit for bit."""
    for name in ("last", "best"):
        torch.testing.assert_close(weights_of(one, name), weights_of(other, name), rtol=0, atol=0)
    assert Path(one, "metrics.csv").read_text() == Path(other, "metrics.csv").read_text()
    assert pq.read_table(Path(one, "gradient_flow.parquet")) == pq.read_table(
        Path(other, "gradient_flow.parquet")
    )
    results = [
        {k: v for k, v in result_of(path).items() if "seconds" not in k and k != "swept"}
        for path in (one, other)
    ]
    assert results[0] == results[1]


def wandb_records(path):
    """The folder of a run's one offline wandb run, and its records by type."""
    (file,) = Path(path).glob("wandb/offline-run-*/run-*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    records = {}
    for line in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
        record = json.loads(line)
        records.setdefault(record["type"], []).append(record[record["type"]])
    return file.parent, records
