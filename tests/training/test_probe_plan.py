"""The default probe's schedule and batch."""

import itertools

import pandas as pd
import pytest
from training.harness import train

from longlag.training.callbacks import probe_plan
from longlag.training.callbacks.probe_plan import (
    BUDGET,
    MINUTE,
    Workload,
    default_batch_size,
    first_gap,
    is_probe_step,
)


def lstm(length, width, layers=1, batch=32):
    return Workload(layers, 4 * width * (width + 3 + (layers - 1) * (2 * width + 1)), length, batch * length)


def test_default_probes_thin_out():
    steps = [step for step in range(3000) if is_probe_step(step, None)]
    assert steps == [0, 100, 200, 300, 400, 600, 900, 1300, 1900, 2800]
    assert [step for step in range(9000) if is_probe_step(step, None, 300)] == [3 * step for step in steps]
    assert [step for step in range(20) if is_probe_step(step, 7, 300)] == [0, 7, 14]


@pytest.mark.parametrize("work", [lstm(100, 32), lstm(100, 64), lstm(300, 96, batch=48), lstm(100, 128, 2)])
def test_small_runs_such_as_the_quickstart_get_every_probe_on_the_whole_batch(work):
    assert (default_batch_size(work), first_gap(work, 16)) == (16, 100)


def test_the_gap_is_the_least_that_keeps_a_minute_within_the_budget():
    for sizes in itertools.product((10, 300, 1000, 3000, 50_000), (8, 96, 512), (1, 3), (4, 64)):
        work = lstm(*sizes)
        size = default_batch_size(work)
        gap, steps = first_gap(work, size), range(100, int(MINUTE / work.step_seconds()) + 1, 100)
        allowed = max(BUDGET / work.probe_seconds(size), 2)
        assert 2 + sum(is_probe_step(step, None, gap) for step in steps) <= allowed
        assert gap == 100 or 2 + sum(is_probe_step(step, None, gap - 100) for step in steps) > allowed


def test_the_batch_shrinks_with_length_and_width():
    assert [default_batch_size(lstm(length, 96)) for length in (1000, 3000, 50_000)] == [16, 8, 4]
    assert [default_batch_size(lstm(1000, width)) for width in (96, 256, 1024)] == [16, 8, 4]


@pytest.mark.parametrize(
    ("budget", "overrides", "steps", "count"),
    [
        (BUDGET, [], [0, 4, 8, 12], 16),
        (0, [], [0, 12], 4),
        (0, ["probe.every=5", "probe.batch_size=9"], [0, 5, 10, 12], 9),
    ],
)
def test_a_run_follows_the_plan_unless_its_config_says_otherwise(
    tmp_path, monkeypatch, budget, overrides, steps, count
):
    monkeypatch.setattr(probe_plan, "FIRST_GAP", 4)
    monkeypatch.setattr(probe_plan, "BUDGET", budget)
    train(tmp_path, "task.batch_size=20", *(overrides or ["probe.every=null"]))
    flow = pd.read_parquet(tmp_path / "gradient_flow.parquet")
    assert (list(flow.step.unique()), set(flow["count"])) == (steps, {count})
