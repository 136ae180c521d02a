"""The words follow the data, whichever cell it favours."""

import itertools
import math

import pytest
from report.fake_runs import write_run

from longlag.report.analyse.findings import findings, length_series
from longlag.report.analyse.groups import group_runs
from longlag.report.read.runs import read_runs
from longlag.report.text import interval, power

FLAT, FADING, GROWING = (-0.01, -0.01), (-1, -1), (0, 2)


@pytest.fixture
def groups(tmp_path):
    def build(*runs):
        for index, options in enumerate(runs):
            write_run(tmp_path / str(index), **{"seed": index, "length": 21} | options)
        return group_runs(read_runs([tmp_path]))

    return build


@pytest.mark.parametrize(("good", "bad"), [("lstm", "rnn"), ("rnn", "lstm")])
def test_a_vanishing_gradient_is_named_as_the_reason(groups, good, bad):
    (finding,) = findings(groups({"cell": good, "solved_at": 75}, {"cell": bad, "slope": FADING}))
    assert finding.result.startswith(
        f"Solved by {good} (1 of 1 seed, median 75 steps). Not solved by {bad} (0 "
    )
    assert finding.reasons[0].startswith(f"Why: the gradient of {bad} vanishes. Going back 20 steps")
    assert f"1e-20 before training (against 0.63 in {good})" in finding.reasons[0]


@pytest.mark.parametrize(
    ("winner", "loser", "words"),
    [
        (FLAT, GROWING, "Why: the gradient of rnn explodes."),
        (FLAT, FLAT, "The gradient does not explain rnn"),
        (FADING, FLAT, "The gradient does not explain rnn"),
        (FADING, FADING, "The gradient of rnn vanishes, but so it does where the task is solved."),
        (None, FADING, "A possible cause: the gradient of rnn vanishes."),
    ],
)
def test_the_gradient_is_blamed_only_when_it_sets_a_cell_apart(groups, winner, loser, words):
    (finding,) = findings(groups({"solved_at": 75, "slope": winner}, {"cell": "rnn", "slope": loser}))
    assert finding.reasons[0].startswith(words)


def test_a_crash_is_no_verdict_on_a_cell(groups):
    (finding,) = findings(groups({"solved_at": 75}, {"cell": "rnn", "status": "failed", "slope": FADING}))
    assert "rnn" not in finding.result
    assert finding.reasons == ["No run of rnn has finished."]


def test_without_a_criterion_cells_are_ranked_by_validation(groups):
    def run(cell, loss, accuracy):
        metrics = {"val/loss": loss, "test/loss": 1 - loss, "test/accuracy": accuracy}
        known = {"solved": None, "headline": "accuracy", "baseline_metrics": {"accuracy": 0.5}}
        return {"cell": cell, "result": known | {"metrics": metrics}}

    runs = [run("rnn", 0.4, 0.7), run("rnn", 0.4, 0.72), run("gru", 0.5, 0.8), run("gru", 0.5, 0.82)]
    assert findings(groups(*runs))[0].result == (
        "rnn has the lowest validation loss, and test accuracy 0.710 ± 0.13 against 0.5 without memory. "
        "Then: gru (0.810 ± 0.13). The intervals of rnn and gru overlap."
    )


def test_tasks_are_never_compared_with_each_other(groups):
    found = findings(groups({"solved_at": 75}, {"cell": "rnn", "task": "copy"}))
    assert [finding.subject for finding in found] == ["adding at length 21", "copy at length 21"]
    assert "rnn" not in found[0].result and "gru" not in found[1].result


def test_an_option_that_follows_the_length_stays_in_one_series(groups):
    runs = [
        {
            "length": n,
            "config": {"cell.chrono": n if tied else None},
            "solved_at": 5 if tied or n < 15 else None,
        }
        for n, tied in itertools.product((10, 20, 30), (True, False))
    ]
    grouped = groups(*runs)
    series = {
        pooled.name: [group.solved for group in same] for pooled, same in length_series(grouped).items()
    }
    assert series == {"gru": [1, 1, 1], "gru chrono=null": [1, 0, 0]}
    assert findings(grouped)[0].result.endswith("30 for gru; 10 for gru chrono=null.")


def test_numbers_keep_the_digits_that_matter():
    logs = (-1505.1, -2, 0, 400, -math.inf, math.nan)
    assert [power(value) for value in logs] == ["1e-1505", "0.01", "1", "1e+400", "0", "-"]
    assert interval(8.4512, 0.0031) == "8.451 ± 0.0031"
    assert interval(0.0, 0.0) == "0.00 ± 0"


def test_runs_that_diverge_before_validation_count_as_unsolved(groups):
    early = {"status": "diverged", "result": {"solved": None}}
    grouped = groups(
        {"length": 10, "solved_at": 5},
        {"length": 20},
        early | {"cell": "rnn", "length": 10},
        early | {"cell": "rnn", "length": 30},
    )
    found = findings(grouped)
    assert found[0].result.endswith("10 for gru; none for rnn.")
    assert found[-1].result == "Not solved by rnn (0 of 1 seed, 1 diverged)."
