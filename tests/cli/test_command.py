"""The command line: choosing plugins and options, and the messages for bad input."""

import subprocess
import sys
from importlib import resources
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from training.harness import config_of, result_of, tiny, train

from longlag.cli import main
from longlag.cli.hydra.arguments import for_hydra
from longlag.cli.hydra.compose import resolve, store_groups
from longlag.registry import tasks
from longlag.training.setup import set_up
from longlag.training.unused_settings import unused_settings

LEAKY = """
import torch
from torch import nn
from longlag import Cell, register_cell

@register_cell("slow")
class Slow(Cell):
    '''Moves a little at a time.'''

    def __init__(self, input_size: int, hidden_size: int, rate: float = 0.1, shape: tuple = (1, 2)) -> None:
        super().__init__(input_size, hidden_size)
        self.rate = rate
        self.input = nn.Linear(input_size, hidden_size)

    def step(self, x, state):
        (h,) = state
        return (h + self.rate * (torch.tanh(self.input(x)) - h),)
"""
TASK = """
import torch
from longlag import Batch, Task, register_task

@register_task("mine")
class Mine(Task):
    input_size, output_size = 2, 1

    def __init__(self, length: int = 5, batch_size: int = 3):
        super().__init__(batch_size)

    def batch(self, split, seed, step):
        return Batch.at_end(torch.ones(3, 5, 2), torch.ones(3, 1))

    def loss(self, outputs, targets):
        return (outputs - targets).square().sum(2)

    def baseline(self):
        return 0.0
"""


def stored_config(path):
    return yaml.safe_load(Path(path, "config.yaml").read_text())


def test_a_new_file_is_a_cell_with_options(add_plugin, capsys):
    add_plugin("slow", LEAKY)
    assert main(["list"]) == 0
    listing = capsys.readouterr().out
    assert all(
        text in listing for text in ("Moves a little", "rate=0.1", "chrono=null", "adding", "quickstart")
    )
    assert main([*tiny("cell=slow", "cell.rate=1"), "hydra.run.dir=run"]) == 0
    assert stored_config("run")["cell"] == {"name": "slow", "rate": 1.0, "shape": [1, 2]}
    loss = result_of("run")["metrics"]["test/loss"]
    assert capsys.readouterr().out.startswith(
        f"slow on adding, seed 0: test/loss {loss:.4g} (no-memory baseline 0.1667), not solved, 21 parameters"
    )
    # From lag to lag, h' = h + rate * (... - h) with rate 1 passes nothing back.
    assert result_of("run")["metrics"]["gradient_flow/horizon"] == 0


def test_default_directories_differ_and_a_local_experiment_is_found(add_plugin):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nseed: 7\ncells: {lstm: {gain: 2}}\n")
    for _ in range(2):
        assert main(tiny("experiment=mine", "trainer.max_steps=1")) == 0
    configs = [stored_config(path) for path in Path("runs").iterdir()]
    assert [(config["seed"], config["cell"]["gain"]) for config in configs] == [(7, 2.0)] * 2


@pytest.mark.parametrize(
    ("overrides", "chrono"),
    [
        (["cells.gru.chrono=9"], None),
        (["cells.lstm.chrono=9"], 9),
        (["cell.chrono=4", "cells.lstm.chrono=9"], 9),
        (["experiment=quickstart"], 6),
        (["experiment=quickstart", "cell.chrono=4"], 4),
    ],
)
def test_options_for_one_cell(overrides, chrono):
    assert config_of("cell=lstm", *overrides).cell.options["chrono"] == chrono


def test_an_experiments_own_key_wins_over_a_group_that_it_includes(add_plugin, capsys):
    for name, text in (
        ("experiment/mine", "defaults: [{/size: small}]\nmodel: {hidden_size: 7}"),
        ("size/small", "model: {hidden_size: 3, num_layers: 2}"),
    ):
        Path("conf", name).parent.mkdir(parents=True)
        Path(f"conf/{name}.yaml").write_text(f"# @package _global_\n{text}\n")
    assert main(["experiment=mine", "size=small", "--cfg=job"]) == 0
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["hidden_size"], model["num_layers"]) == (7, 2)


@pytest.mark.parametrize(
    ("typed", "paths"),
    [
        ("~/données (1).csv", ["HOME/données (1).csv"]),
        ("'~/a, b'", ["HOME/a, b"]),
        ("~/a,Bob's,lr=0.1", ["HOME/a", "Bob's", "lr=0.1"]),
        ("choice(a,b)", ["a", "b"]),
        ("runs/${cell.name}", ["runs/${cell.name}"]),
    ],
)
def test_paths_are_read_as_typed(add_plugin, typed, paths):
    for key in ("task.path", "+task.test_path", "hydra.run.dir"):
        (override,) = OverridesParser.create().parse_overrides(for_hydra([f"{key}={typed}"]))
        values = override.sweep_iterator(Transformer.encode) if len(paths) > 1 else [override.value()]
        assert [value.strip('"') for value in values] == [p.replace("HOME", str(Path.home())) for p in paths]


def test_a_sweep_goes_to_the_home_directory_wherever_its_flag_stands(add_plugin, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("longlag.report.write_report", lambda dirs: None)
    assert main([*tiny("trainer.max_steps=0"), "-m", "hydra.sweep.dir=~/étude 1"]) == 0
    assert result_of("home/étude 1/0")["status"] == "finished"


@pytest.mark.parametrize(("task", "name"), [("adding", "loss"), ("parity", "accuracy")])
def test_the_closing_line_has_the_result_at_each_tested_length(tmp_path, capsys, task, name):
    metrics = train(tmp_path, f"task={task}", "trainer.max_steps=1", "test_lengths=[9,30]")["metrics"]
    expected = [f"{name} {metrics[f'test/length_{n}/{name}']:.4g} at length {n}" for n in (9, 30)]
    assert ", ".join(expected) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "idle", "used"),
    [
        (["model.dropout=0.5"], [], ["model.num_layers=2"]),
        (
            ["model.embedding_size=3", "model.embedding_std=2", "model.embedding_dropout=0.1"],
            [],
            ["task=copy"],
        ),
        (["training.stop_after_solved=0"], ["task=mine"], []),
        (["probe.diagnostics=[gates]"], ["probe.enabled=false"], []),
    ],
)
def test_a_setting_without_effect_gets_a_note(add_plugin, capsys, settings, idle, used):
    add_plugin("mine", TASK)
    assert train("idle", "trainer.max_steps=0", *settings, *idle)["status"] == "finished"
    notes = [line.partition(" has no effect")[0] for line in capsys.readouterr().err.splitlines()]
    assert notes == [f"note: {setting.partition('=')[0]}" for setting in settings]
    config = config_of(*settings, *used)
    assert not list(unused_settings(config, set_up(config)))


def test_an_inherited_criterion_that_cannot_judge_gets_a_note():
    config = config_of("task=parity", "training.stop_after_solved=0")
    setup = set_up(config)
    assert not list(unused_settings(config, setup))
    setup.task.score_names = ("error",)
    assert "no criterion" in next(unused_settings(config, setup))


def test_a_module_takes_nested_options():
    config = config_of("cell=module", "cell.target=torch.nn.RNNCell", "cell.options.nonlinearity=relu")
    assert config.cell.options["options"] == {"nonlinearity": "relu"}


EXPERIMENTS = sorted(
    file.stem for file in Path(str(resources.files("longlag.conf"))).glob("experiment/*.yaml")
)


@pytest.fixture(scope="module")
def default_config():
    store_groups()
    with hydra.initialize_config_module("longlag.conf", version_base="1.3"):
        return resolve(hydra.compose("config", []), [])


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_gives_a_valid_config(name, default_config):
    store_groups()
    with hydra.initialize_config_module("longlag.conf", version_base="1.3"):
        words = [f"experiment={name}"]
        swept = hydra.compose("config", words, return_hydra_config=True).hydra.sweeper.params or {}
        parser = OverridesParser.create()
        for override in parser.parse_overrides([f"{key}={values}" for key, values in swept.items()]):
            values = (
                override.sweep_string_iterator()
                if override.is_sweep_override()
                else [override.get_value_element_as_str()]
            )
            words.append(f"{override.get_key_element()}={list(values)[-1]}")
        composed = hydra.compose("config", words)
        if "path" in tasks[composed.task.name].options and "path" not in composed.task:
            composed = hydra.compose("config", [*words, "task.path=data"])
        assert resolve(composed, words) != default_config


def assert_one_message(capsys, arguments, *expected):
    assert main(arguments) != 0
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 1, out + err
    assert all(text in err for text in expected), err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("cell=lsmt", ["'lsmt'", "Did you mean 'lstm'", "gru_torch"]),
        ("-m task=adding,cpoy", ["'cpoy'", "copy", "music"]),
        ("experiment=quickstar", ["'quickstar'", "quickstart"]),
        ("cell.chrno=5", ["'chrno'", "chrono", "forget_bias"]),
        ("-m cell=lstm,rnn cell.chrono=5", ["'rnn'", "'chrono'", "nonlinearity"]),
        ("cells.gru.chrno=5", ["'gru'", "'chrno'", "chrono"]),
        ("cells.lsmt.chrono=5", ["'lsmt'", "lstm"]),
        ("cell.init=orthogonl", ["'init'", "'orthogonal'", "'orthogonl'"]),
        ("task.length=long", ["'length'", "integer", "'long'"]),
        ("modl.hidden_size=3", ["'modl'", "model", "trainer"]),
        ("trainer.max_step=3", ["'max_step'", "max_steps"]),
        ("model.hidden_size=true", ["model.hidden_size", "number"]),
        ("-m optimizer.lr=0.1,-1", ["optimizer.lr", "-1"]),
        ("engine=fast", ["engine", "'fused'", "'fast'"]),
        ("task=music", ["'music'", "'path'"]),
        ("experiment=jsb task.path=missing.mat", ["missing.mat", "does not exist"]),
        ("seed=0,1", ["seed=0,1", "-m"]),
        ("-m seed=0,1 trainer.devices=2", ["cannot use DDP"]),
        ("-m seed=0,1 hydra.sweep.subdir=same", ["share"]),
        ("lr=0.1", ["'lr'", "optimizer.lr?"]),
        ("-m batch_size=1,2", ["task.batch_size", "probe.batch_size"]),
        ("trainer.max_time=5", ["trainer.max_time", "days:hours:minutes:seconds"]),
        ("test_lengths=200", ["test_lengths", "[200]"]),
        ("reprot runs", ["'reprot'", "report"]),
        ("-m seed=0, 1", ["Cannot read 'seed=0,'", "without spaces"]),
        ("logger.name=range(km)", ["""write 'logger.name="range(km)"'"""]),
        ("cell=[gru,lstm]", ["one choice", "-m cell=gru,lstm", "model.layers=[gru,lstm]"]),
        ("-m cell=rnn,[gru,lstm]", ["one choice"]),
        ("task=[adding,copy]", ["one choice", "-m task=adding,copy"]),
        ("optimizer=[]", ["one choice"]),
        ("experiment=[quickstart,remedies]", ["one choice"]),
        ("cell=3", ["Unknown cell '3'", "lstm"]),
        ("-m scheduler=cosine,null", ["Unknown scheduler 'null'", "none"]),
        ("cell={gru:1}", ["'gru'", "chrono"]),
        ("cell=", ["cell"]),
        ("~cell", ["No cell is chosen"]),
        ("-m task=copy,adding task.length=1,20", ["'adding'", "task.length", "got 1"]),
        ("-m task.length=20 test_lengths=[30],[1]", ["task.length", "got 1"]),
        ("-m seed=range(0)", ["no jobs"]),
        ("-m hydra.launcher.n_jobs=2", ["needs hydra/launcher=joblib"]),
        ("-m hydra/launcher=joblib hydra.launcher.n_jobs=0", ["n_jobs", "got 0"]),
        ("-m seed=range(a)", ["range(a)", "int"]),
    ],
)
def test_bad_config_is_refused_before_anything_is_written(add_plugin, capsys, arguments, expected):
    assert_one_message(capsys, arguments.split(), *expected)
    assert not [path for path in Path().rglob("*") if path != Path("runs")]


def test_a_directory_serves_one_run_or_one_sweep_and_no_file_of_the_users_is_overwritten(add_plugin, capsys):
    words = tiny("trainer.max_steps=1")
    assert main([*words, "hydra.sweep.dir=run"]) == 0 and result_of("run")["steps"] == 1
    capsys.readouterr()
    assert_one_message(capsys, ["-m", *words, "hydra.sweep.dir=run"], "holds a single run")
    Path("run/config.yaml").unlink()
    assert_one_message(capsys, [*words, "hydra.run.dir=run"], "no config.yaml", "checkpoints/last.ckpt")
    for name, message in (("metrics.csv", "overwrite its metrics.csv"), ("multirun.yaml", "holds a sweep")):
        Path(name).write_text("mine")
        assert_one_message(capsys, [*words, "hydra.run.dir=."], message)
        assert_one_message(capsys, [*words, f"hydra.run.dir={name}"], name, "a file is in the way")
        assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        ("import torch\nimport not_installed", [], ["mine.py", "line 2", "not_installed"]),
        (LEAKY.replace("- h),)", "- h)[:, :1].T,)"), ["cell=slow"], ["RuntimeError", "mine.py, line 17"]),
        (
            LEAKY.replace("return (h +", "return (h[:, :2],)#"),
            ["cell=slow"],
            ["Slow.step", "[4, 5]", "[4, 2]"],
        ),
        (TASK.replace("5, 2)", "5, 7)"), ["task=mine"], ["Mine.batch", "[batch, time, 2]", "[3, 5, 7]"]),
        (TASK.replace(".sum(2)", ".sum()"), ["task=mine"], ["Mine.loss", "[batch, time]"]),
        ("", ["task=music", "task.path=missing.mat"], ["missing.mat", "does not exist"]),
        ("", ["model.parameter_budget=3"], ["too small", "18 parameters"]),
    ],
)
def test_a_broken_plugin_or_a_missing_file_gets_one_message(add_plugin, capsys, source, overrides, expected):
    add_plugin("mine", source)
    words = [word for word in tiny(*overrides) if "task=music" not in overrides or "task.length" not in word]
    assert_one_message(capsys, words, *expected)


def test_help_and_opening_a_run_import_neither_lightning_nor_wandb(tmp_path):
    code = (
        "import sys, longlag.cli; from longlag.training import load_run; longlag.cli.main(['--help']);"
        "assert not {'pytorch_lightning', 'wandb'} & set(sys.modules);"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("longlag report", "hidden_size", "lstm"))
