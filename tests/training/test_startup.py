"""What makes the first step come sooner must change no result."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from longlag.training.directory import RunDirectory
from longlag.training.history import History
from longlag.training.startup import without_dynamo

RUN_THEN_COMPILE = """
import sys
from longlag.cli import main

assert main("task.length=5 trainer.max_steps=2 logger.mode=disabled".split()) == 0
assert not {"torch._dynamo", "pandas"} & set(sys.modules)

import torch
from lightning_fabric.wrappers import OptimizedModule

layer = torch.nn.Linear(2, 2)
assert not isinstance(layer, OptimizedModule)
assert isinstance(torch.compile(layer, backend="eager"), OptimizedModule)
"""


def test_a_run_imports_neither_dynamo_nor_pandas_and_leaves_torch_compile_working(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", RUN_THEN_COMPILE], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("stock", [torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop])
def test_an_optimizer_without_dynamo_steps_as_the_stock_one_does(stock):
    def trained(kind):
        weight = torch.linspace(-1, 2, 7, requires_grad=True)
        optimizer = kind([weight], lr=0.1, weight_decay=0.01)
        for _ in range(3):
            weight.grad = None
            optimizer.step(lambda: weight.sin().sum().backward())
            optimizer.load_state_dict(optimizer.state_dict())
        return weight

    assert torch.equal(trained(without_dynamo(stock)), trained(stock))


def test_curves_become_the_table_that_pyarrow_would_make(tmp_path):
    columns = {"state": np.array(["h", "", "é"]), "lag": np.arange(6)[::2], "y": np.array([-np.inf, 0.5, 2])}
    history = History(RunDirectory(tmp_path))
    history.log_curves("gradient_flow", 7, columns)
    assert history.curves["gradient_flow"][7] == pa.table({"step": [7, 7, 7], **columns})
