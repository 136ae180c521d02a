"""The whole command on a real GPU."""

import json
import os
import subprocess
import sys
import warnings

import pandas as pd
import pytest
import torch

from longlag.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SMALL = ("trainer.accelerator=gpu", "task.length=30", "model.hidden_size=32", "trainer.val_check_interval=20")


def longlag(*arguments, **environment):
    command = [sys.executable, "-m", "longlag", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]


def result_of(run):
    return json.loads((run / "result.json").read_text())


def test_the_quickstart(tmp_path):
    longlag("experiment=quickstart", "trainer.accelerator=gpu", f"hydra.sweep.dir={tmp_path}")
    results = [result_of(tmp_path / str(job)) for job in range(9)]
    assert {result["engine"] for result in results} == {"fused"}
    assert [result["solved"] for result in results] == [result["cell"] != "rnn" for result in results]
    assert (tmp_path / "report.html").exists()


def test_the_probe_reads_what_it_reads_on_a_cpu(tmp_path):
    for device in ("gpu", "cpu"):
        options = f"trainer.accelerator={device}", "probe.diagnostics=[gates,lyapunov,inputs,weights]"
        longlag(*SMALL[1:], *options, "trainer.max_steps=20", f"hydra.run.dir={tmp_path / device}")
    gpu, cpu = (
        pd.read_parquet(tmp_path / d / "gradient_flow.parquet").query("step == 0") for d in ("gpu", "cpu")
    )
    pd.testing.assert_frame_equal(gpu, cpu, rtol=1e-5)


@pytest.mark.parametrize("task", ["adding", "copy"])
def test_bf16_mixed_precision_learns_on_the_fused_engine(task, tmp_path):
    options = f"task={task}", "trainer.precision=bf16-mixed", "model.num_layers=2", "trainer.max_steps=100"
    longlag(*SMALL, *options, f"hydra.run.dir={tmp_path}")
    losses = pd.read_csv(tmp_path / "metrics.csv")["train/loss"].dropna()
    assert result_of(tmp_path)["engine"] == "fused" and losses.iloc[-1] < losses.iloc[0]


def test_a_resumed_run_is_the_same_and_its_checkpoint_opens_on_a_cpu(tmp_path):
    noisy = *SMALL, "training.weight_noise=0.01", "task.variant=pascanu"
    for name, steps in (("whole", 60), ("parts", 40), ("parts", 60)):
        longlag(*noisy, f"trainer.max_steps={steps}", f"hydra.run.dir={tmp_path / name}")
    whole, parts = (
        torch.load(tmp_path / n / "checkpoints/last.ckpt", weights_only=True) for n in ("whole", "parts")
    )
    torch.testing.assert_close(whole["state_dict"], parts["state_dict"], rtol=0, atol=0)
    assert all(tensor.is_cpu for tensor in whole["state_dict"].values())
    longlag("probe", tmp_path / "whole", CUDA_VISIBLE_DEVICES="")


def test_more_steps_make_the_host_wait_no_more_often(tmp_path):
    def waits(steps):
        rarely = [
            f"trainer.{key}={steps}" for key in ("max_steps", "val_check_interval", "log_every_n_steps")
        ]
        quiet = "probe.enabled=false", "logger.mode=disabled", "task.variant=pascanu"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                assert main([*SMALL[:3], *rarely, *quiet, f"hydra.run.dir={tmp_path / str(steps)}"]) == 0
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)]

    waits(5)
    few, many = waits(10), waits(60)
    assert few and sorted(few) == sorted(many)
