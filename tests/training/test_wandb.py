"""What reaches wandb, read back from the offline run."""

import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import wandb
from PIL import Image
from training.harness import TRAP, rows_of, tiny, train, wandb_records

import longlag
from longlag.cli import main
from longlag.training import load_run
from longlag.training.tracking.charts import chart


def test_scalars_and_curves_read_back_as_they_are_on_disk(tmp_path):
    train(tmp_path, "logger.mode=null", "model.num_layers=2", "probe.diagnostics=[gates,inputs]")
    folder, records = wandb_records(tmp_path)
    logged = {row["item"]["_step"]: row["item"] for row in records["history"]}
    assert list(logged) == [row["step"] for row in rows_of(tmp_path)]
    for row in rows_of(tmp_path):
        step = row.pop("step")
        assert {name: logged[step][name] for name in row} == row

    def table_at(step, key):
        table = json.loads((folder / "files" / logged[step][f"{key}_table.path"]).read_text())
        return pd.DataFrame(table["data"], columns=table["columns"])

    flow = pd.read_parquet(tmp_path / "gradient_flow.parquet")
    assert list(flow) == ["step", "source", "layer", "state", "lag", "log10_norm", "q10", "q90", "count"]
    assert list(flow.step.unique()) == [0, 4, 8, 12]
    for (step, source, layer, state), rows in flow.groupby(["step", "source", "layer", "state"]):
        line = table_at(step, f"gradient_flow/{source}").query(f"line == 'layer {layer} {state}'")
        finite = rows[np.isfinite(rows.log10_norm)]
        assert len(rows) == 6 and len(finite) >= 5
        assert (list(line.lag), list(line.log10_norm)) == (list(finite.lag), list(finite.log10_norm))
    curves = pd.read_parquet(tmp_path / "diagnostics.parquet").query(
        "step == 12 and curve == 'inputs/gradient'"
    )
    assert list(table_at(12, "diagnostics/inputs/gradient").y) == list(curves.y) and len(curves) == 6
    assert "diagnostics/inputs/first_value_derivative" in logged[12]
    assert Image.open(folder / "files" / logged[12]["gradient_flow/heat_map.path"]).width > 400
    assert records["exit"][0]["exit_code"] == 0


def test_the_logged_profile_is_the_gradient_of_the_last_weights(tmp_path):
    train(tmp_path, "cell=rnn", "task.batch_size=5")
    run = load_run(tmp_path, "last")
    batch, model = run.task.probe_batch(0), run.model.double()
    flow = longlag.gradient_flow(
        model.stack,
        batch.inputs.double(),
        lambda y: (model.readout(y[:, -1]) - batch.targets[:, -1]).square().sum(1),
    )
    logged = pd.read_parquet(tmp_path / "gradient_flow.parquet").query("step == 12 and source == 'loss'")
    assert list(logged.log10_norm) == pytest.approx(
        flow.log10_norm["0", "h"].median(0).values.flip(0).tolist()
    )


def test_each_job_of_a_sweep_is_a_run_with_its_own_config_and_exit_status(add_plugin, capsys):
    add_plugin("trap", TRAP)
    arguments = [
        "-m",
        "hydra.sweep.dir=study",
        *tiny("cell=trap", "cell.does=raise,nan,''", "logger.mode=offline"),
    ]
    assert main(arguments) == 1
    assert "3 jobs in study: 1 failed, 1 diverged, 1 finished" in capsys.readouterr().out
    records = [wandb_records(f"study/{job}")[1] for job in range(3)]
    runs = [job["run"][0] for job in records]
    assert [run["config"]["update"]["cell"]["does"] for run in runs] == ["raise", "nan", ""]
    assert len({run["run_id"] for run in runs}) == 3 and {run["run_group"] for run in runs} == {"study"}
    assert [job["exit"][0]["exit_code"] for job in records] == [1, 1, 0]


def test_a_broken_wandb_stops_no_training_and_is_made_whole(tmp_path, monkeypatch):
    log, calls = wandb.Run.log, itertools.count()

    def lose_connection_once(run, *args, **kwargs):
        if next(calls) == 1:
            raise ConnectionResetError
        log(run, *args, **kwargs)

    monkeypatch.setattr(wandb.Run, "log", lose_connection_once)
    assert train(tmp_path, "logger.mode=offline")["status"] == "finished"
    logged = [row["item"]["_step"] for row in wandb_records(tmp_path)[1]["history"]]
    assert logged == [row["step"] for row in rows_of(tmp_path)]


def test_long_curves_are_thinned_under_wandbs_limit_and_keep_both_ends():
    line = pa.table({"x": np.arange(50_000), "y": -np.arange(50_000.0)})
    rows = chart({str(n): line for n in range(7)}, "x", "y", "").table.data
    assert 9_000 < len(rows) <= 10_000
    assert all([0, 0, str(n)] in rows and [49_999, -49_999, str(n)] in rows for n in range(7))
