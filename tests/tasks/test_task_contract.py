"""What every generated task promises: seeding, other lengths, baselines, and the papers' criteria."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from longlag import Batch, Classification, LonglagError, Regression, make_task
from longlag.data import Generated

GENERATED = [
    ("adding", {}),
    ("adding", {"variant": "hochreiter"}),
    ("adding", {"variant": "pascanu"}),
    ("multiplication", {}),
    ("multiplication", {"variant": "pascanu"}),
    ("copy", {}),
    ("temporal_order", {"symbols": 3}),
    ("temporal_order", {"variant": "pascanu"}),
    ("long_lag", {"distractors": 3}),
    ("parity", {}),
    ("selective_copy", {}),
    ("mqar", {"vocabulary": 16}),
    ("listops", {}),
    ("reber", {}),
    ("group_words", {"group": "A5"}),
    ("modular_arithmetic", {}),
    ("modular_arithmetic", {"brackets": True}),
    ("cycle_navigation", {}),
    ("noisy_recall", {}),
    ("fuzzy_recall", {}),
]


def measured(task, outputs, batch):
    metrics = task.metrics()
    task.update_metrics(metrics, outputs, batch)
    loss = task.loss(outputs[batch.mask][:, None], batch.targets[batch.mask][:, None]).mean().item()
    return {"loss": loss, **{name: metric.compute().item() for name, metric in metrics.items()}}


def perfect(task, batch):
    if batch.targets.is_floating_point():
        return batch.targets.clone()
    hot = torch.nn.functional.one_hot(batch.targets, task.output_size)
    return 30.0 * (hot.amax(2) if hot.dim() == 4 else hot)


@pytest.mark.parametrize(("name", "options"), GENERATED)
def test_batches_depend_on_split_seed_and_step_alone(name, options):
    task, fresh = (make_task(name, length=40, **options) for _ in range(2))
    keys = [("train", 0, 0), ("train", 0, 1), ("train", 1, 0), ("val", 0, 0), ("test", 0, 0)]
    forward = [str(task.batch(*key).inputs.tolist()) for key in keys]
    assert [str(fresh.batch(*key).inputs.tolist()) for key in keys[::-1]] == forward[::-1]
    assert len(set(forward)) == len(keys)
    assert task.at_length(400).probe_batch(0).inputs.shape[1] > 300


def test_the_random_streams_never_change():
    """A resumed run must see the data that it would have seen."""
    assert make_task("parity", length=24).batch("train", 0, 5).inputs[0].tolist() == list(
        map(int, "111001011011001101010111")
    )


@pytest.mark.parametrize(("name", "options"), GENERATED)
def test_right_answers_solve_a_task_and_constant_or_nan_ones_do_not(name, options):
    task = make_task(name, length=40, **options)
    batch = task.batch("val", 0, 0)
    outputs = perfect(task, batch)
    assert task.solved(measured(task, outputs, batch)) is True
    assert task.solved(measured(task, outputs * 0, batch)) is False
    assert task.solved(measured(task, outputs * math.nan, batch)) is False


@pytest.mark.parametrize(("name", "options"), GENERATED)
def test_baseline_is_the_loss_of_the_best_model_without_memory(name, options):
    task = make_task(name, length=40, batch_size=4096, **options)
    batch = task.batch("test", 0, 0)
    targets = batch.targets[batch.mask]
    if targets.is_floating_point():
        best = targets.var().item()
    else:
        # Arjovsky's baseline knows when to answer. The others know the current symbol.
        given = torch.arange(60).expand(4096, 60) if name == "copy" else batch.inputs
        pairs = np.stack([given[batch.mask], targets[:, 0] if name == "reber" else targets])
        counts = np.zeros(pairs.max(1) + 1)
        np.add.at(counts, tuple(pairs), 1)
        best = -np.log(counts[tuple(pairs)] / counts.sum(1)[pairs[0]]).mean()
    assert task.baseline() == pytest.approx(best, rel=0.05)


@pytest.mark.parametrize(
    ("name", "options", "miss", "wrong", "solved"),
    [
        ("adding", {"variant": "hochreiter"}, 0.039, 100, True),
        ("adding", {"variant": "hochreiter"}, 0.041, 1, False),
        ("adding", {"variant": "hochreiter"}, 0.011, 2000, False),
        ("adding", {"variant": "pascanu"}, 0.19, 2000, True),
        ("adding", {"variant": "pascanu"}, 0.21, 20, True),
        ("adding", {"variant": "pascanu"}, 0.21, 21, False),
        ("adding", {}, 0.099, 2000, True),
        ("adding", {}, 0.101, 2000, False),
        ("multiplication", {}, 0.05, 139, True),
        ("multiplication", {}, 0.05, 140, False),
        ("multiplication", {"max_error_rate": 12 / 2000}, 0.05, 13, False),
        ("temporal_order", {}, 0.29, 100, True),
        ("temporal_order", {}, 0.31, 1, False),
        ("temporal_order", {}, 0.11, 2000, False),
        ("temporal_order", {"variant": "pascanu"}, 0.6, 2000, True),
        ("long_lag", {}, 0.19, 2000, True),
        ("long_lag", {}, 0.21, 1, False),
    ],
)
def test_criteria_of_the_papers(name, options, miss, wrong, solved):
    """`wrong` of 2,000 answers miss their target by `miss`."""
    task = make_task(name, length=30, batch_size=2000, **options)
    batch = task.batch("val", 0, 0)
    outputs = perfect(task, batch)
    if task.output_size == 1:
        outputs[:wrong] += miss
    else:
        outputs[:wrong] = torch.where(outputs[:wrong] > 0, 1 - miss, miss / (task.output_size - 1)).log()
    assert task.solved(measured(task, outputs, batch)) is solved


def test_copy_gives_no_credit_for_blanks():
    task = make_task("copy")
    batch = task.batch("val", 0, 0)
    outputs = perfect(task, batch._replace(targets=batch.targets * 0))
    assert measured(task, outputs, batch)["accuracy"] == 0


def test_reber_needs_the_second_k_and_probes_from_it():
    task = make_task("reber")
    batch, probe = task.batch("val", 0, 0), task.probe_batch(0)
    outputs = perfect(task, batch)
    outputs[0, batch.lengths[0] - 2, 1:3] = outputs[0, batch.lengths[0] - 2, 1:3].flip(0)
    assert measured(task, outputs, batch)["sequence_accuracy"] == 31 / 32
    assert torch.equal(probe.targets[torch.arange(32), probe.lengths - 1, 0], probe.inputs[:, 1])


class First(Classification):
    input_size = output_size = 3

    def __init__(self, length=5, size=2):
        self.steps, self.size = length, size

    def batch(self, split, seed, step):
        symbols = self.rng(split, seed, step).integers(3, size=(self.size, self.steps))
        return Batch.at_end(symbols, symbols[:, 0])

    def baseline(self):
        return math.log(3)


class Peak(Regression, Generated):
    input_size = output_size = 1

    def generate(self, rng, length):
        values = rng.random((self.batch_size, length, 1))
        return Batch.at_end(values, values.max(1))

    def baseline(self):
        return self.length / (self.length + 1) ** 2 / (self.length + 2)


def test_a_users_generated_regression_has_a_criterion_once_it_reports_accuracy():
    task = Peak()
    batch = task.batch("val", 0, 0)
    right = perfect(task, batch)
    assert task.solved(measured(task, right, batch)) is None
    with pytest.raises(LonglagError, match="max_error_rate needs an accuracy"):
        Peak(max_error_rate=0.1).solved(measured(task, right, batch))
    task.score_names = ("mae", "accuracy")
    assert task.solved(measured(task, right + 0.039, batch)) is True
    assert task.solved(measured(task, right + 0.041, batch)) is False


@pytest.mark.parametrize(("outputs", "targets"), [((5, 1, 1), (5, 1)), ((5, 1, 3), (5, 1, 1))])
def test_regression_does_not_broadcast_its_targets(outputs, targets):
    with pytest.raises(LonglagError, match="a target for each output"):
        Peak().loss(torch.zeros(outputs), torch.zeros(targets))


def test_a_users_task_is_rebuilt_at_another_length():
    assert First(4, 7).at_length(9).batch("val", 0, 0).inputs.shape == (7, 9)
    ranged = make_task("parity", length=40, min_length=1).at_length(55)
    assert {ranged.batch("test", 0, step).inputs.shape[1] for step in range(9)} == {55}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adding", {"length": 1}, "task.length must lie between 2 and 1,000,000"),
        ("adding", {"length": 10**9}, "task.length must lie between"),
        ("copy", {"min_length": 101}, "task.min_length"),
        ("mqar", {"length": 15}, "between 16"),
        ("parity", {"batch_size": 0}, "task.batch_size"),
        ("temporal_order", {"symbols": 4}, "task.symbols"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(LonglagError, match=message):
        make_task(name, **options)


def test_finding_the_tasks_imports_no_heavy_library():
    heavy = "{'pandas', 'scipy', 'numba', 'torchmetrics', 'pooch', 'bs4'}"
    code = f"import longlag, sys; longlag.make_task('adding'); print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
