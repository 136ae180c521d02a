"""The ordinary scripts in scripts/examples give the same losses with `--accelerate`."""

import random
import re
import runpy
import sys
from pathlib import Path

import pytest

import longlag

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"


@pytest.mark.parametrize(("script", "data"), [("language_model", "train.tsv"), ("sentence_classifier", "")])
def test_accelerate_changes_no_loss(script, data, tmp_path, monkeypatch, capsys):
    rng = random.Random(0)
    for name, rows in (("train.tsv", 150), ("dev.tsv", 20)):
        sentences = (" ".join(rng.choices("abcdefgh", k=rng.randint(5, 30))) for _ in range(rows))
        (tmp_path / name).write_text("".join(f"{text}\t{int('a' in text)}\n" for text in sentences))
    used, accelerate = set(), longlag.accelerate

    def watched(model):
        accelerate(model).rnn.register_forward_hook(lambda layer, *_: used.add(layer.engine_used))

    monkeypatch.setattr(longlag, "accelerate", watched)
    losses = []
    for flags in ([], ["--accelerate"]):
        monkeypatch.setattr(sys, "argv", [script, str(tmp_path / data), "--epochs", "1", *flags])
        runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
        losses.append([float(number) for number in re.findall(r"\d+\.\d+", capsys.readouterr().out)])
    assert len(losses[0]) == 2 and losses[1] == pytest.approx(losses[0], rel=1e-4) and "fused" in used
