"""Writes run directories with known contents, without training anything."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml


def write_run(
    path,
    cell="gru",
    seed=0,
    *,
    task="adding",
    length=20,
    lr=0.01,
    status="finished",
    solved_at=None,
    steps=100,
    val=0.17,
    test=0.17,
    slope=(-0.01, -0.01),
    states=("h",),
    layers=1,
    relevant_lag="longest",
    config=None,
    result=None,
):
    """The loss falls from 0.2 to `val`. log10 of the gradient is lag times a slope, from `slope`."""
    path.mkdir(parents=True)
    tree = {
        "seed": seed,
        "cell": {"name": cell},
        "task": {"name": task, "length": length, "batch_size": 32},
        "optimizer": {"lr": lr},
        "logger": {"name": path.name},
    }
    for key, value in (config or {}).items():
        section, name = key.split(".")
        tree.setdefault(section, {})[name] = value
    (path / "config.yaml").write_text(yaml.safe_dump(tree))
    outcome = {
        "format": 1,
        "status": status,
        "cell": cell,
        "task": task,
        "seed": seed,
        "parameters": 1234,
        "steps": steps,
        "seconds": steps / 50,
        "solved": solved_at is not None,
        "solved_at_step": solved_at,
        "seconds_to_solve": None if solved_at is None else solved_at / 100,
        "metrics": {"val/loss": val, "test/loss": test} if status == "finished" else {},
        "baseline": 1 / 6,
    }
    (path / "result.json").write_text(json.dumps(outcome | (result or {})))
    at = np.unique(np.r_[0:steps:25, steps])
    progress = at / max(steps, 1)
    losses = 0.2 + (val - 0.2) * progress**6
    lag = length - 1 if relevant_lag == "longest" else "" if relevant_lag is None else relevant_lag
    lines = [
        f"{step},{loss},{1 + seed + step / 50},{loss},{1 - 2.5 * loss},{lag}\n"
        for step, loss in zip(at, losses, strict=True)
    ]
    header = "step,train/loss,train/grad_norm,val/loss,val/accuracy,gradient_flow/relevant_lag\n"
    (path / "metrics.csv").write_text(header + "".join(lines))
    if slope is not None:
        profiles = np.outer(np.interp(progress, [0, 1], slope), np.arange(length))
        write_flow(path, at, {(str(layer), state): profiles for layer in range(layers) for state in states})
    return path


def write_flow(path, steps, parts, count=16):
    """`parts` maps layer and state to log10 norms, `[steps, lags]`. The `loss` source gets other values."""
    tables = []
    for source, factor in (("loss", 3.0), ("unit", 1.0)):
        for (layer, state), values in parts.items():
            values = factor * np.asarray(values, dtype=float)
            columns = {
                "step": np.repeat(steps, values.shape[1]),
                "source": pa.repeat(source, values.size),
                "layer": pa.repeat(layer, values.size),
                "state": pa.repeat(state, values.size),
                "lag": np.tile(np.arange(values.shape[1]), len(steps)),
                "log10_norm": values.ravel(),
                "q10": values.ravel() - 1,
                "q90": values.ravel() + 1,
                "count": np.broadcast_to(count, values.shape).ravel(),
            }
            tables.append(pa.table(columns))
    pq.write_table(pa.concat_tables(tables), path / "gradient_flow.parquet")
