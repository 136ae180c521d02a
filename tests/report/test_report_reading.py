"""Finding and reading runs: whatever state a directory is in, its run is counted once."""

import math
import shutil

import numpy as np
import pytest
from report.fake_runs import write_flow, write_run

from longlag import LonglagError, load_runs
from longlag.report.read.profiles import quantile, read_profiles

COUNTS = ["tried", "finished", "diverged", "failed", "unfinished", "unreadable"]


def test_every_status_is_counted(tmp_path):
    for seed, status in enumerate(["finished", "diverged", "failed", "running", "interrupted", "running"]):
        last = write_run(tmp_path / str(seed), seed=seed, status=status)
    for name in ("result.json", "metrics.csv", "gradient_flow.parquet"):
        (last / name).unlink()
    runs = load_runs(tmp_path)
    assert runs.summary[COUNTS].to_numpy().tolist() == [[6, 1, 1, 1, 3, 0]]
    assert runs.runs["status"].iloc[-1] == "not started"


def test_directories_may_come_as_a_list_or_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = [write_run(tmp_path / name, seed=seed) for seed, name in enumerate(("one", "two"))]
    for given in (paths, [paths], ["~/one", "~/two"], [tmp_path.glob("*")]):
        assert load_runs(*given).runs["run"].tolist() == list(map(str, paths))


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "sta', b"[1]", b"{}", b"\xff\xfe\x00", None])
def test_a_run_without_a_readable_result_stays_in_its_group(tmp_path, content):
    write_run(tmp_path / "0", test=0.5)
    result = write_run(tmp_path / "1", seed=1, test=9.0) / "result.json"
    result.unlink() if content is None else result.write_bytes(content)
    with pytest.warns(UserWarning, match="1 of the runs"):
        summary = load_runs(tmp_path).summary
    assert summary[[*COUNTS, "test/loss"]].to_numpy().tolist() == [[2, 1, 0, 0, 0, 1, 0.5]]


def test_a_newer_format_is_counted_but_not_interpreted(tmp_path):
    write_run(tmp_path / "0", solved_at=25, result={"format": 2})
    with pytest.warns(UserWarning):
        runs = load_runs(tmp_path)
    assert runs.summary[["solved", "unreadable"]].to_numpy().tolist() == [[0, 1]]
    assert "Upgrade to open it" in runs.runs["damage"][0]
    assert runs.metrics.empty and runs.gradient_flow.empty


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "gradient_flow.parquet"])
@pytest.mark.parametrize("content", [b"\x00\xff[{\n\xfe,\n", b"a,b\nc,d\n"])
def test_another_damaged_file_keeps_the_result(tmp_path, name, content):
    (write_run(tmp_path / "0", solved_at=25, test=0.5) / name).write_bytes(content)
    with pytest.warns(UserWarning):
        runs = load_runs(tmp_path)
    assert runs.summary[["cell", "solved", "test/loss"]].to_numpy().tolist() == [["gru", 1, 0.5]]
    assert runs.runs["damage"][0].startswith(name)


def test_a_line_cut_in_a_number_is_not_read(tmp_path):
    run = write_run(tmp_path / "0", status="running")
    (run / "metrics.csv").write_text("step,val/loss\n0,0.25\n25,\n50,nan\n75,1.5")  # was to be 1.5e-05
    metrics = load_runs(tmp_path).metrics
    assert metrics["step"].tolist() == [0, 25, 50]
    assert metrics["val/loss"].dropna().tolist() == [0.25]


def test_a_run_found_twice_counts_once(tmp_path):
    run = write_run(tmp_path / "sweep" / "0")
    write_run(tmp_path / "sweep" / "1", seed=1)
    shutil.copytree(run, tmp_path / "copy")
    (tmp_path / "link").symlink_to(run)
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    assert load_runs(run, tmp_path, tmp_path / "sweep" / "..").runs["seed"].tolist() == [0, 1]


def test_a_failure_is_not_hidden_by_a_second_try(tmp_path):
    write_run(tmp_path / "first", status="failed")
    write_run(tmp_path / "second")
    assert load_runs(tmp_path).summary[COUNTS].to_numpy().tolist() == [[2, 1, 0, 1, 0, 0]]


def test_files_of_other_tools_are_no_runs(tmp_path):
    run = write_run(tmp_path / "0")
    for folder in (run / ".hydra", run / "wandb" / "files"):
        folder.mkdir(parents=True)
        shutil.copy(run / "config.yaml", folder)
    for name, text in {"config.yaml": "port: 80\n", "result.json": "{}", "metrics.csv": "a\n1\n"}.items():
        (tmp_path / name[:3]).mkdir()
        (tmp_path / name[:3] / name).write_text(text)
    assert load_runs(tmp_path).runs["run"].tolist() == [str(run)]


def test_no_runs_is_an_error(tmp_path):
    with pytest.raises(LonglagError, match="No runs in"):
        load_runs(tmp_path)
    with pytest.raises(LonglagError, match="absent is not a directory"):
        load_runs(tmp_path / "absent")


def test_frames_hold_every_row_under_its_run(tmp_path):
    write_run(tmp_path / "0", "lstm", steps=50, states=("h", "c"), length=7, val=0.1)
    write_run(tmp_path / "1", "gru", seed=3, steps=25, length=7, val=0.05)
    runs = load_runs(str(tmp_path))
    assert runs.runs[["group", "seed", "optimizer.lr", "val/loss"]].to_numpy().tolist() == [
        ["gru", 3, 0.01, 0.05],
        ["lstm", 0, 0.01, 0.1],
    ]
    assert runs.metrics.groupby("group", observed=True)["step"].max().to_dict() == {"gru": 25, "lstm": 50}
    assert runs.gradient_flow["seed"].value_counts().to_dict() == {0: 3 * 2 * 2 * 7, 3: 2 * 2 * 7}


def test_layers_and_states_add_as_one_vector(tmp_path):
    norms = np.random.default_rng(0).uniform(0.1, 9, (3, 2, 5))
    norms[1, :, 0] = 0  # as dL/dc at the scored step
    with np.errstate(divide="ignore"):
        parts = dict(zip([("0", "h"), ("0", "c"), ("1", "h")], np.log10(norms), strict=True))
    write_flow(tmp_path, [0, 10], parts)
    whole = np.linalg.norm(norms, axis=0)
    profiles = read_profiles(tmp_path / "gradient_flow.parquet")
    np.testing.assert_allclose(profiles.log10, np.log10(whole / whole[:, :1]), atol=1e-12)


def test_a_bidirectional_models_profile_is_that_of_its_top_states(tmp_path):
    parts = {("1", "h"): [[0, -1]], ("1_reverse", "h"): [[0, -1]], ("1", "input"): [[0, 5]]}
    write_flow(tmp_path, [0], parts | {("0", "h"): [[0, 5]], ("0_reverse", "h"): [[0, 5]]})
    np.testing.assert_allclose(read_profiles(tmp_path / "gradient_flow.parquet").log10, [[0, -1]])


def test_truncation_leaves_no_gradient_beyond_its_steps(tmp_path):
    write_flow(tmp_path, [0], {("0", "h"): [[0, -1, -2, -3]]})
    profiles = read_profiles(tmp_path / "gradient_flow.parquet", truncate=2)
    np.testing.assert_allclose(profiles.log10, [[0, -1, -np.inf, -np.inf]])


def test_values_beyond_any_float_zero_and_padding_stay_apart(tmp_path):
    values = [[0, -1500, 400, -np.inf, np.nan]]
    write_flow(tmp_path, [0], {("0", "h"): values, ("0", "c"): values})
    np.testing.assert_allclose(read_profiles(tmp_path / "gradient_flow.parquet").log10, values)


def test_a_long_profile_is_thinned_and_judged_where_half_the_batch_reaches(tmp_path):
    lags = np.arange(50_000)
    write_flow(tmp_path, [0], {("0", "h"): [-0.3 * lags]}, count=np.where(lags <= 31_234, 8, 3))
    profiles = read_profiles(tmp_path / "gradient_flow.parquet")
    assert len(profiles.lags) < 500 and profiles.lags[[0, 1, 2, -1]].tolist() == [0, 1, 2, 49_999]
    assert profiles.far_lag == 31_234
    assert profiles.at(31_234) == pytest.approx(-0.3 * 31_234)


def test_quantiles_match_numpy_and_survive_infinities():
    values = np.random.default_rng(0).normal(size=(6, 9))
    values[:3, :4] = np.nan
    for q in (0, 0.5, 1):
        np.testing.assert_allclose(quantile(values, q), np.nanquantile(values, q, axis=0))
    odd = np.array([[-math.inf, -math.inf, math.nan], [-math.inf, 1, math.nan]])
    np.testing.assert_array_equal(quantile(odd, 0.5), [-math.inf, -math.inf, math.nan])
