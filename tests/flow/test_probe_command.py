import json

import pandas as pd
import pytest
import torch

from longlag import cli
from longlag.training import load_run

FIGURES = {"lag_profile", "gates", "saturation", "retention", "lyapunov", "eigenvalues", "inputs", "weights"}


def trained(folder, *overrides):
    common = "task.length=12 model.hidden_size=4 trainer.max_steps=3 engine=eager logger.mode=disabled"
    assert cli.main([*common.split(), *overrides, f"hydra.run.dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("probe") / "run", "cell=lstm", "task=adding", "model.num_layers=2")


def test_it_writes_each_figure_and_the_numbers_of_the_checkpoint(run, capsys):
    assert cli.main(["probe", str(run), "--checkpoint", "last"]) == 0
    out = run / "probe" / "step_3"
    assert str(out / "probe.html") in capsys.readouterr().out
    assert {file.stem for file in out.glob("*.png")} == {file.stem for file in out.glob("*.pdf")} == FIGURES
    assert (out / "probe.html").read_text("utf-8").count("<img") == len(FIGURES)

    logged = pd.read_parquet(run / "gradient_flow.parquet").query("step == 3 & layer == '0' & state == 'c'")
    curves = pd.read_parquet(out / "curves.parquet").query("line == '0.c'")
    for source in ("loss", "unit"):
        found = curves[curves.curve == f"gradient_flow/{source}"].y
        assert list(found) == pytest.approx(list(logged[logged.source == source].log10_norm), abs=1e-5)

    saved = load_run(run, "last")
    batch = saved.task.probe_batch(0)
    x = batch.inputs[:16].clone().requires_grad_()
    saved.model(x)[:, -1].sum().backward()
    expected = x.grad[torch.arange(16), x[..., 1].argmax(1), 0].mean()
    scalars = json.loads((out / "scalars.json").read_text())
    assert scalars["inputs/first_value_derivative"] == pytest.approx(float(expected), rel=1e-4)


def test_a_cell_without_gates_on_symbols_at_another_length(tmp_path):
    run = trained(tmp_path / "run", "cell=rnn", "task=copy")
    assert (
        cli.main(["probe", str(run), "--length", "30", "--only", "gates,inputs", "-o", str(tmp_path / "out")])
        == 0
    )
    assert {file.stem for file in (tmp_path / "out").glob("*.png")} == {"lag_profile", "inputs"}
    assert pd.read_parquet(tmp_path / "out" / "curves.parquet").x.max() == 30 + 20 - 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{run}/checkpoints"], "not a run's directory"),
        (["{run}", "--checkpoint", "first"], "no checkpoint"),
        (["{run}", "--only", "gate"], "Did you mean 'gates'"),
        (["{run}", "--only", "inputs", "--out", "{run}/config.yaml"], "Cannot write"),
    ],
)
def test_bad_arguments_are_named(run, capsys, arguments, message):
    assert cli.main(["probe", *(argument.format(run=run) for argument in arguments)]) == 1
    assert message in capsys.readouterr().err
