"""Nothing is lost: signals, faults, a full disk, and a directory that belongs to another run."""

import errno
import math
import os
import signal

import pytest
import torch
from training.harness import (
    RANDOM,
    TRAP,
    assert_same_run,
    column_of,
    config_of,
    result_of,
    rows_of,
    train,
    wandb_records,
    weights_of,
)

from longlag import LonglagError
from longlag.runs.directory import RunDirectory, locked
from longlag.training import load_run
from longlag.training.job import run_job
from longlag.training.signals import Interrupted


def snapshot(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.mark.parametrize(("name", "parts", "steps"), [("SIGTERM", 1, 8), ("SIGINT", 3, 3)])
def test_a_signal_saves_the_step_and_the_run_goes_on_unchanged(add_plugin, monkeypatch, name, parts, steps):
    add_plugin("trap", TRAP)
    overrides = ["cell=trap", f"trainer.accumulate_grad_batches={parts}", "logger.mode=offline", RANDOM[2]]
    train("whole", *overrides)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("TRAP", name)
        train("cut", *overrides)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert (result_of("cut")["status"], result_of("cut")["steps"]) == ("interrupted", steps)
    train("cut", *overrides)
    assert_same_run("whole", "cut")
    _, records = wandb_records("cut")
    assert [row["item"]["_step"] for row in records["history"]] == [row["step"] for row in rows_of("whole")]


@pytest.mark.parametrize("first", [0, 3, 7, 10])
def test_an_extended_run_equals_a_longer_one(tmp_path, first):
    (tmp_path / "text.txt").write_text("a carried state must survive as well. " * 9)
    overrides = ["task=language_model", f"task.path={tmp_path}/text.txt", *RANDOM]
    train(tmp_path / "long", *overrides)
    assert train(tmp_path / "short", *overrides, f"trainer.max_steps={first}")["status"] == "finished"
    train(tmp_path / "short", *overrides)
    assert_same_run(tmp_path / "long", tmp_path / "short")


def test_a_full_disk_at_any_write_leaves_whole_files_and_a_run_that_resumes(tmp_path, monkeypatch):
    config = config_of("cell=rnn", "trainer.max_steps=7", *RANDOM)
    left, fsync = math.inf, os.fsync

    def fill_up(descriptor):
        nonlocal left
        left -= 1
        if left < 0:
            os.ftruncate(descriptor, max(os.fstat(descriptor).st_size - 3, 0))
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    left = 1000
    run_job(config, tmp_path / "whole")
    writes = 1000 - left
    for allowed in range(2, writes):
        path, left = tmp_path / str(allowed), allowed
        result = run_job(config, path)
        assert result["status"] == "failed" and "No space left" in result["error"]
        assert result_of(path)["status"] == "running"
        assert not list(path.rglob("*.partial"))
        for checkpoint in path.glob("checkpoints/*.ckpt"):
            load_run(path, checkpoint)
        left = math.inf
        run_job(config, path)
        assert_same_run(tmp_path / "whole", path)


def test_a_finished_run_is_skipped_and_another_config_is_refused(tmp_path, capsys):
    result = train(tmp_path)
    before = snapshot(tmp_path)
    assert train(tmp_path)["metrics"] == result["metrics"]
    assert "done earlier" in capsys.readouterr().out
    with pytest.raises(
        LonglagError, match=r"seed is 0 there and 1 now; optimizer.lr is 0.003 there and 0.1 now"
    ):
        train(tmp_path, "optimizer.lr=0.1", "seed=1", "trainer.max_steps=20")
    with pytest.raises(LonglagError, match=r"trainer.max_steps is 12 there and 11 now"):
        train(tmp_path, "trainer.max_steps=11")
    with pytest.raises(LonglagError, match=r"config: cell.name is 'lstm' there and 'rnn' now\. "):
        train(tmp_path, "cell=rnn")
    with locked(tmp_path), pytest.raises(LonglagError, match="in use by another"):
        train(tmp_path, "trainer.max_steps=20")
    assert snapshot(tmp_path) == before


def test_a_config_of_some_other_program_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1\n")
    with pytest.raises(LonglagError, match="not the config of a longlag run"):
        train(tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine: 1\n"


def test_changed_data_is_refused(tmp_path):
    overrides = ["task=language_model", f"task.path={tmp_path}/text.txt"]
    assert train(tmp_path / "run", *overrides[:1], "task.path=misspelt.txt")["status"] == "failed"
    (tmp_path / "text.txt").write_text("some text. " * 20)
    assert train(tmp_path / "run", *overrides)["status"] == "finished", "a run that never began is replaced"
    (tmp_path / "text.txt").write_text("more text. " * 20)
    with pytest.raises(LonglagError, match=r"data .* has changed"):
        train(tmp_path / "run", *overrides)


def test_a_fault_leaves_its_traceback_and_the_run_resumes_once_it_is_gone(add_plugin, monkeypatch, tmp_path):
    add_plugin("trap", TRAP)
    line = next(number for number, text in enumerate(TRAP.splitlines(), 1) if "# planted" in text)
    train("whole", "cell=trap")
    with monkeypatch.context() as patch:
        patch.setenv("TRAP", "raise")
        train("cut", "cell=trap")
    assert (result_of("cut")["status"], result_of("cut")["steps"]) == ("failed", 7)
    assert result_of("cut")["error"] == f"RuntimeError: planted fault (trap.py, line {line})."
    assert "Traceback" in (tmp_path / "cut/traceback.txt").read_text()
    train("cut", "cell=trap")
    assert_same_run("whole", "cut")
    assert not (tmp_path / "cut/traceback.txt").exists()


@pytest.mark.parametrize("fault", ["metrics.csv", "gradient_flow.parquet", "set-up"])
def test_a_fault_while_resuming_costs_no_history(tmp_path, monkeypatch, fault):
    run = tmp_path / "cut"
    train(tmp_path / "whole")
    train(run, "trainer.max_steps=10")
    files = {name: (run / name).read_bytes() for name in ("metrics.csv", "gradient_flow.parquet")}
    with monkeypatch.context() as patch:
        if fault in files:
            (run / fault).write_text("not,what\nit,was\n")
        else:
            patch.setattr("longlag.training.data.TaskData.setup", lambda *_, **__: 1 / 0)
        assert ("to train from the start" if fault in files else "ZeroDivisionError") in train(run)["error"]
    if fault in files:
        assert (run / fault).read_text() == "not,what\nit,was\n"
        (run / fault).write_bytes(files[fault])
    train(run)
    assert_same_run(tmp_path / "whole", run)


def test_a_divergence_names_its_step_and_keeps_the_last_good_weights(add_plugin):
    add_plugin("trap", TRAP)
    train("run", "cell=trap", "cell.does=nan", "cell.at=7", "trainer.log_every_n_steps=50", "probe.every=1")
    assert (result_of("run")["status"], result_of("run")["steps"]) == ("diverged", 7)
    assert rows_of("run")[-1]["step"] == 7 and math.isnan(column_of("run", "train/loss")[7])
    assert all(weight.isfinite().all() for weight in weights_of("run").values())


def test_a_gradient_too_large_to_square_is_still_clipped(tmp_path):
    overrides = ["cell=rnn", "cell.nonlinearity=relu", "cell.init=identity", "cell.gain=300", "optimizer=sgd"]
    result = train(tmp_path, *overrides, "trainer.max_steps=2")
    assert result["status"] == "finished"
    assert 1e20 < column_of(tmp_path, "train/grad_norm")[2] < math.inf


def test_a_stopped_run_stays_stopped_when_its_limit_is_raised(tmp_path):
    overrides = ["optimizer.lr=0", "training.patience=1"]
    assert train(tmp_path, *overrides, "trainer.max_steps=50")["steps"] == 10
    before = rows_of(tmp_path)
    result = train(tmp_path, *overrides, "trainer.max_steps=60")
    assert (result["steps"], result["stopped_by"], rows_of(tmp_path)) == (10, "patience", before)


def test_damaged_and_later_checkpoints_are_named(tmp_path):
    train(tmp_path)
    last = RunDirectory(tmp_path).checkpoint("last")
    torch.save(torch.load(last, weights_only=True) | {"format": 99}, last)
    with pytest.raises(LonglagError, match="later version"):
        load_run(tmp_path, "last")
    last.write_bytes(last.read_bytes()[:200])
    assert "last.ckpt is damaged" in train(tmp_path, "trainer.max_steps=20")["error"]
    assert len(last.read_bytes()) == 200


@pytest.mark.parametrize("name", ["lstm", "adding"])
def test_a_run_whose_plugin_is_elsewhere_says_where_to_open_it(tmp_path, name):
    train(tmp_path, "trainer.max_steps=1")
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace(f"name: {name}", "name: elsewhere"))
    with pytest.raises(LonglagError, match=r"'elsewhere', which is neither installed.*it was trained"):
        load_run(tmp_path)
