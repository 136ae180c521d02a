"""A run loses nothing to a mistyped limit, a late signal or wandb, and touches no file of the user's."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import wandb
from training.harness import TRAP, assert_same_run, result_of, rows_of, tiny, train, wandb_records

from longlag import LonglagError
from longlag.cli import main
from longlag.runs import directory, history
from longlag.training import load_run
from longlag.training.callbacks.monitor import Diverged, Monitor
from longlag.training.signals import Interrupted


def test_a_mistyped_limit_keeps_the_results_and_can_be_lowered(add_plugin, monkeypatch):
    add_plugin("trap", TRAP)
    first = train("run", "cell=trap", "trainer.max_steps=7")
    rows = rows_of("run")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("TRAP", "SIGTERM")
        train("run", "cell=trap", "trainer.max_steps=20000000")
    assert result_of("run")["finished_earlier"]["metrics"] == first["metrics"]
    assert (result_of("run/earlier/step_7")["metrics"], rows_of("run/earlier/step_7")) == (
        first["metrics"],
        rows,
    )
    assert load_run("run/earlier/step_7", "last").step == 7
    with pytest.raises(LonglagError, match=r"has trained 15 steps.*run/earlier/step_7"):
        train("run", "cell=trap", "trainer.max_steps=7")
    for steps in (15, 17):
        train("run", "cell=trap", f"trainer.max_steps={steps}")
        train(f"whole_{steps}", "cell=trap", f"trainer.max_steps={steps}")
        assert_same_run("run", f"whole_{steps}")


def test_epochs_can_be_lowered_to_those_done(add_plugin, monkeypatch):
    add_plugin("trap", TRAP)
    Path("text.txt").write_text("some text. " * 12)
    words = ["cell=trap", "task=language_model", "task.path=text.txt", "trainer.max_steps=-1", "cell.at=12"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("TRAP", "SIGTERM")
        train("run", *words, "trainer.max_epochs=1000")
    with pytest.raises(LonglagError, match="no limit can be lower"):
        train("run", *words, "trainer.max_epochs=1")
    assert train("run", *words, "trainer.max_epochs=6")["status"] == "finished"


def test_a_schedule_that_depends_on_the_length_keeps_it(tmp_path):
    train(tmp_path, "scheduler=cosine", "trainer.max_steps=2")
    with pytest.raises(LonglagError, match=r"schedule depends on its length.*init_from="):
        train(tmp_path, "scheduler=cosine", "trainer.max_steps=3")


@pytest.mark.parametrize("where", ["finaliser", "divergence"])
def test_a_signal_whose_exception_is_lost_still_stops_a_sweep(add_plugin, monkeypatch, capsys, where):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def diverge(monitor, *_):
        signal.raise_signal(signal.SIGTERM)
        raise Diverged("val/loss", 1)

    if where == "finaliser":
        monkeypatch.setattr("longlag.training.job._free_finished_jobs", lambda: bool(Garbage()))
    else:
        monkeypatch.setattr(Monitor, "on_validation_end", diverge)
    assert main(["-m", *tiny("seed=0,1", "trainer.max_steps=5"), "hydra.sweep.dir=sweep"]) == 143
    out, err = capsys.readouterr()
    assert "1 not started" in out and "Exception ignored" not in err


def test_bytes_written_grow_in_proportion_to_the_steps(tmp_path, monkeypatch):
    written, replace, tail = [], Path.replace, history.replace_tail
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(
        Path, "replace", lambda new, old: (written.append(new.stat().st_size), replace(new, old))
    )
    monkeypatch.setattr(history, "replace_tail", lambda *a: (written.append(len(a[2])), tail(*a)))
    run, random, totals = directory.RunDirectory(tmp_path), np.random.default_rng(0), {}
    logged = history.History(run)
    for step in range(1, 401):
        logged.log(step, {"gradient_flow/horizon": step})
        logged.log_curves("gradient_flow", step, {"y": random.random(200)})
        logged.save_progress()
        logged.log(step, {"late": random.random()})
        totals[step] = sum(written)
    assert totals[400] < 5 * totals[100], "16 times as many if each save wrote all"
    assert len(pq.read_table(tmp_path / "gradient_flow.parquet")) < 400 * 200

    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("4")  # what a kill leaves of the row of step 401
    resumed = history.History(run)
    resumed.restore(logged.row(400))
    assert (resumed.rows, resumed.curves) == (logged.rows, logged.curves)
    resumed.save()
    assert rows_of(tmp_path) == logged.rows and not list(tmp_path.rglob("*.part"))
    assert len(pq.read_table(tmp_path / "gradient_flow.parquet")) == 400 * 200


def test_a_wandb_that_does_not_start_costs_nothing_and_gets_the_run_later(tmp_path, capsys):
    with mock.patch.object(wandb, "init", side_effect=wandb.Error("no network")) as init:
        assert train(tmp_path, "logger.mode=offline", "trainer.max_steps=7")["status"] == "finished"
        assert train(tmp_path, "logger.mode=offline", "logger.project=other")["status"] == "finished"
    assert init.call_count == 2 and "wandb did not start: no network" in capsys.readouterr().err
    before = result_of(tmp_path)
    train(tmp_path, "logger.mode=null")
    assert result_of(tmp_path) == before
    logged = [row["item"]["_step"] for row in wandb_records(tmp_path)[1]["history"]]
    assert logged == [row["step"] for row in rows_of(tmp_path)]
    with mock.patch.object(wandb, "init") as init:
        train(tmp_path, "logger.mode=offline")
    assert not init.called


def test_the_result_is_final_before_wandb_is_waited_for(tmp_path, monkeypatch, capsys):
    seen, finish = [], wandb.Run.finish

    def time_out(run, **arguments):
        seen.append((result_of(tmp_path)["status"], 0 < run.settings.finish_timeout < 600))
        finish(run, **arguments)
        raise TimeoutError

    monkeypatch.setattr(wandb.Run, "finish", time_out)
    assert train(tmp_path, "logger.mode=offline", "trainer.max_steps=1")["status"] == "finished"
    assert seen == [("finished", True)] and "wandb did not finish" in capsys.readouterr().err


def test_an_offline_run_needs_no_file_outside_its_folder_and_spares_the_users(tmp_path):
    mine = [
        tmp_path / name for name in ("wandb/artifacts/model.pt", "wandb/debug.log", "result.json.partial")
    ]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    for steps in (1, 2):
        train(tmp_path, "logger.mode=offline", f"trainer.max_steps={steps}")
    assert [file.read_text() for file in mine] == ["mine"] * 3
    folder, records = wandb_records(tmp_path)
    assert "artifact" not in records and str(tmp_path) not in str([records["history"], records["files"]])
    table = records["history"][0]["item"]["gradient_flow/unit_table.path"]
    assert (folder / "files" / table).is_file() and table in str(records["files"])


@pytest.mark.parametrize("name", ["multirun.yaml", ".lock", "0/overrides.json", "0/metrics.csv"])
def test_a_sweep_overwrites_nothing_of_the_users(add_plugin, name):
    Path("0").mkdir()
    Path(name).write_text("mine")
    assert main(["-m", *tiny(), "hydra.sweep.dir=."]) == 1
    assert Path(name).read_text() == "mine" and not Path("0/config.yaml").exists()


def test_the_package_imports_no_torch():
    code = (
        "import importlib, pkgutil, sys, longlag.runs as runs;"
        "[importlib.import_module(m.name) for m in pkgutil.iter_modules(runs.__path__, 'longlag.runs.')];"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
