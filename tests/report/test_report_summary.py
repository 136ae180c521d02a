"""Groups, their names, and the numbers that sum them up."""

import itertools
import re

import pytest
from report.fake_runs import write_run

from longlag import load_runs
from longlag.report import write_report
from longlag.runs.directory import RunDirectory


@pytest.fixture
def summary(tmp_path):
    def build(*runs):
        for index, options in enumerate(runs):
            write_run(tmp_path / str(index), **{"seed": index, "slope": None} | options)
        return load_runs(tmp_path).summary.set_index("group")

    return build


def test_cells_are_named_without_the_options_that_come_with_them(summary):
    table = summary(
        {"cell": "rnn", "config": {"cell.nonlinearity": "tanh"}},
        {"cell": "gru", "config": {"cell.chrono": 100}},
        {"cell": "gru", "config": {"cell.chrono": 100}},
        {"cell": "lstm", "config": {"cell.chrono": 100}},
        {"cell": "lstm", "config": {"cell.chrono": None}},
    )
    assert table["tried"].to_dict() == {"gru": 2, "lstm chrono=100": 1, "lstm chrono=null": 1, "rnn": 1}


def test_the_options_of_mixed_layers_set_groups_apart(summary):
    mixed = ({"model.layers": ["gla", "attention"], "cells.gla": {"heads": heads}} for heads in (1, 2))
    table = summary(
        {"config": {"model.layers": None}}, *({"cell": "gla+attention", "config": c} for c in mixed)
    )
    assert list(table.index) == ["gla+attention heads=1", "gla+attention heads=2", "gru"]


def test_names_hold_what_differs_and_sort_by_number(summary):
    table = summary({"length": 1000}, {"length": 200}, {"length": 200, "lr": 0.010004}, {"task": "copy"})
    assert list(table.index) == [
        "gru adding length=200 lr=0.01",
        "gru adding length=200 lr=0.010004",
        "gru adding length=1000 lr=0.01",
        "gru copy",
    ]
    assert table["task.length"].tolist() == [200, 200, 1000, 20]


def test_studies_of_different_tasks_keep_short_names_and_the_page_lists_the_rest(
    summary, tmp_path, monkeypatch
):
    monkeypatch.setattr("longlag.report.write.report.draw_figures", lambda *_: [])
    fixed, fitted = (
        {"model.hidden_size": h, "model.parameter_budget": b} for h, b in ((8, None), (None, 99))
    )
    table = summary(
        {"config": fixed | {"trainer.max_steps": 5}},
        {"config": fitted | {"trainer.max_steps": 5}},
        *(
            {"task": "copy", "lr": 0.5, "config": fixed | {"trainer.max_steps": 7, "probe.enabled": enabled}}
            for enabled in (False, True)
        ),
    )
    assert set(table.index) == {
        *("gru adding hidden_size=8", "gru adding parameter_budget=99"),
        *("gru copy probe.enabled=false", "gru copy probe.enabled=true"),
    }
    assert table["trainer.max_steps"].tolist() == [5, 5, 7, 7]
    page = write_report(tmp_path).read_text()
    listed = re.search(r">task copy</th><td[^>]*>(.*?)<", page)[1].split(", ")
    assert {"optimizer.lr=0.5", "trainer.max_steps=7", "model.hidden_size=8"} <= set(listed)
    assert "unless named" not in page


def test_keys_with_one_ending_keep_their_prefix(summary):
    table = summary(*({"config": {"cell.dropout": p, "model.dropout": [p]}} for p in (0, 1)))
    assert list(table.index) == [
        "gru cell.dropout=0 model.dropout=[0]",
        "gru cell.dropout=1 model.dropout=[1]",
    ]


def test_an_edited_cell_is_not_pooled_with_its_old_self(summary):
    table = summary(*({"result": {"source_hash": digest}} for digest in ("a" * 64, "a" * 64, "b" * 64, None)))
    assert sorted(table["tried"]) == [1, 3] and all(name.startswith("gru source=") for name in table.index)


def test_an_edit_is_named_even_if_a_setting_changed_with_it(summary):
    table = summary({"result": {"source_hash": "a"}}, {"lr": 0.02, "result": {"source_hash": "b"}})
    assert len({re.fullmatch(r"gru source=(\w{8}) lr=0.0[12]", name)[1] for name in table.index}) == 2
    assert table["best_lr"].isna().all()


def test_a_best_rate_at_the_edge_of_those_with_a_result_is_flagged(summary):
    grids = {"gru": (1, 2, 3), "lstm": (2, 1, 3), "rnn": (2, 1, None)}
    runs = [
        {"cell": cell, "lr": lr, "val": val or 0, "status": "finished" if val else "failed"}
        for cell, losses in grids.items()
        for lr, val in zip((0.001, 0.01, 0.1), losses, strict=True)
    ]
    assert summary(*runs)["lr_edge"].dropna().to_dict() == {
        "gru lr=0.001": "lowest",
        "rnn lr=0.01": "highest",
    }


def test_numbers_of_a_group(summary):
    row = summary(
        {"solved_at": 0, "test": 1.0},
        {"solved_at": 50, "test": 2.0},
        {"solved_at": 400, "test": 6.0},
        {"status": "diverged", "result": {"metrics": {"test/loss": 99.0}}},
        {"status": "failed"},
    ).loc["gru"]
    assert row[["solved", "tried", "steps_to_solve", "seconds_to_solve"]].tolist() == [3, 5, 50, 0.5]
    margin = 4.302653 * (7 / 3) ** 0.5  # Student's t at two degrees of freedom, and a variance of 7
    interval = row[["test/loss_low", "test/loss", "test/loss_high", "test/loss_n"]].tolist()
    assert interval == pytest.approx([0, 3, 3 + margin, 3])
    assert row[["parameters", "baseline"]].tolist() == [1234, 1 / 6]


def test_one_seed_has_no_interval_and_a_task_without_a_criterion_no_count(summary):
    table = summary({"task": "music", "result": {"solved": None}}, {})
    assert table["test/loss_low"].isna().all()
    assert table["solved"].isna().to_dict() == {"gru adding": False, "gru music": True}


def test_the_best_rate_is_chosen_by_validation_for_each_cell_and_length(summary):
    best = {("gru", 20): 0.1, ("gru", 40): 0.01, ("rnn", 20): 0.001, ("rnn", 40): 0.1}
    runs = [
        {
            "cell": cell,
            "length": length,
            "lr": lr,
            "val": 1 if lr == rate else 2,
            "test": 5 if lr == rate else 0,
        }
        for ((cell, length), rate), lr in itertools.product(best.items(), (0.001, 0.01, 0.1))
    ]
    marked = summary(*runs).query("best_lr")
    assert marked.set_index(["cell", "task.length"])["optimizer.lr"].to_dict() == best


def test_a_lucky_seed_does_not_make_a_diverging_rate_the_best(summary):
    wild = [{"lr": 1.0, "val": 0.01}, {"lr": 1.0, "status": "diverged"}, {"lr": 1.0, "status": "diverged"}]
    table = summary(*wild, {"lr": 0.1, "val": 0.15}, {"lr": 0.5, "status": "running", "val": 0.001})
    assert table["best_lr"].to_dict() == {"gru lr=0.1": True, "gru lr=0.5": False, "gru lr=1": False}


def test_no_rate_is_marked_where_none_was_swept(summary):
    assert summary({"cell": "gru", "lr": 0.1}, {"cell": "rnn", "lr": 0.01})["best_lr"].isna().all()


def test_the_gradient_at_the_longest_lag(summary):
    row = summary(*({"slope": (s, 0.1), "length": 11} for s in (-150, -2, -1))).loc["gru"]
    assert row[["far_lag", "log10_gradient_before", "log10_gradient_after"]].tolist() == pytest.approx(
        [10, -20, 1]
    )


def test_other_data_under_the_same_path_is_not_pooled(tmp_path):
    for seed, (cell, digest) in enumerate([("gru", "aa"), ("gru", "bb"), ("rnn", "bb")]):
        run = write_run(tmp_path / str(seed), cell, seed, config={"task.path": "data.csv"})
        (run / "task.json").write_text(f'{{"format": 1, "fingerprint": "{digest}"}}')
    assert load_runs(tmp_path).summary["group"].tolist() == ["gru data=aa", "gru data=bb", "rnn data=bb"]


def test_settings_changed_one_at_a_time_are_named_by_the_change(summary):
    usual = {"cell.init": "uniform", "model.dropout": 0, "training.truncate": None, "training.noise": 0}
    table = summary({"config": usual}, *({"config": usual | {key: 5}} for key in usual))
    assert set(table.index) == {"gru", "gru init=5", "gru dropout=5", "gru truncate=5", "gru noise=5"}


def test_a_config_file_that_was_chosen_by_name_names_its_groups(tmp_path):
    remedies = {"none": {}, "cut": {"training.truncate": 5, "cell.init": "orthogonal"}}
    for remedy, lr in itertools.product(remedies, (0.1, 0.2)):
        config = {"training.truncate": None, "cell.init": "uniform"} | remedies[remedy]
        run = write_run(tmp_path / f"{remedy}{lr}", lr=lr, config=config, slope=None)
        RunDirectory(run).write_overrides({"remedy": remedy, "optimizer.lr": str(lr), "seed": "0"}, [])
    names = {f"gru remedy={remedy} lr={lr}" for remedy in remedies for lr in (0.1, 0.2)}
    assert set(load_runs(tmp_path).summary["group"]) == names


def test_an_optimiser_is_named_without_its_options(summary):
    adam, sgd = {"optimizer.name": "adam", "optimizer.eps": 1}, {"optimizer.name": "sgd", "optimizer.beta": 0}
    table = summary({"config": adam}, {"config": sgd, "lr": 1})
    assert list(table.index) == ["gru optimizer=adam lr=0.01", "gru optimizer=sgd lr=1"]
