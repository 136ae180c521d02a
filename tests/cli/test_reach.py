"""`longlag reach`: its search against the whole grid, and the command from end to end."""

import itertools
import json
import re

import numpy as np
import pytest

from longlag.cli import main
from longlag.reach import Trial, default_lengths, next_trials

LENGTHS, RATES = [10, 20, 50, 100, 200], ["a", "b", "c"]
QUICK = "model.hidden_size=8 logger.mode=disabled trainer.enable_progress_bar=false task.evaluation_size=32"
# Whether a run solves it follows from its length alone, which keeps the runs down to two steps.
EASY_UP_TO = """
    from longlag import register_task
    from longlag.plugins.tasks.adding import Adding

    @register_task("easy")
    class Easy(Adding):
        def __init__(self, up_to: int = 20, **options):
            super().__init__(**options)
            self.up_to = up_to

        def shortest(self):
            return 15

        def solved(self, metrics):
            return self.length <= self.up_to if self.up_to else None
"""


def search(seeds, outcome):
    solved = {}
    while trials := next_trials(LENGTHS, RATES, seeds, solved):
        solved |= {trial: outcome(trial) for trial in trials}
    return solved


def longest(solved, seeds):
    wins = [trial[:2] for trial, outcome in solved.items() if outcome]
    return max((length for length, rate in wins if 2 * wins.count((length, rate)) > len(seeds)), default=0)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_the_search_finds_what_the_whole_grid_does_with_under_half_the_runs(count):
    rng, seeds, used = np.random.default_rng(count), list(map(str, range(count))), []
    for _ in range(100):
        limits = {pair: rng.choice([0, *LENGTHS]) for pair in itertools.product(RATES, seeds)}
        grid = {Trial(length, *pair): bool(length <= limits[pair]) for length in LENGTHS for pair in limits}
        solved = search(seeds, grid.get)
        assert longest(solved, seeds) == longest(grid, seeds)
        used.append(len(solved) / len(grid))
    assert np.mean(used) < 0.5


def test_a_crash_is_not_a_failure_and_hopeless_lengths_are_not_run():
    solved = search(["0", "1", "2"], lambda trial: None if trial.seed != "2" else trial.length < 20)
    assert max(trial.length for trial in solved) == 20
    assert len(search(["0", "1", "2"], lambda trial: False)) == 2 * len(RATES)


def test_default_lengths():
    assert default_lengths(10, 1000) == [10, 20, 50, 100, 200, 500, 1000]
    assert default_lengths(30, 150) == [30, 50, 100, 150]


def reach(*words):
    return main(["reach", "task=easy", *QUICK.split(), "trainer.max_steps=2", "hydra.sweep.dir=out", *words])


def test_the_command_ranks_the_cells_and_continues(add_plugin, tmp_path, capsys):
    add_plugin("easy", EASY_UP_TO)
    words = ["cell=gru", "optimizer.lr=0.1,0.01", "seed=0,1,2"]
    assert reach(*words, "--max-length", "20") == 0
    assert re.search(r"gru +20 \(the longest tried\) +0.1 +2/2 +2 +- +\d+\+? ", capsys.readouterr().out)
    first = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/**/result.json")}
    assert sorted(str(path.parent.relative_to(tmp_path / "out")) for path in first) == [
        "gru/length_20/lr_0.1_seed_0",
        "gru/length_20/lr_0.1_seed_1",
    ]
    assert reach(*words) == 0
    assert re.search(r"gru +20 +0.1 +2/2 +2 +50 ", capsys.readouterr().out)
    assert all(path.stat().st_mtime_ns == time for path, time in first.items())
    results = [json.loads(path.read_text()) for path in tmp_path.glob("out/**/result.json")]
    assert [result["solved"] for result in results].count(False) == 4 == len(results) - 2
    assert (tmp_path / "out" / "figures" / "reach.pdf").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("task.length=10,20", "15"),
        ("task.length=a,b", "whole numbers"),
        ("task.up_to=0", "does not say when it is solved"),
        ("optimizer.lr=0.1,-1", "optimizer.lr"),
        ("--max-length=5", "under the first length"),
    ],
)
def test_what_would_stop_the_search_stops_it_before_any_run(add_plugin, tmp_path, capsys, word, message):
    add_plugin("easy", EASY_UP_TO)
    assert reach(word) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.glob("out/**/config.yaml"))
