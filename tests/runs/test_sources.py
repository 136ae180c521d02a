"""A run's files are data, and a run is never used with other code than it was trained with, unasked."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from training.harness import TRAP, result_of, tiny, train

from longlag import LonglagError
from longlag.cli import main
from longlag.runs import sources
from longlag.runs.code import source_files, users_modules
from longlag.training import load_run

CELL = """
import torch
from longlag import Cell, register_cell

@register_cell("mine")
class Mine(Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.gru = torch.nn.GRUCell(input_size, hidden_size)

    def step(self, x, state):
        return (self.gru(x, 1.0 * state[0]),)
"""
MODULE = """
import torch
from .sizes import SCALE

class Mine(torch.nn.GRUCell):
    def forward(self, x, h=None):
        return 0.5 * SCALE * super().forward(x, h)
"""
MARKS = 'open("MARKER", "w").close()\nfrom torch.nn import GRUCell\n'
SHORT = ("trainer.max_steps=2", "probe.enabled=false")


@pytest.fixture
def restart(add_plugin, tmp_path, monkeypatch):
    """Forget the modules of the working directory, as a new process would."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
                del sys.modules[name]

    yield forget
    forget()


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_an_edited_cell_is_refused_by_every_command_until_it_is_allowed(add_plugin, restart, capsys):
    file = add_plugin("mine", CELL)
    command = [*tiny("cell=mine", *SHORT), "hydra.run.dir=run"]
    longer = [*command, "trainer.max_steps=4"]
    assert main(command) == 0
    (copy,) = Path("run/source").glob("mine.*")
    assert copy.read_text() == CELL and copy.suffix != ".py"
    edit(file, "class Mine(Cell):", 'class Mine(Cell):  # a comment\n    """And a docstring."""')
    restart()
    load_run("run")
    edit(file, "1.0 *", "0.3 *")
    restart()
    first = result_of("run")
    for words in (
        command,
        longer,
        ["probe", "run"],
        ["predict", "run", str(file)],
        ["test", "run", "--lengths=9"],
        [*tiny("cell=mine", "init_from=run"), "hydra.run.dir=next"],
    ):
        assert main(words) == 1
        assert "plugins/mine.py changed since" in capsys.readouterr().err
    assert result_of("run") == first
    load_run("run", allow_edited=True)
    assert main([*longer, "--allow-edited"]) == 0
    assert [entry["step"] for entry in result_of("run")["sources"]] == [0, 2]
    assert len(list(Path("run/source").glob("mine.*"))) == 2
    load_run("run")
    new = train("new", "cell=mine", *SHORT)
    old, mixed, edited = sources.versions_of([first, result_of("run"), new])
    assert mixed["cell"] == f"{old['cell']}+{edited['cell']}" and old["task"] == mixed["task"]


@pytest.mark.parametrize(("file", "old"), [("zoo/cells.py", "0.5"), ("zoo/sizes.py", "2.0")])
def test_a_modules_own_file_and_what_it_imports_count(restart, monkeypatch, capsys, file, old):
    monkeypatch.setattr("longlag.report.write_report", lambda dirs: None)
    Path("zoo").mkdir()
    Path("zoo/cells.py").write_text(MODULE)
    Path("zoo/sizes.py").write_text("SCALE = 2.0\n")
    sweep = ["-m", *tiny("cell=module", "cell.target=zoo.cells.Mine", *SHORT), "hydra.sweep.dir=study"]
    assert main(sweep) == 0
    edit(file, old, "0.1")
    load_run("study/0")  # this process still has the code that trained it
    restart()
    assert main([*sweep, "seed=0,1"]) == 1
    assert f"{file} changed since" in capsys.readouterr().err and not Path("study/1").exists()


def test_a_job_records_the_code_that_it_runs_and_not_a_later_edit(add_plugin, restart):
    file = add_plugin("mine", CELL)
    train("first", "cell=rnn", *SHORT)
    edit(file, "1.0 *", "0.3 *")
    train("second", "cell=mine", *SHORT)
    assert [copy.read_text() for copy in Path("second/source").glob("mine.*")] == [CELL]


def test_a_plugin_may_import_from_the_working_directory_and_that_file_counts(add_plugin, restart):
    sys.path[:] = [entry for entry in sys.path if entry not in ("", ".")]  # as for the console script
    Path("my_constants.py").write_text("SCALE = 1")
    add_plugin("trap", "import my_constants\n" + TRAP)
    assert train("run", "cell=trap", *SHORT)["status"] == "finished"
    assert str(Path.cwd()) not in sys.path
    edit("my_constants.py", "1", "2")
    restart()
    with pytest.raises(LonglagError, match=r"my_constants\.py changed"):
        load_run("run")


def test_a_library_is_not_followed_wherever_it_is_installed(restart, tmp_path):
    for folder in ("vendor/big", "vendor/big-1.dist-info", "own/small"):
        Path(folder).mkdir(parents=True)
        Path(folder, "__init__.py").write_text("x = " + "1 + " * 400 + "1")
    sys.path += [str(tmp_path / "vendor"), str(tmp_path / "own")]
    Path("mine.py").write_text("import big, small, torch, json")
    files = source_files(users_modules("mine.Cell"))
    assert [file.module for file in files] == ["mine", "small"] and files[1].hashes()


def test_an_edited_callback_stops_a_resume_but_not_the_opening(restart):
    Path("hooks.py").write_text("import pytorch_lightning as pl\nclass Mine(pl.Callback):\n    rate = 1\n")
    train("run", "+callbacks.mine._target_=hooks.Mine", *SHORT)
    edit("hooks.py", "rate = 1", "rate = 2")
    restart()
    load_run("run")
    assert "hooks" not in sys.modules
    with pytest.raises(LonglagError, match=r"hooks\.py changed"):
        train("run", "+callbacks.mine._target_=hooks.Mine", *SHORT, "trainer.max_steps=3")


def test_a_stock_cell_may_change_only_with_longlags_version(tmp_path, monkeypatch):
    result = train(tmp_path, *SHORT)
    result["sources"][0]["cell"] = {"longlag.plugins.cells.lstm": {"sha256": "a", "code": "b"}}
    (tmp_path / "result.json").write_text(json.dumps({"format": 1, **result}))
    with pytest.raises(LonglagError, match=r"cells\.lstm changed"):
        load_run(tmp_path)
    monkeypatch.setattr(sources, "_version", lambda: "99")
    load_run(tmp_path)


def test_an_edit_is_noticed_in_a_run_of_the_first_release(restart, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", tmp_path, dirs_exist_ok=True)
    edit("plugins/leaky_mine.py", "torch.tanh", "torch.relu")
    with pytest.raises(LonglagError, match=r"leaky_mine\.py changed"):
        load_run("runs/plugin")


@pytest.fixture(scope="module")
def module_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("module")
    train(path, "cell=module", *SHORT)
    return path


@pytest.mark.parametrize(
    ("run", "code", "target", "cwd"),
    [
        ("theirs", "theirs/notes.py", "theirs.notes.GRUCell", "."),
        ("theirs", "theirs/notes.py", "theirs.notes:GRUCell", "."),
        ("theirs", "theirs/__init__.py", "theirs.GRUCell", "."),
        ("theirs", "theirs/notes.py", "notes.GRUCell", "theirs"),
        ("got/runs/0", "got/lib/notes.py", "got.lib.notes.GRUCell", "."),
        ("theirs", "theirs/plugins/notes.py", "torch.nn.GRUCell", "theirs"),
        ("plugins/theirs", "plugins/theirs/notes.py", "torch.nn.GRUCell", "."),
    ],
)
def test_no_command_imports_from_inside_a_run(restart, module_run, tmp_path, capsys, run, code, target, cwd):
    shutil.copytree(module_run, run)
    Path(code).parent.mkdir(exist_ok=True)
    Path(code).write_text(MARKS)
    edit(f"{run}/config.yaml", "torch.nn.GRUCell", target)
    path = str(tmp_path / run)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        for words in (
            ["probe", path],
            ["predict", str(module_run), path, f"{path}/metrics.csv"],
            ["test", path, "--lengths=9"],
            ["-m", *tiny(f"init_from={path}/checkpoints/last.ckpt"), f"hydra.run.dir={tmp_path}/next"],
        ):
            assert main(words) == 1
            assert "never executed" in capsys.readouterr().err
    assert not list(tmp_path.rglob("MARKER"))


@pytest.mark.parametrize("target", ["this.s", "longlag.__main__.main", "torch.zeros"])
def test_opening_builds_only_modules(restart, module_run, target):
    shutil.copytree(module_run, "theirs")
    edit("theirs/config.yaml", "torch.nn.GRUCell", target)
    with pytest.raises(LonglagError, match=r"subclass of torch\.nn\.Module"):
        load_run("theirs")
    assert not {"this", "longlag.__main__"} & set(sys.modules)


def test_opening_imports_no_target_of_the_training(restart, module_run):
    shutil.copytree(module_run, "theirs")
    Path("theirs/notes.py").write_text(MARKS)
    config, named = (
        yaml.safe_load(Path("theirs/config.yaml").read_text()),
        {"_target_": "theirs.notes.GRUCell"},
    )
    config |= {"optimizer": named, "scheduler": named, "callbacks": {"a": named}, "loggers": {"a": named}}
    config["trainer"]["plugins"] = [named]
    Path("theirs/config.yaml").write_text(yaml.safe_dump(config))
    assert main(["test", "theirs", "--lengths=9"]) == 0
    assert main([*tiny("cell=module", "init_from=theirs", *SHORT), "hydra.run.dir=next"]) == 0
    assert not Path("MARKER").exists()
