"""The user's own callbacks and loggers, and Lightning's other options."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training.harness import RANDOM, TRAP, assert_same_run, column_of, config_of, result_of, tiny, train

from longlag import LonglagError
from longlag.cli import main
from longlag.training.signals import Interrupted

HOOKS = """
import os, random, signal
import numpy as np
import pytorch_lightning as pl
import torch

class Mine(pl.Callback):
    '''Moves the weights by all that a callback can see or draw, so that any slip in resuming shows.'''

    def __init__(self, kill_at=None):
        self.calls, self.kill_at = 0, kill_at

    def on_train_start(self, trainer, module):
        random.random(), torch.rand(1)

    def on_train_epoch_start(self, trainer, module):
        self.calls += 100

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.calls += 1
        if trainer.global_step == self.kill_at and os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        seen = sum(float(trainer.callback_metrics.get(name, 0)) for name in ("val/loss", "train/loss"))
        drawn = random.random() + np.random.rand() + torch.rand(()).item()
        module.model.readout.bias.detach().add_(1e-4 * (seen + drawn + self.calls + batch_idx))
        self.log("mine/calls", float(self.calls))

    def on_validation_end(self, trainer, module):
        self.calls += 10

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

class Unloadable(pl.Callback):
    def state_dict(self):
        return {"mean": np.float64(1)}

class Logs(pl.Callback):
    def __init__(self, name, on_epoch=False):
        self.name, self.on_epoch = name, on_epoch

    def on_train_batch_end(self, *_):
        self.log_dict({self.name: 7.0}, on_epoch=self.on_epoch, batch_size=1)

    def on_validation_epoch_end(self, *_):
        self.log("val/mine", 8.0, on_epoch=True)

class Accumulates(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.accumulate_grad_batches = 2

class Swaps(pl.Callback):
    '''Validates other weights than it trains, as weight averaging does.'''

    def on_validation_epoch_start(self, trainer, module):
        module.model.readout.bias.detach().add_(8)

    def on_validation_epoch_end(self, trainer, module):
        module.model.readout.bias.detach().sub_(8)
"""
EXPERIMENT = """# @package _global_
defaults:
  - override /scheduler: cosine
optimizer: {_target_: torch.optim.RAdam, lr: 0.01}
scheduler: {warmup: 0.1}
callbacks:
  stop: {_target_: pytorch_lightning.callbacks.EarlyStopping, monitor: val/loss, min_delta: 9, patience: 3}
  mine: {_target_: my_hooks.Mine, kill_at: 13}
loggers:
  csv: {_target_: pytorch_lightning.loggers.CSVLogger, save_dir: "${hydra:runtime.output_dir}", name: csv}
"""
STOCK = "pytorch_lightning.callbacks"


@pytest.fixture(autouse=True)
def _hooks(add_plugin):
    Path("my_hooks.py").write_text(HOOKS)
    yield
    sys.modules.pop("my_hooks", None)


def logged(run, name):
    """By step, over all the versions that a CSVLogger has begun."""
    files = sorted(Path(run).glob("csv/version_*/metrics.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    return {int(row["step"]): float(row[name]) for row in rows if row.get(name)}


def test_an_experiment_of_ones_own_resumes_bit_for_bit_after_kill_9():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(EXPERIMENT)
    words = tiny("experiment=mine", "trainer.max_steps=40", *RANDOM)
    command = [Path(sys.executable).with_name("longlag"), *words, "hydra.run.dir=cut"]
    killed = subprocess.run(command, env=os.environ | {"KILL": "1"}, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert result_of("cut")["steps"] == 10
    for name in ("cut", "whole"):
        assert main([*words, f"hydra.run.dir={name}"]) == 0
    assert_same_run("whole", "cut")
    assert (result_of("cut")["steps"], result_of("cut")["stopped_by"]) == (20, "callback")
    for name in ("train/loss", "train/lr", "val/loss", "test/loss", "gradient_flow/horizon"):
        assert logged("cut", name) == column_of("whole", name) != {}
    assert logged("cut", "mine/calls") == logged("whole", "mine/calls")
    assert column_of("whole", "mine/calls")[6] == 100 + 6 + 10


@pytest.mark.parametrize("parts", [1, 3])
def test_a_signal_between_validations_costs_callbacks_and_loggers_nothing(add_plugin, monkeypatch, parts):
    add_plugin("trap", TRAP)
    overrides = ["cell=trap", "callbacks=lr_monitor", "callbacks.mine._target_=my_hooks.Mine", "loggers=csv"]
    overrides += ["scheduler=linear", f"trainer.accumulate_grad_batches={parts}"]
    train("whole", *overrides)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("TRAP", "SIGTERM")
        train("cut", *overrides)
    train("cut", *overrides)
    assert_same_run("whole", "cut")
    assert logged("cut", "lr-Adam") == logged("whole", "lr-Adam") == column_of("whole", "lr-Adam") != {}


def test_a_run_that_a_callback_stopped_stays_stopped():
    overrides = ["callbacks=early_stopping", "callbacks.early_stopping.patience=1", "optimizer.lr=0"]
    for steps in (10, 30):
        result = train("run", *overrides, f"trainer.max_steps={steps}")
        assert (result["steps"], result["stopped_by"]) == (10, "callback")
    assert train("longer", *overrides, "trainer.max_steps=30", "trainer.min_steps=15")["steps"] == 15
    assert not config_of(overrides[0], "callbacks.early_stopping=null").callbacks


def test_lightnings_checkpoints_and_progress_bar_leave_the_run_as_it_is():
    train("plain")
    overrides = [f"callbacks.keep._target_={STOCK}.ModelCheckpoint", "callbacks.keep.save_last=true"]
    train("run", *overrides, f"callbacks.bar._target_={STOCK}.TQDMProgressBar")
    assert_same_run("plain", "run")
    assert torch.load("run/lightning/checkpoints/last.ckpt", weights_only=True)["global_step"] == 10
    assert "write over" in train("clash", *overrides, "callbacks.keep.dirpath=clash/checkpoints")["error"]


def test_the_best_weights_are_those_that_were_validated():
    metrics = train("run", "callbacks.swap._target_=my_hooks.Swaps")["metrics"]
    assert metrics["val/loss"] > 30 and metrics["test/loss"] > 30


def test_a_state_that_could_not_be_resumed_fails_at_the_first_checkpoint():
    result = train("run", "callbacks.mine._target_=my_hooks.Unloadable")
    assert result["steps"] == 5 and result["error"].startswith("Unloadable has a state_dict()")


@pytest.mark.parametrize("name", ["train/loss", "val/loss"])
def test_a_callback_cannot_write_into_one_of_longlags_columns(name):
    result = train("run", "callbacks.mine._target_=my_hooks.Logs", f"callbacks.mine.name={name}")
    assert result["status"] == "failed" and f"{name!r}, as longlag does" in result["error"]


def test_a_mean_over_the_endless_epoch_is_refused_and_one_over_a_validation_is_not():
    overrides = ["callbacks.mine._target_=my_hooks.Logs", "callbacks.mine.name=train/mine"]
    assert "on_epoch=True" in train("epoch", *overrides, "callbacks.mine.on_epoch=true")["error"]
    train("step", *overrides)
    assert (column_of("step", "train/mine")[4], column_of("step", "val/mine")[5]) == (7, 8)


def test_a_callback_cannot_change_the_accumulation():
    assert "accumulate_grad_batches" in train("run", "callbacks.mine._target_=my_hooks.Accumulates")["error"]


def test_each_job_of_a_sweep_logs_into_its_own_directory(monkeypatch):
    monkeypatch.setattr("longlag.report.write_report", lambda *_, **__: None)
    assert main(["-m", *tiny("loggers=csv", "seed=0,1", "trainer.max_steps=2"), "hydra.sweep.dir=sweep"]) == 0
    for job in ("sweep/0", "sweep/1"):
        assert logged(job, "val/loss") == column_of(job, "val/loss")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("callbacks.mine._target_=my_hoks.Mine", "callbacks.mine: cannot import.*my_hoks"),
        ("callbacks.mine._target_=my_hooks.Mine callbacks.mine.kil_at=1", "'kil_at'. Did you mean 'kill_at'"),
        ("callbacks.mine.patience=1", "callbacks.mine needs a _target_"),
        (f"callbacks.a._target_={STOCK}.StochasticWeightAveraging", "counts epochs.*WeightAveraging"),
        (f"callbacks.a._target_={STOCK}.GradientAccumulationScheduler", "counts epochs.*accumulate_grad"),
        ("loggers.mine._target_=my_hooks.Mine", "must be a subclass of .*Logger"),
        ("optimizer._target_=torch.optim.Adagrad optimizer.betas=[0.9,0.9]", "'betas'"),
        ("optimizer.name=adamm", "optimizer needs a _target_, or a name out of 'adam'"),
        ("optimizer.groups.a.lr=1", "optimizer.groups.a.match is missing"),
        ("scheduler.warmup=1.5", "scheduler.warmup should be a share"),
        ("scheduler.warmup=1.0", "scheduler.warmup should be a share"),
        ("scheduler=cosine scheduler.warmpu=1", "key of scheduler: 'warmpu'. Did you mean 'warmup'"),
        ("scheduler=cosine trainer.max_steps=-1", "needs a length"),
        ("trainer.check_val_every_n_epoch=2", "cannot be set.*val_check_interval"),
    ],
)
def test_a_wrong_target_or_option_is_refused_by_name(overrides, expected):
    with pytest.raises(LonglagError, match=expected):
        config_of(*overrides.split())
