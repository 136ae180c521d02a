"""Sweeps, launchers and DDP. Some of these start the real command, and kill it."""

import errno
import io
import logging
import math
import os
import signal
import weakref
from pathlib import Path
from unittest import mock

import hydra
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from joblib.externals.loky.process_executor import TerminatedWorkerError
from omegaconf import OmegaConf
from training.harness import (
    RANDOM,
    TRAP,
    assert_same_run,
    column_of,
    config_of,
    result_of,
    start,
    tiny,
    train,
    wait_for,
    weights_of,
)

from longlag import LonglagError
from longlag.cli import main
from longlag.cli.hydra import job as app
from longlag.cli.hydra.compose import store_groups
from longlag.cli.hydra.job_loader import JobLoader
from longlag.runs.directory import RunDirectory, locked
from longlag.runs.folders import assign_folders


def statuses(sweep, jobs):
    return [result_of(f"{sweep}/{job}")["status"] for job in range(jobs)]


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than a tiny sweep does."""
    monkeypatch.setattr("longlag.report.write_report", lambda dirs: None)


def test_a_stopped_sweep_counts_its_waiting_jobs_and_continues(add_plugin, monkeypatch, capsys):
    add_plugin("trap", TRAP)
    arguments = ["-m", *tiny("cell=trap", "cell.at=99,8,98"), "hydra.sweep.dir=sweep"]
    with monkeypatch.context() as patch:
        patch.setenv("TRAP", "SIGTERM")
        assert main(arguments) == 128 + signal.SIGTERM
    assert "3 jobs in sweep: 1 finished, 1 interrupted, 1 not started" in capsys.readouterr().out
    assert {path.name for path in Path("sweep/2").iterdir()} == {"config.yaml", "overrides.json"}
    first, record = Path("sweep/0/result.json").read_text(), Path("sweep/multirun.yaml").read_text()

    assert main([*arguments, "optimizer.lr=0.5"]) == 1
    assert "optimizer.lr is 0.003 there and 0.5 now" in capsys.readouterr().err
    with locked(Path("sweep")):
        assert main(arguments) == 1
    assert Path("sweep/multirun.yaml").read_text() == record

    assert main(arguments) == 0
    assert Path("sweep/0/result.json").read_text() == first
    assert_same_run("sweep/0", "sweep/1")
    assert statuses("sweep", 3) == ["finished"] * 3 and Path("sweep/report.html").exists()


def test_a_plugin_that_exits_fails_its_job_alone(add_plugin, no_report):
    add_plugin("trap", TRAP)
    assert main(["-m", *tiny("cell=trap", "cell.does=exit,''"), "hydra.sweep.dir=sweep"]) == 1
    assert statuses("sweep", 2) == ["failed", "finished"]
    assert result_of("sweep/0")["error"].startswith("SystemExit: 0 (trap.py, line")


@pytest.mark.parametrize("full", ["result.json", "summary.csv"])
def test_a_sweep_on_a_full_disk_ends_with_its_summary_and_an_error(add_plugin, monkeypatch, capsys, full):
    replace = Path.replace

    def unless_full(partial, path):
        if path.name == full and b'"status": "running"' not in partial.read_bytes():
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", unless_full)
    monkeypatch.setattr("longlag.report.write.report.draw_figures", lambda *_: [])
    assert main(["-m", *tiny("trainer.max_steps=1"), "hydra.sweep.dir=sweep"]) == 1
    out, err = capsys.readouterr()
    assert "1 job in sweep: " in out and "No space left" in err


def test_a_log_that_cannot_be_written_prints_no_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging, "raiseExceptions", True)
    train(tmp_path, "trainer.max_steps=0")
    logging.StreamHandler(io.BytesIO()).emit(logging.makeLogRecord({"msg": "text for a binary stream"}))
    assert not capsys.readouterr().err


def test_a_dead_worker_gets_one_message(add_plugin, no_report, monkeypatch, capsys):
    monkeypatch.setattr("joblib.Parallel.__call__", mock.Mock(side_effect=TerminatedWorkerError()))
    assert main(["-m", *tiny("hydra/launcher=joblib"), "hydra.sweep.dir=sweep"]) == 1
    out, err = capsys.readouterr()
    assert "To go on" in out and err.startswith("error: A worker process died") and err.count("\n") == 1


def test_a_missing_or_refusing_cluster_gets_one_message(add_plugin, no_report, monkeypatch, tmp_path, capsys):
    arguments = ["-m", *tiny("hydra/launcher=submitit_slurm"), "hydra.sweep.dir=sweep"]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(arguments) == 1 and not Path("sweep").exists()
    assert "no srun on the PATH" in capsys.readouterr().err
    for name in ("srun", "sbatch"):
        Path(name).write_text("#!/bin/sh\necho 'Invalid partition' >&2; exit 1\n")
        Path(name).chmod(0o755)
    assert main(arguments) == 1
    assert "error: A job was refused or lost: Invalid partition. " in capsys.readouterr().err


def test_a_sweep_keeps_no_config_of_an_earlier_job(add_plugin, no_report, monkeypatch):
    configs, alive, job = [], [], app.job

    def watched(config):
        job(config)
        alive.append([reference() is not None for reference in configs])
        configs.append(weakref.ref(config))

    monkeypatch.setattr(app, "job", watched)
    monkeypatch.setattr("longlag.training.job.COLLECT_SECONDS", 0)
    assert main(["-m", *tiny("trainer.max_steps=0", "seed=0,1,2,3"), "hydra.sweep.dir=sweep"]) == 0
    assert alive[-1] == [False, False, False]


def test_an_interpolation_takes_each_jobs_own_value(add_plugin, no_report):
    words = tiny("trainer.max_steps=0", "task.length=4,7", "model.hidden_size=${task.length}")
    assert main(["-m", *words, "hydra.sweep.dir=sweep"]) == 0
    assert [result_of(f"sweep/{job}")["hidden_size"] for job in range(2)] == [4, 7]


def test_a_sweep_grows_by_seeds_and_cells(add_plugin, no_report, capsys):
    def sweep(*values):
        return main(["-m", *tiny("trainer.max_steps=1", *values), "hydra.sweep.dir=sweep"])

    assert sweep("cell=rnn,gru", "seed=1") == 0
    before = [Path(f"sweep/{job}/result.json").read_text() for job in range(2)]
    assert sweep("cell=lstm,gru,rnn", "seed=0,1") == 0
    out = capsys.readouterr().out
    assert out.count("done earlier") == 2 and "6 jobs in sweep: 6 finished" in out
    assert [Path(f"sweep/{job}/result.json").read_text() for job in range(2)] == before
    found = [f"{result['cell']}{result['seed']}" for result in map(result_of, sorted(Path().glob("sweep/?")))]
    assert found == ["rnn1", "gru1", "lstm0", "lstm1", "gru0", "rnn0"]


@pytest.mark.parametrize(
    ("stored", "jobs", "expected"),
    [  # a job is its seed and its trainer.max_steps; a negative seed is a run that failed at once
        ([], [(1, 5), (0, 5), (1, 5)], [0, 1, 2]),
        ([(0, 5), (1, 5)], [(1, 5)], [1]),
        ([(0, 5), (1, 5)], [(2, 9), (1, 9), (0, 9)], [2, 1, 0]),
        ([(0, 5)], [(0, 9), (0, 5), (0, 3), (0, 5)], [1, 0, 2, 3]),
        ([(0, 5), (0, 7)], [(0, -1), (0, 6)], [1, 0]),
        ([(-1, 5), (0, 5)], [(0, 5), (2, 5)], [1, 0]),
        (
            [(0, 5), (1, 5)],
            [(0, 5), (2, 5)],
            "1 holds a run with another config: seed is 1 there and 2 now. ",
        ),
        ([(0, 5), (1, 5)], [(1, 4), (0, 4)], "0 holds .*: trainer.max_steps is 5 .* no limit can be lower"),
    ],
)
def test_jobs_find_their_folders(tmp_path, stored, jobs, expected):
    base = config_of()

    def config(seed, steps):
        trainer = base.trainer.model_copy(update={"max_steps": steps})
        return base.model_copy(update={"seed": abs(seed), "trainer": trainer})

    for number, (seed, steps) in enumerate(stored):
        directory = RunDirectory(tmp_path / str(number))
        directory.write_config(config(seed, steps))
        directory.write_result({"status": "failed" if seed < 0 else "finished", "steps": steps})
    configs = [config(*job) for job in jobs]
    if isinstance(expected, str):
        with pytest.raises(LonglagError, match=expected):
            assign_folders(tmp_path, configs)
    else:
        assert assign_folders(tmp_path, configs) == [tmp_path / str(number) for number in expected]


def test_job_configs_equal_hydras_own():
    store_groups()
    with hydra.initialize_config_module("longlag.conf", version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        master = hydra.compose("config", ["hydra.job.name=mine"], return_hydra_config=True)
        quick = JobLoader(loader).load_sweep_config
        for words in (
            "seed=1 cell=gru cell.chrono=5 optimizer=sgd",
            "seed=2 cell=gru optimizer=sgd ++optimizer.lr=0.5 cells.rnn={gain:2} ~probe.enabled",
            "experiment=remedies remedy=chrono task.length=7 +note=hello",
        ):
            found, expected = quick(master, words.split()), loader.load_sweep_config(master, words.split())
            assert OmegaConf.to_container(found) == OmegaConf.to_container(expected)


def test_a_job_returns_its_best_validation_loss_or_infinity(add_plugin, no_report, monkeypatch):
    add_plugin("trap", TRAP)
    returned, job = [], app.job
    monkeypatch.setattr(app, "job", lambda config: returned.append(job(config)))
    assert main(["-m", *tiny("cell=trap", "cell.does='',nan"), "hydra.sweep.dir=sweep"]) == 0
    assert returned == [min(column_of("sweep/0", "val/loss").values()), math.inf]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_launchers_find_local_plugins_survive_a_failed_job_and_report(add_plugin, launcher):
    add_plugin("trap", TRAP)
    options = ["hydra.launcher.n_jobs=2"] if launcher == "joblib" else []
    overrides = ["cell=trap", "model.hidden_size='${by_cell:{trap:3},9}'"]
    arguments = tiny(*overrides, "cell.does=raise,''", f"hydra/launcher={launcher}", *options)
    # The second job is waiting in folder 0, so the workers must learn that each job has moved.
    RunDirectory(Path("sweep/0")).write_config(config_of(*overrides))
    process = start("-m", *arguments, "hydra.sweep.dir=sweep")
    output = process.communicate()[0]
    assert process.returncode == 1 and "1 failed, 1 finished" in output, output
    assert "planted fault" in Path("sweep/1/traceback.txt").read_text()
    assert result_of("sweep/0")["threads"] <= max(os.cpu_count() // 2, 1)
    train("serial", *overrides, f"threads={result_of('sweep/0')['threads']}")
    assert_same_run("serial", "sweep/0")
    assert Path("sweep/report.html").exists()


def test_kills_change_nothing(add_plugin):
    overrides = tiny("cell=rnn", "trainer.max_steps=150", "probe.every=20", "threads=1", *RANDOM)
    train("whole", *overrides)
    for number, step in ((signal.SIGKILL, 20), (signal.SIGINT, 70)):
        process = start(*overrides, "hydra.run.dir=cut")
        wait_for(lambda step=step: Path("cut/result.json").exists() and result_of("cut")["steps"] >= step)
        os.killpg(process.pid, number)
        output = process.communicate()[0]
        assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGINT) and "Traceback" not in output
    assert result_of("cut")["status"] == "interrupted"
    train("cut", *overrides)
    assert_same_run("whole", "cut")


def test_two_ranks_share_the_data_write_one_set_of_files_and_resume(add_plugin):
    overrides = ["task=reber", "task.length=9", "optimizer=sgd", "optimizer.lr=0.5"]
    ddp = [
        *overrides,
        "trainer.devices=2",
        "trainer.strategy=ddp",
        "logger.mode=offline",
        "hydra.run.dir=ddp",
    ]
    for steps in (7, 12):
        process = start(*tiny(*ddp, f"trainer.max_steps={steps}"))
        output = process.communicate()[0]
        assert process.returncode == 0 and output.count("test/loss") == 1, output
    assert [path.name for path in Path().iterdir()] == ["ddp"]
    assert len(list(Path("ddp/wandb").glob("offline-run-*"))) == 1
    # One process that accumulates two batches takes the very batches that the two ranks must have shared.
    train("one", *overrides, "trainer.accumulate_grad_batches=2")
    torch.testing.assert_close(weights_of("ddp"), weights_of("one"))
    for name in ("train/loss", "val/loss", "test/accuracy"):
        assert column_of("ddp", name) == pytest.approx(column_of("one", name), rel=1e-5)
