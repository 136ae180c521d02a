"""Runs that longlag 0.1.0 wrote still open, report, probe, predict and extend, with the outputs they gave."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from training.harness import result_of, rows_of

import longlag
from longlag.cli import main
from longlag.training import load_run

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
RECORDED = json.loads((FIXTURES / "outputs.json").read_text())


@pytest.fixture(autouse=True)
def project(add_plugin, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("WANDB_MODE", "disabled")


def assert_gives(name, checkpoint, recorded):
    outputs = load_run(f"runs/{name}", checkpoint).model(torch.tensor(RECORDED[name]["inputs"]))
    torch.testing.assert_close(outputs, torch.tensor(RECORDED[name][recorded]))


def command(name, steps):
    return [*RECORDED[name]["overrides"].split(), f"trainer.max_steps={steps}", f"hydra.run.dir=runs/{name}"]


@pytest.mark.parametrize("name", RECORDED)
def test_an_old_run_opens_and_extends(name):
    assert_gives(name, "best", "best")
    assert_gives(name, "last", "last")
    before = [row for row in rows_of(f"runs/{name}") if row["step"] < 7]
    assert main(command(name, 12)) == 0
    assert (result_of(f"runs/{name}")["status"], result_of(f"runs/{name}")["steps"]) == ("finished", 12)
    assert rows_of(f"runs/{name}")[:3] == before[:3]
    assert_gives(name, "last", "after_12_steps")


def test_the_command_of_an_old_finished_run_changes_nothing(capsys):
    files = {file: file.read_bytes() for file in Path("runs/symbols").rglob("*.*")}
    assert main(command("symbols", 7)) == 0
    assert "done earlier" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in files} == files


def test_old_runs_are_reported():
    assert main(["report", "runs"]) == 0
    runs = longlag.load_runs("runs").runs.set_index("run")
    assert len(runs) == len(RECORDED) and runs["damage"].isna().all()
    for name in RECORDED:
        stored = json.loads((FIXTURES / "runs" / name / "result.json").read_text())
        assert runs.loc[f"runs/{name}", "status"] == stored["status"]
        assert runs.loc[f"runs/{name}", "val/loss"] == stored["metrics"]["val/loss"]


def test_an_old_run_is_probed(capsys):
    assert main(["probe", "runs/plugin", "--only", "inputs", "--batch-size", "4"]) == 0
    printed = next(line for line in capsys.readouterr().out.splitlines() if "decay_per_step" in line)
    logged = result_of("runs/plugin")["metrics"]["gradient_flow/decay_per_step"]
    assert float(printed.split()[-1]) == pytest.approx(logged, rel=1e-3)


def test_an_old_run_predicts():
    assert main(["predict", "runs/forecast", "sales.csv", "-o", "new"]) == 0
    found, recorded = pd.read_csv("new/sales.csv.predictions.csv"), pd.read_csv("predictions.csv")
    assert list(found["forecast"]) == pytest.approx(list(recorded["forecast"]), rel=1e-5)
