"""A score is of the length and the rows that its label says, and a shortcut scores what is stated."""

import math

import pytest
import torch
from tasks import made_up_data as made_up
from tasks.test_task_contract import measured
from torch.nn.functional import one_hot

from longlag import make_task


@pytest.mark.parametrize("name", ["parity", "copy", "adding", "group_words", "fuzzy_recall"])
def test_min_length_shortens_training_alone(name):
    ranged, fixed = make_task(name, length=40, min_length=20), make_task(name, length=40)
    assert len({ranged.batch("train", 0, step).inputs.shape[1] for step in range(9)}) > 3
    for split in ("val", "test"):
        assert all(
            torch.equal(ranged.batch(split, 0, i).inputs, fixed.batch(split, 0, i).inputs) for i in range(4)
        )
    assert ranged.baseline() == fixed.baseline()


def by_table(cues, batch, classes):
    """The outputs of the best table from a cue of each sequence to its class."""
    table = torch.zeros(int(cues.max()) + 1, classes)
    table.index_put_((cues, batch.targets[:, 0]), torch.ones(()), accumulate=True)
    return table[cues, None].log().expand(-1, batch.inputs.shape[1], -1)


def by_counts(tokens, batch, classes):
    """Outputs that favour each class by how often it is among `tokens`, but never class 0."""
    counts = one_hot(tokens, classes + 1).sum(1)[:, None, :-1].float().index_fill(2, torch.tensor(0), 0)
    blank = one_hot(torch.tensor(0), classes)
    return torch.where(batch.targets[..., None] == 0, blank, counts).log()


def count_of_ys(batch):
    return (batch.inputs == 5).sum(1)


@pytest.mark.parametrize(
    ("name", "options", "rule"),
    [
        ("listops", {}, lambda b: by_table(b.inputs[:, 0], b, 10)),
        ("mqar", {}, lambda b: by_counts(b.inputs[:, 1:8:2], b, 128)),
        ("copy", {}, lambda b: by_counts(b.inputs[:, :10], b, 9)),
        ("selective_copy", {}, lambda b: by_counts(b.inputs[:, :30], b, 15)),
        ("temporal_order", {}, lambda b: by_table(count_of_ys(b), b, 4)),
        ("temporal_order", {"symbols": 3, "variant": "pascanu"}, lambda b: by_table(count_of_ys(b), b, 8)),
    ],
)
def test_a_shortcut_scores_what_it_states(name, options, rule):
    task = make_task(name, length=30, batch_size=4000, **options)
    batch, stated = task.batch("val", 1, 0), task.shortcut().scores
    scores = measured(task, rule(batch), batch)
    assert stated == pytest.approx({key: scores[key] for key in stated}, rel=0.06)
    assert stated["accuracy"] > task.baseline_metrics()["accuracy"] + 0.1


@pytest.mark.parametrize("length", [9, 30])
def test_the_reber_grammar_alone_gets_half_the_strings(length):
    task = make_task("reber", length=length, strings=2000, batch_size=2000)
    batch = task.batch("test", 0, 0)
    outputs = one_hot(batch.targets, 7).amax(2).float().log()
    outputs[torch.arange(2000), batch.lengths - 2, 1:3] = torch.tensor([1e-3, 0])
    assert task.shortcut().scores == pytest.approx(measured(task, outputs, batch), abs=0.025)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_sample_has_texts_of_all_lengths(tmp_path, count):
    rows = [f"{'word ' * (2 + i % 3 + 20 * (i % 4 > 0))}{i},{'ab'[i % 4 > 0]}\n" for i in range(800)]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    task = make_task("text_classification", path=str(tmp_path / "a.csv"), batch_size=8)
    batches = list(task.sample("test", 0, count))
    assert [len(batch.inputs) for batch in batches] == [8] * count
    loss = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    assert task.baseline_on(batches) == pytest.approx({"loss": loss, "accuracy": 0.75})
    assert task.baseline_on([task.batch("test", 0, 0)]) == pytest.approx({"loss": math.log(4), "accuracy": 0})


@pytest.mark.parametrize(
    ("name", "options"),
    [("text_classification", {}), ("music", {}), ("forecast", {}), ("language_model", {"length": 5})],
)
def test_the_baseline_of_all_batches_is_that_of_the_split(tmp_path, name, options):
    task = make_task(name, path=str(getattr(made_up, name)(tmp_path)), batch_size=2, **options)
    assert task.baseline_on(task.sample("test", 0, 10**6)) == pytest.approx(
        {"loss": task.baseline(), **task.baseline_metrics()}
    )
    assert [batch.continues for batch in task.sample("test", 0, 2)] == [False, name == "language_model"]
