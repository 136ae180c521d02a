"""The words follow the data, whichever cell it favours, and claim no more than it shows."""

import itertools
import math

import pytest
from report.fake_runs import write_run

from longlag.report.analyse.findings import findings
from longlag.report.analyse.grouping import group_runs
from longlag.report.read.runs import read_runs
from longlag.report.text import interval, power

FLAT, FADING, GROWING = (-0.01, -0.01), (-1, -1), (1, 1)
SOLVES = {"solved_at": 75}
DECLINED = "This sweep does not show what holds back"


@pytest.fixture
def found(tmp_path):
    def build(*groups, seeds=1):
        for index, (options, seed) in enumerate(itertools.product(groups, range(seeds))):
            write_run(tmp_path / str(index), **{"seed": seed, "length": 21} | options)
        return findings(group_runs(read_runs([tmp_path])))

    return build


def with_(key, value, **options):
    return {"config": {key: value}} | options


@pytest.mark.parametrize(("good", "bad"), [("lstm", "rnn"), ("rnn", "lstm")])
def test_between_cells_a_vanishing_gradient_is_no_more_than_a_possible_cause(found, good, bad):
    (finding,) = found({"cell": good} | SOLVES, {"cell": bad, "slope": FADING, "relevant_lag": 15}, seeds=6)
    assert finding.result.startswith(
        f"Solved by {good} (6 of 6 seeds, median 75 steps). Not solved by {bad} (0 "
    )
    assert finding.reasons[0].startswith(f"A possible cause: the gradient of {bad} vanishes.")
    assert "1e-15 of its gradient to lag 15" in finding.reasons[0]
    assert finding.reasons[1] == (
        f"Significant, paired by seed: {good} solves it sooner or more often than {bad} (p = 0.031)."
    )


CAUSES = {
    "vanishing": (
        with_("cell.gain", 1),
        with_("cell.gain", 0, slope=FADING),
        "the gradient of gru gain=0 vanishes",
    ),
    "exploding": (
        with_("cell.gain", 1),
        with_("cell.gain", 9, slope=GROWING),
        "the gradient of gru gain=9 explodes",
    ),
    "unclipped": (
        with_("trainer.gradient_clip_val", 1, slope=GROWING),
        with_("trainer.gradient_clip_val", None, slope=GROWING),
        "the gradient of gru gradient_clip_val=null explodes",
    ),
    "truncation": (
        with_("training.truncate", None),
        with_("training.truncate", 5),
        "truncation cuts the gradient of",
    ),
    "capacity": (
        with_("model.hidden_size", 32),
        with_("model.hidden_size", 1, slope=FADING, result={"parameters": 9}),
        "the capacity of gru hidden_size=1 is too small",
    ),
    "high rate": ({}, {"lr": 10, "slope": (-0.01, -3)}, "the learning rate of gru lr=10 is too high"),
    "low rate": (
        {"slope": FADING},
        {"lr": 1e-6, "slope": FADING},
        "the learning rate of gru lr=1e-06 is too low",
    ),
    "an edit": (
        {"result": {"source_hash": "a"}},
        {"result": {"source_hash": "b"}},
        "one setting holds gru source=",
    ),
}


@pytest.mark.parametrize(("seeds", "claim"), [(2, "A possible cause"), (6, "Why")])
@pytest.mark.parametrize("planted", CAUSES)
def test_a_planted_cause_is_named_and_is_sure_only_with_enough_seeds(found, planted, seeds, claim):
    winner, loser, words = CAUSES[planted]
    (finding,) = found(winner | SOLVES, loser, seeds=seeds)
    (cause,) = (reason for reason in finding.reasons if reason.startswith(("Why", "A possible", DECLINED)))
    assert cause.startswith(f"{claim}: {words}")


@pytest.mark.parametrize(
    ("winner", "loser", "words"),
    [
        (SOLVES, {"slope": FADING, "relevant_lag": 1}, "neither too little nor too much"),
        (SOLVES, {"slope": (-0.01, -3)}, "neither too little nor too much"),
        (SOLVES | {"slope": (-0.5, 0)}, {"slope": (-0.35, -0.35)}, "but gru solves it with 1e-10"),
        (SOLVES, {"slope": FADING, "relevant_lag": None}, "do not record which steps matter"),
        (SOLVES, {"slope": FADING, "lr": 1e-6}, "in several ways at once, such as its cell and optimizer.lr"),
        (
            with_("task.min_length", 2, **SOLVES),
            with_("task.min_length", 2, slope=FADING),
            "shorter sequences",
        ),
        ({}, {"slope": FADING}, "nothing to compare with"),
    ],
)
def test_the_gradient_is_not_blamed_without_evidence(found, winner, loser, words):
    (finding,) = found(winner, {"cell": "rnn"} | loser)
    assert finding.reasons[0].startswith(DECLINED) and words in finding.reasons[0]


def test_truncation_is_seen_across_cells_where_it_cuts_a_needed_lag(found):
    (finding,) = found(SOLVES, with_("training.truncate", 20, cell="rnn"))
    assert finding.reasons[0].startswith("A possible cause: truncation cuts the gradient of rnn truncate=20.")


def test_a_crash_is_no_verdict_on_a_cell(found):
    crashed = {"cell": "rnn", "status": "failed", "slope": FADING, "result": {"error": "KeyError: 3."}}
    (finding,) = found(SOLVES, crashed)
    assert "rnn" not in finding.result
    assert finding.reasons == [
        "No run of rnn has a result: a crash (KeyError: 3), which says nothing about what can be learnt."
    ]


def test_without_a_criterion_cells_are_ranked_by_validation(found):
    def run(cell, seed, loss, accuracy):
        metrics = {"val/loss": loss, "test/loss": 1 - loss, "test/accuracy": accuracy}
        known = {"solved": None, "headline": "accuracy", "baseline_metrics": {"accuracy": 0.5}}
        known["shortcut"] = {"name": "the first token", "scores": {"accuracy": 0.6}}
        return {"cell": cell, "seed": seed, "result": known | {"metrics": metrics}}

    (finding,) = found(
        run("rnn", 0, 0.4, 0.7), run("rnn", 1, 0.4, 0.72), run("gru", 0, 0.5, 0.5), run("gru", 1, 0.5, 0.7)
    )
    assert finding.result == (
        "rnn has the lowest validation loss, and test accuracy 0.710 [0.58, 0.84] against 0.5 without memory "
        "and 0.6 from the first token. Then: gru 0.600 [0, 1]."
    )
    assert finding.reasons == [
        "2 seeds are too few to tell rnn from gru. If the seeds go on like these, 6 would be enough."
    ]


def test_tasks_are_never_compared_with_each_other(found):
    first, second = found(SOLVES, {"cell": "rnn", "task": "copy"})
    assert [first.subject, second.subject] == ["adding at length 21", "copy at length 21"]
    assert "rnn" not in first.result and "gru" not in second.result


def test_an_option_that_follows_the_length_stays_in_one_series(found):
    runs = [
        with_("cell.chrono", n if tied else None, length=n, solved_at=5 if tied or n < 15 else None)
        for n, tied in itertools.product((10, 20, 30), (True, False))
    ]
    assert found(*runs)[0].result.endswith("30 (the longest tried) for gru; 10 for gru chrono=null.")


def test_a_length_without_a_result_does_not_shorten_a_cells_longest(found):
    runs = [{"cell": cell, "length": 10} | SOLVES for cell in ("gru", "lstm", "mine")]
    runs += [{"length": 20, "status": "failed"}, {"cell": "lstm", "length": 20}]
    runs += [{"cell": "mine", "length": 20, "lr": 0.1}, {"cell": "mine", "length": 20} | SOLVES]
    runs += [
        {"cell": "rnn", "length": 10, "seed": n, "status": "running" if n else "finished"} for n in range(3)
    ]
    assert found(*runs)[0].result.endswith(
        "20 (the longest tried) for mine; at least 10 (no result at 20) for gru; 10 for lstm; "
        "unknown (no result at 10) for rnn."
    )


def test_runs_that_diverge_before_validation_count_as_unsolved(found):
    early = {"cell": "rnn", "status": "diverged", "result": {"solved": None}}
    both = found({"length": 10} | SOLVES, {"length": 20}, early | {"length": 10}, early | {"length": 30})
    assert both[0].result.endswith("10 for gru; none for rnn.")
    assert both[-1].result == "Not solved by rnn (0 of 1 seed, 1 diverged)."


def test_length_generalisation_is_judged_for_those_that_learnt_the_task(found):
    def run(cell, trained, *longer):
        metrics = {f"test/length_{n}/accuracy": value for n, value in zip((40, 80), longer, strict=True)}
        metrics |= {"test/accuracy": trained, "test/loss": 1 - trained, "val/loss": 1 - trained}
        result = {"headline": "accuracy", "baseline": 0.5, "baseline_metrics": {"accuracy": 0.5}}
        return {"cell": cell, "result": result | {"metrics": metrics}}

    runs = run("a", 0.51, 0.51, 0.51), run("b", 1, 0.9, 1), run("c", 1, 0.96, 0.5), run("d", 1, 1, 0.99)
    assert found(*runs)[1].result.startswith(
        "Holds up to 80, the longest tested: d (1 at 21, 0.99 at 80). "
        "Holds up to 40: c (1 at 21, 0.5 at 80). "
        "Falls by 40: b (1 at 21, 1 at 80). Has learnt too little"
    )


def test_numbers_keep_the_digits_that_matter():
    logs = (-1505.1, -2, 0, 400, -math.inf, math.nan)
    assert [power(value) for value in logs] == ["1e-1505", "0.01", "1", "1e+400", "0", "-"]
    assert interval(8.4512, 8.4481, 8.4543) == "8.4512 [8.448, 8.454]"
    assert interval(0.0, 0.0, 0.0) == "0.00 [0, 0]"
