"""What result.json holds, and the line that closes a run."""

import math
import platform
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from longlag.config import Config

PROGRESS = (
    *("engine", "hidden_size", "parameters", "state_size", "solved", "solved_at_step"),
    *("seconds", "seconds_to_solve", "best_step", "headline", "baseline"),
)
"""The entries that a continued run takes over from its earlier result."""


def new_result(config: Config, earlier: dict[str, Any], threads: int) -> dict[str, Any]:
    """The result of a run that is starting, with the progress of an `earlier` sitting."""
    return {
        "status": "running",
        "error": None,
        "cell": config.cell.name,
        "task": config.task.name,
        "seed": config.seed,
        "steps": earlier.get("steps", 0),
        "stopped_by": None,
        **{name: earlier.get(name) for name in PROGRESS},
        "baseline_metrics": earlier.get("baseline_metrics", {}),
        "metrics": {k: v for k, v in earlier.get("metrics", {}).items() if not k.startswith("test/")},
        "threads": threads,
        "versions": _versions(),
        **source_hashes(config),
    }


def source_hashes(config: Config) -> dict[str, str | None]:
    from longlag.registry import cells, tasks

    return {
        "source_hash": cells[config.layers()[0][0]].source_hash,
        "task_source_hash": tasks[config.task.name].source_hash,
    }


def title_of(result: dict[str, Any]) -> str:
    return f"{result['cell']} on {result['task']}, seed {result['seed']}"


def closing_line(result: dict[str, Any], path: Path) -> str:
    """The results beside the no-memory baseline, the model's size and the run's directory."""
    place = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    if result["status"] == "failed":
        more = f"See {place / 'traceback.txt'}" if (path / "traceback.txt").exists() else f"In {place}"
        return f"{title_of(result)} failed: {result['error']} {more}"
    if result["status"] != "finished":
        return f"{title_of(result)} {result['status']}: {result['error']}; {place}"
    baselines = {**result["baseline_metrics"], "loss": result["baseline"]}
    parts = []
    for name in dict.fromkeys([result["headline"], "loss"]):
        if (value := result["metrics"].get(f"test/{name}")) is not None:
            beside = "" if baselines.get(name) is None else f" (no-memory baseline {baselines[name]:.4g})"
            parts.append(f"test/{name} {value:.4g}{beside}")
    main = result["headline"] if f"test/{result['headline']}" in result["metrics"] else "loss"
    for key, value in result["metrics"].items():
        if found := re.fullmatch(rf"test/length_(\d+)/{re.escape(main)}", key):
            parts.append(f"{main} {math.nan if value is None else value:.4g} at length {found[1]}")
    if result["solved"] is not None:
        parts.append(f"solved at step {result['solved_at_step']}" if result["solved"] else "not solved")
    parts += [
        f"{result['parameters']:,} parameters",
        f"{result['steps']:,} steps in {result['seconds']:.1f} s",
    ]
    return f"{title_of(result)}: {', '.join(parts)}; {place}"


@cache
def _versions() -> dict[str, str]:
    packages = (
        "longlag",
        "torch",
        "pytorch-lightning",
        "torchmetrics",
        "hydra-core",
        "wandb",
        "numpy",
        "numba",
    )
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}
