"""What users type and keep in ./conf, `longlag test`, and sweeps whose jobs a command chooses."""

from pathlib import Path

import pytest
import yaml
from training.harness import result_of, rows_of, tiny, train

from longlag import LonglagError
from longlag.cli import main
from longlag.cli.hydra.app import open_sweep
from longlag.cli.hydra.arguments import for_hydra, typed_values
from longlag.runs.directory import RunDirectory

SHORT = ("trainer.max_steps=1", "probe.enabled=false")


@pytest.fixture(autouse=True)
def conf(add_plugin, monkeypatch):
    monkeypatch.setattr("longlag.report.write_report", lambda dirs: None)

    def write(name, text):
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"conf/{name}.yaml").write_text(text)

    return write


def test_a_users_file_is_found_for_every_group_and_hides_a_stock_one(conf, capsys):
    conf("config", "of: another app")
    conf("cell/slow", "name: gru\nchrono: 7")
    conf("task/short", "defaults: [adding]\nlength: 8")
    conf("block/wide", "defaults: [prenorm]")
    conf("model/small", "hidden_size: 4")
    conf("training/noisy", "weight_noise: 0.1")
    conf("probe/quiet", "enabled: false")
    conf("optimizer/sgd", "name: sgd\nlr: 0.25")
    conf("scheduler/slow", "defaults: [cosine]\nwarmup: 3")
    conf("trainer/1", "defaults: [default]\nmax_steps: 1")
    conf("logger/silent", "defaults: [wandb]\nmode: disabled")
    words = (
        "cell=slow task=short block=wide model=small training=noisy probe=quiet optimizer=sgd scheduler=slow"
    )
    assert (
        main(["-m", *words.split(), "trainer=1", "logger=silent", "engine=eager", "hydra.sweep.dir=s"]) == 0
    )
    assert "conf/optimizer/sgd.yaml hides the stock one" in capsys.readouterr().err
    expected = {
        **{"cell.name": "gru", "cell.chrono": 7, "cell.gain": 1, "task.length": 8, "block.name": "prenorm"},
        **{
            "model.hidden_size": 4,
            "training.weight_noise": 0.1,
            "probe.enabled": False,
            "optimizer.lr": 0.25,
        },
        **{"scheduler.warmup": 3, "trainer.max_steps": 1, "logger.mode": "disabled"},
    }
    assert expected.items() <= RunDirectory(Path("s/0")).config().flat().items()


@pytest.mark.parametrize(
    "text", ["defaults: [{override /cell: [gru, lstm]}]", "defaults: [{override /task: [copy]}]"]
)
def test_a_list_in_a_file_is_no_choice(conf, capsys, text):
    conf("experiment/mine", f"# @package _global_\n{text}")
    assert main(tiny("experiment=mine")) == 1
    assert "several choices" in capsys.readouterr().err


def test_a_sweeps_lines_and_runs_carry_the_typed_names(conf, capsys):
    conf("cell/slow", "name: gru\nchrono: 7")
    assert main(["-m", *tiny(*SHORT, "cell=gru,slow", "optimizer.lr=0.1,0.2"), "hydra.sweep.dir=s"]) == 0
    titles = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()[:4]]
    assert set(titles) == {
        f"{c} on adding, optimizer.lr={lr}, seed 0" for c in ("gru", "slow") for lr in (0.1, 0.2)
    }
    assert result_of("s/3")["swept"] == {"cell": "slow", "optimizer.lr": "0.2"}
    assert RunDirectory(Path("s/3")).overrides()["task.length"] == "6"


@pytest.mark.parametrize(
    "text", ["T (degC)", "max. wv (m/s)", "rh [%]", "Größe", "f(a, b)", 'a "b" c', "it's"]
)
def test_text_needs_no_quotes_for_hydra(text, capsys):
    assert typed_values(for_hydra([f"task.target={text}"])) == {"task.target": text}
    assert main([f"logger.tags=[{text},b]", "--cfg=job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["logger"]["tags"] == [text, "b"]


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_relative_paths_survive_hydras_chdir(sweep):
    Path("text.txt").write_text("some text. " * 20)
    words = tiny(*SHORT, "task=language_model", "task.path=text.txt", "hydra.job.chdir=true")
    assert main([*sweep, *words, "hydra.run.dir=run"]) == 0


def test_a_command_launches_jobs_of_its_own_choice(capsys):
    with open_sweep([*tiny(*SHORT, "cell=rnn,gru"), "hydra.sweep.dir=s"]) as sweep:
        assert sweep.choices["cell"] == ["rnn", "gru"] and sweep.choices["task.length"] == ["6"]
        with pytest.raises(LonglagError, match=r"task\.length"):
            sweep.check(tiny("task.length=1"))
        assert not Path("s").exists()
        for lengths in ([8], [8, 16]):
            results = sweep.launch(
                [(tiny(*SHORT, "cell=gru", f"task.length={n}"), f"gru/{n}") for n in lengths]
            )
    assert results == [result_of("s/gru/8"), result_of("s/gru/16")]
    assert results[1]["swept"] == {"cell": "gru", "task.length": "16"}
    assert capsys.readouterr().out.count("done earlier") == 1


@pytest.mark.parametrize("words", [["task=parity"], ["trainer.precision=64-true"]])
def test_testing_later_equals_testing_at_once(capsys, words):
    words = [*words, "trainer.max_steps=3"]
    train("at_once", *words, "test_lengths=[9,30]")
    train("runs/later", *words)
    assert main(["test", "runs", "--lengths", "9,30"]) == 0
    assert "at length 30" in capsys.readouterr().out.splitlines()[-1]
    assert result_of("runs/later")["metrics"] == result_of("at_once")["metrics"]
    assert rows_of("runs/later") == rows_of("at_once")
    assert train("runs/later", *words)["metrics"] == result_of("at_once")["metrics"]


def test_testing_refuses_a_bad_length_and_an_unfinished_run(capsys):
    result = train("run", *SHORT)
    assert main(["test", "run", "--lengths=9,1"]) == 1 and result_of("run")["metrics"] == result["metrics"]
    RunDirectory(Path("run")).write_result(result | {"status": "interrupted"})
    assert main(["test", "run", "--lengths=9"]) == 1 and main(["test", "nowhere", "--lengths=9"]) == 1
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("got 1", "'interrupted'", "no run in nowhere"))
