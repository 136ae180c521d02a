"""Each real task is trained by its experiment file, and then predicts without its training files."""

import csv
import io
import json
import math
import re
import shutil

import pytest
import torch
from tasks import made_up_data as made_up

from longlag import LonglagError, make_task
from longlag.cli import main
from longlag.report.write.table import as_csv
from longlag.training import load_run


def train(experiment, path, run, *more):
    fixed = "engine=eager logger.mode=disabled probe.batch_size=2 model.hidden_size=8 optimizer.lr=0.05"
    quiet = "trainer.max_steps=30 trainer.val_check_interval=15 trainer.enable_progress_bar=false"
    return main(
        [
            f"experiment={experiment}",
            f"task.path={path}",
            f"hydra.run.dir={run}",
            *fixed.split(),
            *quiet.split(),
            *more,
        ]
    )


def predicted(folder):
    (file,) = folder.glob("*.csv")
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize(
    ("experiment", "task", "more"),
    [
        ("reviews", "text_classification", ["task.min_count=2", "cells.lstm.chrono=10"]),
        ("shakespeare", "language_model", ["task.length=8"]),
        ("mnist", "pixel_mnist", []),
        ("spoken_digits", "speech", []),
        ("japanese_vowels", "series_classification", []),
        ("sunspots", "forecast", ["task.length=4"]),
    ],
)
def test_experiment_learns_and_predicts_without_its_data(tmp_path, experiment, task, more):
    for name in ("data", "new"):
        (tmp_path / name).mkdir()
    old, new = (getattr(made_up, task)(tmp_path / name) for name in ("data", "new"))
    assert train(experiment, old, tmp_path / "run", *more) == 0
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["metrics"]["test/loss"] < (2 if task == "language_model" else 0.7) * result["baseline"]
    assert (tmp_path / "run" / "gradient_flow.parquet").exists()

    shutil.rmtree(tmp_path / "data")
    assert main(["predict", str(tmp_path / "run"), str(new)]) == 0
    rows = predicted(tmp_path / "run" / "predictions")
    if task == "forecast":
        assert (rows[-1]["made_at"], rows[-1]["last_value"], rows[-1]["actual"]) == (
            "2024-03-09",
            "219.0",
            "",
        )
        assert max(abs(float(row["forecast"]) - float(row["actual"])) for row in rows[:-1]) < 15
    elif task == "language_model":
        new.write_text(new.read_text() * 4)
        assert main(["predict", str(tmp_path / "run"), str(new)]) == 0
        run = load_run(tmp_path / "run")
        symbols = torch.tensor(run.task.encode(new.read_text())).long()
        bits = torch.nn.functional.cross_entropy(
            run.model(symbols[None])[0, :-1], symbols[1:]
        ).item() / math.log(2)
        assert bits < 1.5
        assert float(predicted(tmp_path / "run" / "predictions")[0]["bits_per_character"]) == pytest.approx(
            bits, 1e-5
        )
    else:
        labels = [row.get("label") or row["source"].rpartition("/")[2][0] for row in rows]
        assert [row["prediction"] for row in rows] == labels


def test_music_predicts_the_loss_of_each_piece(tmp_path):
    path = made_up.music(tmp_path)
    assert train("jsb", path, tmp_path / "run", "hydra.mode=RUN", "trainer.max_steps=2") == 0
    assert main(["predict", str(tmp_path / "run"), str(path)]) == 0
    losses = [float(row["loss"]) for row in predicted(tmp_path / "run" / "predictions")[25:]]
    steps = [len(piece) - 1 for piece in made_up.pieces()[25:]]
    mean = sum(loss * count for loss, count in zip(losses, steps, strict=True)) / sum(steps)
    assert mean == pytest.approx(
        json.loads((tmp_path / "run" / "result.json").read_text())["metrics"]["test/loss"]
    )


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    path = made_up.text_classification(folder)
    for cell in ("rnn", "lstm"):
        assert train("sst2", path, folder / cell, f"cell={cell}") == 0
    return folder


def test_page_shades_words_by_their_gradient_and_keeps_text_as_text(sweep, tmp_path):
    (tmp_path / "new.txt").write_text("Lovely film and it ran on\n\n=dull <img src=x> film\n")
    assert main(["predict", str(sweep), str(tmp_path / "new.txt"), "-o", str(tmp_path)]) == 0
    rows = predicted(tmp_path)
    assert [(row["run"], row["source"][-1]) for row in rows] == [
        ("lstm", "1"),
        ("lstm", "3"),
        ("rnn", "1"),
        ("rnn", "3"),
    ]
    assert (rows[0]["prediction"], rows[1]["text"]) == ("Good", "'=dull <img src=x> film")
    page = (tmp_path / "new.txt.predictions.html").read_text(encoding="utf-8")
    assert "<img" not in page
    assert ">&lt;</span>" in page

    assert_shaded_by_gradient(page, load_run(sweep / "lstm"), rows[0]["text"])


def assert_shaded_by_gradient(page, run, text):
    symbols = [run.task.fitted["vocabulary"].index(word) + 1 for word in text.lower().split()]
    x = run.model.embed(torch.tensor([symbols])).detach().requires_grad_()
    bad, good = run.model.readout(run.model.stack(x)[0])[0, -1]
    norms = torch.autograd.grad(good - bad, x)[0][0].norm(dim=-1)
    shades = [float(shade) for shade in re.findall(r"rgb\(230 159 0 / ([\d.]+)\)", page)[:6]]
    assert shades == pytest.approx((norms / norms.max()).tolist(), abs=0.006)


@pytest.mark.parametrize(
    ("content", "more"),
    [
        ("text\nlovely, the film\ndull film\n", []),
        ("id,review\n1,lovely the film\n2,dull film\n", []),
        ("lovely the film;good\ndull film;BAD\n", []),
        ("text,said\nx,lovely the film\ny,dull film\n", ["--set", "text_column=said"]),
    ],
)
def test_new_tables_need_no_labels(sweep, tmp_path, content, more):
    (tmp_path / "new.csv").write_text(content)
    assert (
        main(["predict", str(sweep / "lstm"), str(tmp_path / "new.csv"), "-o", str(tmp_path / "out"), *more])
        == 0
    )
    assert [row["prediction"] for row in predicted(tmp_path / "out")] == ["Good", "Bad"]


def test_a_forecast_keeps_to_the_column_it_was_trained_on(tmp_path):
    (tmp_path / "old.csv").write_text("sales\n" + "".join(f"{i}\n" for i in range(20)))
    task = make_task("forecast", path=str(tmp_path / "old.csv"), length=2)
    (tmp_path / "new.csv").write_text("cost,sales\n0,4\n1,5\n2,7\n")
    assert task.predict(lambda inputs, _: 0 * inputs, tmp_path / "new.csv")["forecast"] == [7]
    (tmp_path / "new.csv").write_text("cost\n1\n2\n")
    with pytest.raises(LonglagError, match="no columns named 'sales'"):
        task.predict(lambda inputs, _: 0 * inputs, tmp_path / "new.csv")


def test_a_signed_number_is_no_formula(tmp_path):
    numbers, formulas = ["-1", "+1", "-.5", "-1.0000000e+00"], ["-1+A1", "+1\n=A1", "-", "-e1", "=1", "@1"]
    (tmp_path / "a.csv").write_bytes(as_csv([{"label": label} for label in numbers + formulas]))
    assert [row["label"] for row in predicted(tmp_path)] == numbers + [f"'{text}" for text in formulas]


def test_changed_data_does_not_continue_a_run(sweep, tmp_path, capsys):
    path = made_up.text_classification(tmp_path)
    assert train("sst2", path, tmp_path / "run", "trainer.max_steps=2") == 0
    path.write_text(path.read_text().replace("only3,Good", "only3,Bad"))
    assert train("sst2", path, tmp_path / "run", "trainer.max_steps=4") != 0
    assert json.loads((tmp_path / "run" / "result.json").read_text())["steps"] == 2
    assert "data" in capsys.readouterr().err
    assert main(["predict", str(sweep), str(tmp_path / "absent.txt")]) == 1
    assert "absent.txt does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    "more",
    [[], ["block=prenorm", "model.num_layers=2"], ["cell=attention", "block=prenorm", "task.carry=false"]],
)
def test_a_text_is_continued_as_by_reading_it_all_again(tmp_path, capsys, more):
    path, folder = made_up.language_model(tmp_path), str(tmp_path / "run")
    assert train("shakespeare", path, folder, "task.length=8", "probe.enabled=false", *more) == 0
    run, text = load_run(folder), "row your boat\nro"
    (tmp_path / "start.txt").write_text(f"{text}\n")

    def printed(*options):
        capsys.readouterr()
        assert main(["predict", folder, *options]) == 0
        return capsys.readouterr().out.removesuffix("\n")

    likeliest = printed("--prompt", text, "--temperature", "0", "--continue", "20")
    assert printed(str(tmp_path / "start.txt"), "--temperature", "0", "--continue", "20") == likeliest
    for _ in range(20):
        symbols = torch.tensor(run.task.encode(text if run.task.carry else text[-8:]))
        text += run.task.fitted["characters"][run.model(symbols[None])[0, -1, 1:].argmax()]
    assert likeliest == text
    drawn = [printed("--prompt", "r", "--seed", seed) for seed in "001"]
    assert drawn[0] == drawn[1] != drawn[2]
    assert len(drawn[0]) == 201


def test_characters_are_drawn_with_the_models_chances():
    task = make_task("language_model", path="")
    task.fitted = {"characters": "ab"}

    def model(symbols, lengths, continues=False):
        return torch.tensor([[[0.5, 0.1, 0.4]]]).log()

    assert task.continue_text(model, "a", 2000).count("a") / 2000 == pytest.approx(1 / 5, abs=0.03)
    assert task.continue_text(model, "a", 2000, 2.0).count("a") / 2000 == pytest.approx(1 / 3, abs=0.03)


def test_a_terminal_without_accents_still_gets_the_table(sweep, tmp_path, monkeypatch):
    (tmp_path / "new.txt").write_text("a lovely café\n", "utf-8")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["predict", str(sweep / "lstm"), str(tmp_path / "new.txt"), "-o", str(tmp_path)]) == 0
    assert b"lovely caf?" in terminal.buffer.getvalue()
    assert main(["predict", str(sweep / "lstm"), "--prompt", "a"]) == 1


def test_words_are_shaded_through_blocks_and_both_directions(tmp_path):
    path, more = made_up.text_classification(tmp_path), ["block=prenorm", "model.bidirectional=true"]
    assert (
        train("sst2", path, tmp_path / "run", "model.layers=[gru,attention]", "trainer.max_steps=2", *more)
        == 0
    )
    (tmp_path / "new.txt").write_text("lovely film and it ran on\ndull\n")
    assert (
        main(["predict", str(tmp_path / "run"), str(tmp_path / "new.txt"), "-o", str(tmp_path / "out")]) == 0
    )
    page = (tmp_path / "out" / "new.txt.predictions.html").read_text(encoding="utf-8")
    assert_shaded_by_gradient(page, load_run(tmp_path / "run"), "lovely film and it ran on")
