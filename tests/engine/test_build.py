"""The cache of compiled code, and other processors."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engine_cells import Written, assert_agrees, stock_cell

from longlag import Recurrent
from longlag.engine.cpu.codegen import cache, native


def python(code, **environment):
    path = str(Path(__file__).parents[1])
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGLAG_CACHE", str(tmp_path))
    return tmp_path / "kernels"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b + b"x"]
)
def test_a_damaged_entry_is_built_again(folder, damage):
    assert cache.cached("key", lambda: b"first") == b"first"
    assert cache.cached("key", lambda: b"unused") == b"first"
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("key", lambda: b"second") == b"second"
    assert cache.cached("key", lambda: b"unused") == b"second"


def test_an_entry_under_another_name_is_not_trusted(folder):
    cache.cached("a", lambda: b"a")
    cache.cached("b", lambda: b"b")
    one, other = folder.iterdir()
    one.write_bytes(other.read_bytes())
    assert [cache.cached(key, key.encode) for key in "ab"] == [b"a", b"b"]


def test_a_cache_that_cannot_be_written_does_no_harm(folder):
    folder.write_text("a file is in the way")
    assert_agrees(stock_cell("rnn", 2, 23), torch.randn(3, 4, 2))


def test_a_layer_imports_no_training_library():
    Recurrent(stock_cell("lstm"), "fused")(torch.randn(2, 3, 3))
    code = """import sys, torch, longlag
longlag.Recurrent(longlag.make_cell("lstm", 3, 19), "fused")(torch.randn(5, 7, 3))[0].sum().backward()
print(*{"numba", "pytorch_lightning", "hydra", "wandb"} & set(sys.modules))"""
    assert python(code) == []


def test_new_sizes_and_numbers_compile_nothing():
    layer = Recurrent(Written(lambda s, x, h: s.rate * h + s.w(x), rate=0.3), "fused")
    layer(torch.randn(2, 3, 3))
    compiled = native._load.cache_info().misses
    for batch, time in ((1, 1), (9, 50), (64, 7)):
        layer.cell.rate = 0.1 + batch / 100
        layer(torch.randn(batch, time, 3), lengths=[1] * batch)[0].sum().backward()
    assert native._load.cache_info().misses == compiled


def test_the_printed_kernel_is_python_with_the_cells_functions():
    source = Recurrent(stock_cell("gru")).kernel_source()
    compile(source, "kernel", "exec")
    forward = source.partition("def backward")[0]
    assert (forward.count("sigmoid("), forward.count("tanh(")) == (2, 1)


CHECK = """import torch
from engine_cells import *
from longlag.engine.cpu.codegen import target
{patch}
for cell in stock_cell("lstm", 3, 37), ODD["norms"](), stock_cell("gated_deltanet", 3, 76):
    assert_agrees(cell, *arguments(cell, 7, 9))
call = arguments(cell, 2, 3)
assert max(errors(*(results(cell, engine, *call, torch.float64) for engine in ("fused", "eager")))) < 1e-13
print(target.target().lanes)"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_four_lanes_without_fused_multiply_add():
    assert python(CHECK.format(patch=""), NUMBA_CPU_NAME="generic") == ["4"]


def test_the_other_vector_width():
    """AVX-512's shapes on a narrower host, or AVX2's on a wider one: LLVM splits vectors as needed."""
    patch = """import dataclasses
host = target.target()
lanes, vectors = (8, 3) if host.lanes == 16 else (16, 4)
other = dataclasses.replace(host, lanes=lanes, tile_vectors=vectors)
target.target = lambda: other"""
    assert python(CHECK.format(patch=patch))[0] in ("8", "16")


@pytest.mark.parametrize(
    ("features", "lanes"), [("+avx512f,+avx2", 16), ("+avx2,+fma,-avx512f", 8), ("+neon", 4)]
)
def test_numbas_settings_choose_the_vector_width(features, lanes, monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    assert native.target.__wrapped__().lanes == lanes


def test_threads_work_without_openmp(monkeypatch):
    monkeypatch.setattr(native, "_openmp", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert_agrees(stock_cell("lstm"), torch.randn(16, 100, 3))
