"""Intervals and tests keep their promises, on simulated seeds whose truth is known."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from longlag.report.analyse.findings import comparisons, findings
from longlag.report.analyse.grouping import group_runs
from longlag.report.analyse.intervals import estimate, share_interval
from longlag.report.read.run import Run


def simulated(rng, kind, cells=2, rates=1, seeds=8, lead=0.0):
    """Groups in which cell 0 is better by `lead`. A seed's luck is shared by all of them, in part."""
    runs, luck = [], rng.normal(size=seeds)
    for cell, rate, seed in itertools.product(range(cells), range(rates), range(seeds)):
        loss = np.exp(0.5 * luck[seed] + rng.normal() - lead * (cell == 0))
        result = {"metrics.val/loss": loss, "metrics.test/loss": loss, "solved": None}
        if kind == "all or nothing":
            result |= {
                "solved": bool(loss < 1),
                "solved_at_step": 100 * int(1 + 5 * loss) if loss < 1 else None,
            }
        config = {"cell.name": f"c{cell}", "task.name": "t", "optimizer.lr": 10.0**-rate, "seed": seed}
        runs.append(Run(Path(str(len(runs))), "finished", config, result))
    return group_runs(runs)


def claims_a_difference(groups):
    return any(
        text.startswith(("Significant", "Why")) for found in findings(groups) for text in found.reasons
    )


@pytest.mark.parametrize(
    ("kind", "cells", "rates", "seeds"), [("loss", 2, 1, 7), ("loss", 4, 1, 12), ("all or nothing", 2, 3, 14)]
)
def test_equal_cells_are_called_different_in_at_most_one_sweep_of_twenty(kind, cells, rates, seeds):
    rng = np.random.default_rng(0)
    claims = sum(claims_a_difference(simulated(rng, kind, cells, rates, seeds)) for _ in range(150))
    assert stats.binomtest(claims, 150, 0.05, alternative="greater").pvalue > 0.1


@pytest.mark.parametrize("kind", ["loss", "all or nothing"])
def test_the_seeds_that_are_said_to_be_enough_are_enough(kind):
    rng = np.random.default_rng(0)
    for cells in (2, 3):
        pair = comparisons(simulated(rng, kind, cells, seeds=3, lead=12))[0]
        assert not pair.significant and pair.enough >= 4 + cells
        assert claims_a_difference(
            simulated(rng, kind, cells, seeds=pair.enough + 6 * (kind != "loss"), lead=12)
        )


def test_p_is_that_of_every_way_to_swap_the_seeds_results():
    groups = simulated(np.random.default_rng(1), "loss", lead=0.7)
    groups[1].runs.reverse()
    first, second = ({run.seed: run.metrics["test/loss"] for run in group.runs} for group in groups)
    gaps = np.array([first[seed] - second[seed] for seed in first])
    ranks = np.abs(gaps).argsort().argsort() + 1
    swapped = np.abs(np.array(list(itertools.product((-1, 1), repeat=8))) @ ranks)
    assert comparisons(groups)[0].p == pytest.approx((swapped >= abs(np.sign(gaps) @ ranks)).mean())


@pytest.mark.parametrize(("solved", "seeds"), [(0, 3), (2, 5), (5, 5)])
def test_all_or_nothing_outcomes_get_the_exact_binomial_interval(solved, seeds):
    expected = tuple(stats.binomtest(solved, seeds).proportion_ci())
    assert share_interval(solved, seeds) == pytest.approx(expected)
    outcomes = (np.arange(seeds) < solved).astype(float)
    assert estimate("test/accuracy", outcomes, False)[1:3] == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.8])
def test_an_accuracys_interval_stays_in_range_and_covers_the_mean(chance):
    rng = np.random.default_rng(0)
    found = [estimate("test/accuracy", np.where(rng.random(5) < chance, 0.99, 0.5), True) for _ in range(200)]
    assert all(0 <= low <= mean <= high <= 1 for mean, low, high, _ in found)
    assert np.mean([low <= 0.5 + 0.49 * chance <= high for _, low, high, _ in found]) >= 0.95


def test_a_loss_is_not_cut_at_one_nor_a_signed_score_at_zero():
    assert estimate("test/loss", np.array([0.7, 0.9]), True)[1:3] == pytest.approx((0, 0.8 + 1.27062))
    assert estimate("test/r2", np.array([-0.1, 0.1]), False)[1:3] == pytest.approx((-1.27062, 1))
