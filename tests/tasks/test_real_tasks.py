"""Tasks on files: splits, batches, what is fitted, and baselines."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import scipy.io
import torch
from tasks import made_up_data as made_up

from longlag import LonglagError, make_task


def batches(task, split, seed=0, epoch=0):
    count = task.epoch_batches() if split == "train" else task.evaluation_batches(split)
    return [task.batch(split, seed, epoch * count + step) for step in range(count)]


def sequences(task, split, **options):
    return [
        row if batch.lengths is None else row[: batch.lengths[b]]
        for batch in batches(task, split, **options)
        for b, row in enumerate(batch.inputs)
    ]


def test_an_epoch_has_each_example_once_beside_others_of_its_length(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{'word ' * n}\t{n % 2}\n" for n in range(1, 301)))
    task = make_task("text_classification", path=str(tmp_path / "a.tsv"), batch_size=8)
    first, second = ([len(row) for row in sequences(task, "train", epoch=epoch)] for epoch in (0, 1))
    held_out = [len(row) for split in ("val", "test") for row in sequences(task, split)]
    assert first != second
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(1, 301))
    assert len(held_out) == 60
    assert sum(batch.inputs.numel() for batch in batches(task, "train")) < 1.3 * sum(first)
    assert [len(row) for row in sequences(task, "train")] == first


def test_vocabulary_and_baseline_come_from_training_alone(tmp_path):
    (tmp_path / "train.tsv").write_text(
        "It doesn\u2019t work\tneg\nit does n't WORK\tNEG\nit rare\tpos\nit\tneg"
    )
    (tmp_path / "dev.tsv").write_text("leak leak\tpos")
    (tmp_path / "test.tsv").write_text("leak it\tPos\nleak it too\tneg")
    task = make_task("text_classification", path=str(tmp_path))
    assert sorted(task.fitted["vocabulary"]) == ["does", "it", "n't", "work"]
    assert [row.tolist() for row in sequences(task, "test")] == [[0, 1], [0, 1, 0]]
    assert task.fitted["classes"] == ["neg", "pos"]
    assert task.baseline() == pytest.approx(-(math.log(3 / 4) + math.log(1 / 4)) / 2)
    (tmp_path / "test.tsv").write_text("it\tpos\nit too\tmeh")
    with pytest.raises(LonglagError, match=r"test.tsv, row 2: the training split has no label 'meh'"):
        _ = make_task("text_classification", path=str(tmp_path)).fitted


def test_splits_ignore_row_order_keep_copies_together_and_notice_changes(tmp_path):
    def task(rows):
        (tmp_path / "a.csv").write_text("".join(f"{text},{label}\n" for text, label in rows))
        made = make_task("text_classification", path=str(tmp_path / "a.csv"))
        return made, made.fingerprint()

    rows = made_up.reviews() * 2
    (first, fingerprint), (_, other) = task(rows), task(rows[::-1])
    assert fingerprint == other
    texts = [{example.value for example in examples} for examples in first.examples.values()]
    assert [len(some) for some in texts] == [64, 8, 8]
    assert len(set().union(*texts)) == 80
    assert Counter(example.label for example in first.examples["test"]) == {"Bad": 8, "Good": 8}
    assert task([(rows[0][0], "Good"), *rows[1:]])[1] != fingerprint


def test_music_is_the_same_from_matlab_and_json(tmp_path):
    rolls = np.empty(30, object)
    for i, piece in enumerate(made_up.pieces()):
        rolls[i] = np.array([[key + 21 in notes for key in range(88)] for notes in piece], np.uint8)
    scipy.io.savemat(
        tmp_path / "a.mat", {"traindata": rolls[:20], "validdata": rolls[20:25], "testdata": rolls[25:]}
    )
    task = make_task("music", path=str(tmp_path / "a.mat"))
    assert task.fingerprint() == make_task("music", path=str(made_up.music(tmp_path))).fingerprint()

    (batch,) = batches(task, "test")
    steps = [
        (x.tolist(), y.tolist())
        for x, y in zip(batch.inputs[batch.mask], batch.targets[batch.mask], strict=True)
    ]
    assert sorted(steps) == sorted(
        (r[t].tolist(), r[t + 1].tolist()) for r in rolls[25:] for t in range(len(r) - 1)
    )
    train = np.concatenate([roll[1:] for roll in rolls[:20]])
    p = (train.sum(0) + 0.5) / (len(train) + 1)
    expected = np.mean([-np.log(np.where(y, p, 1 - p)).sum() for _, y in steps])
    assert task.baseline() == pytest.approx(expected)
    loss = task.loss(task.output_bias().expand_as(batch.targets), batch.targets)
    assert loss[batch.mask].mean().item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("length", "batch_size"), [(2, 3), (7, 5), (16, 4), (100, 32), (5000, 2)])
def test_language_model_rows_run_on_and_predict_each_character_once(tmp_path, length, batch_size):
    path = made_up.language_model(tmp_path)
    task = make_task("language_model", path=str(path), length=length, batch_size=batch_size)
    letters, joined = "?" + task.fitted["characters"], ""
    for split in ("train", "val", "test"):
        chunks = batches(task, split, epoch=split == "train")
        assert [chunk.continues for chunk in chunks] == [False] + [True] * (len(chunks) - 1)
        assert all(chunk.mask.any(1).all() and chunk.mask.shape[1] <= length for chunk in chunks)
        inputs, targets = (
            "".join(
                letters[s] for b in range(len(chunks[0].mask)) for c in chunks for s in c[part][b][c.mask[b]]
            )
            for part in (0, 1)
        )
        assert inputs[1:] == targets[:-1]
        joined += inputs[0] + targets
    assert joined == path.read_text().replace("é", "?")


def test_bits_per_character_and_their_baseline(tmp_path):
    (tmp_path / "a.txt").write_text("".join(np.random.default_rng(0).choice(["ab", "cd", "ef", "gh"], 9000)))
    task = make_task("language_model", path=str(tmp_path / "a.txt"))
    assert task.baseline_metrics()["bits_per_character"] == pytest.approx(1, abs=0.02)
    batch, metrics = task.batch("val", 0, 0), task.metrics()
    task.update_metrics(metrics, torch.zeros(*batch.mask.shape, 9), batch)
    assert metrics["bits_per_character"].compute().item() == pytest.approx(math.log2(9))


@pytest.mark.parametrize("name", ["series_classification", "pixel_mnist", "speech"])
def test_scaling_comes_from_training_alone(tmp_path, name):
    task = make_task(name, path=str(getattr(made_up, name)(tmp_path)))
    steps = torch.cat(sequences(task, "train")).double()
    assert steps.mean(0).tolist() == pytest.approx([0] * task.input_size, abs=1e-5)
    assert steps.std(0, correction=0).tolist() == pytest.approx([1] * task.input_size, abs=1e-5)
    assert json.loads(json.dumps(task.fitted, allow_nan=False)) == task.fitted


def test_permuted_pixels_have_one_order_in_every_split(tmp_path):
    path = str(made_up.pixel_mnist(tmp_path))
    plain, permuted = (make_task("pixel_mnist", path=path, permuted=flag) for flag in (False, True))
    order = permuted.fitted["order"]
    assert order != sorted(order) == list(range(12))
    for split in ("train", "test"):
        assert torch.equal(plain.batch(split, 0, 0).inputs[:, order], permuted.batch(split, 0, 0).inputs)
    assert sum(map(len, plain.examples.values())) == 50
    assert len(plain.examples["test"]) == 10


def test_speech_holds_out_five_takes_and_puts_a_tone_in_its_mel_band(tmp_path):
    task = make_task("speech", path=str(made_up.speech(tmp_path)))
    assert sorted(example.place[-5] for example in task.examples["test"]) == sorted("01234" * 2)
    made_up.write_tone(tmp_path / "tone.wav", 1000, 0.5)
    task.fitted["scale"] = {"mean": [0], "deviation": [1]}
    frames = task.encode(*task.read_new(tmp_path / "tone.wav"))
    assert frames.shape == (48, 20)
    assert set(frames.argmax(1)) == {round(21 * math.log(1 + 1000 / 700) / math.log(1 + 4000 / 700)) - 1}


@pytest.mark.parametrize("horizon", [1, 3])
def test_forecast_splits_by_time_and_sees_no_future(tmp_path, horizon):
    task = make_task(
        "forecast", path=str(made_up.forecast(tmp_path)), target="sales", length=5, horizon=horizon
    )
    sales = np.array([100 + i + 20 * (i % 2) + i % 7 // 6 for i in range(100)])
    deviation, unit = sales[:70].std(), np.sqrt(np.mean((sales[horizon:70] - sales[: 70 - horizon]) ** 2))
    for split, rows in (("train", range(4 + horizon, 70)), ("val", range(70, 85)), ("test", range(85, 100))):
        found = []
        for batch in batches(task, split):
            found += (
                torch.cat([batch.inputs[..., 0] * deviation, batch.targets[:, -1] * unit], 1).round().tolist()
            )
        wanted = [sales[[*range(r - horizon - 4, r - horizon + 1), r]] - sales[r - horizon] for r in rows]
        assert sorted(found) == sorted(row.tolist() for row in wanted)
    errors = sales[85:] - sales[85 - horizon : -horizon]
    assert task.baseline() == pytest.approx(np.mean(errors**2) / unit**2)
    batch, metrics = task.batch("test", 0, 0), task.metrics()
    task.update_metrics(metrics, torch.zeros(15, 5, 1), batch)
    assert metrics["mae"].compute().item() == pytest.approx(np.abs(errors).mean())
    assert task.baseline_metrics()["mae"] == pytest.approx(np.abs(errors).mean())
    with pytest.raises(LonglagError, match=r"too few for task.length=70"):
        task.at_length(70).batch("test", 0, 0)


def two_shops(path, days=range(40)):
    """Sales tell the shop and the day. Shop b opens on day 10, and a has no figure for days 20 and 38."""
    rows = [
        f"{np.datetime64('2024-01-01') + day},{shop},{'NA' if base + day in (20, 38) else base + day**2}"
        for day in days
        for shop, base in (("a", 0), ("b", 5000))
        if shop == "a" or day >= 10
    ]
    path.write_text("\n".join(["date,shop,sales", *rows]))
    return path


def test_windows_stay_in_one_series_and_missing_targets_are_not_scored(tmp_path):
    task = make_task("forecast", path=str(two_shops(tmp_path / "a.csv")), length=3)
    seen = {"a": {d: (d - (d in (20, 38))) ** 2 for d in range(40)}, "b": {d: d**2 for d in range(10, 40)}}
    for split, days in (("train", range(30)), ("val", range(30, 35)), ("test", range(35, 40))):
        found = []
        for batch in batches(task, split):
            changes, units = batch.targets[:, -1].double().split(1, 1)
            levels = batch.inputs[..., 0] * task.fitted["level"]["deviation"][0] / task.fitted["unit"]
            found += (torch.cat([levels, changes], 1) * units).round().tolist()
        wanted = [
            [sales[d] - sales[day - 1] for d in range(day - 3, day + 1)]
            for shop, sales in seen.items()
            for day in days
            if day - 3 in sales and (shop, day) not in (("a", 20), ("a", 38))
        ]
        assert sorted(found) == sorted(wanted)


def test_a_forecast_does_not_depend_on_how_many_rows_are_given(tmp_path):
    task = make_task("forecast", path=str(two_shops(tmp_path / "a.csv")), length=3, horizon=2)

    def forecasts(days):
        table = task.predict(
            lambda x, _: x.cumsum(1).sum(2, keepdim=True), two_shops(tmp_path / "b.csv", days)
        )
        return {
            (s, d): (f, a)
            for s, d, f, a in zip(*map(table.get, ("series", "date", "forecast", "actual")), strict=True)
        }

    whole, last = forecasts(range(40)), forecasts(range(36, 40))
    assert list(last) == [("a", "2024-02-11"), ("b", "2024-02-11")]
    assert all(last[key][0] == pytest.approx(whole[key][0], rel=1e-6) for key in last)
    assert [whole[shop, "2024-02-08"][1] for shop in "ab"] == [None, 5000 + 38**2]
    with pytest.raises(LonglagError, match="needs the last 4"):
        forecasts(range(37, 40))


def test_a_small_series_is_learnt_as_a_large_one_and_errors_keep_their_units(tmp_path):
    values = np.random.default_rng(0).normal(size=40)
    rows = [f"{name},{size * (7 + value)}" for name, size in (("a", 1), ("b", 1000)) for value in values]
    (tmp_path / "a.csv").write_text("\n".join(["series,sales", *rows]))
    task = make_task("forecast", path=str(tmp_path / "a.csv"), length=3)
    (batch,), metrics = batches(task, "test"), task.metrics()
    torch.testing.assert_close(batch.inputs[:6], batch.inputs[6:])
    assert task.loss(torch.zeros(12, 3, 1), batch.targets).mean().item() == pytest.approx(task.baseline())
    task.update_metrics(metrics, torch.zeros(12, 3, 1), batch)
    mae = 500.5 * np.abs(np.diff(values)[-6:]).mean()
    assert [metrics["mae"].compute().item(), task.baseline_metrics()["mae"]] == pytest.approx([mae, mae])

    (tmp_path / "b.csv").write_text((tmp_path / "a.csv").read_text().replace("a,", "c,").replace("b,", "d,"))
    for name in ("a.csv", "b.csv"):
        forecast = task.predict(lambda x, _: x.cumsum(1).sum(2, keepdim=True), tmp_path / name)["forecast"]
        assert forecast[37:] == pytest.approx(1000 * np.array(forecast[:37]), rel=1e-5)


def test_a_column_without_a_name_is_found_by_its_place(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{5 + i},{100 * i}\n" for i in range(20)))
    task = make_task("forecast", path=str(tmp_path / "a.csv"), target=1, length=1)
    (tmp_path / "b.csv").write_text("0,1\n7,70\n8,80\n")
    assert task.predict(lambda inputs, _: 0 * inputs, tmp_path / "b.csv")["forecast"] == [8]
