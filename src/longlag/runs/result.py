"""What result.json holds, and the line that closes a run."""

import math
import platform
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from longlag.config import Config
from longlag.runs.directory import RunDirectory
from longlag.runs.format import TRACEBACK

PROGRESS = (
    *("engine", "hidden_size", "parameters", "state_size", "steps_per_epoch", "solved", "solved_at_step"),
    *("seconds", "seconds_to_solve", "best_step", "headline", "baseline", "shortcut"),
    *("source_hash", "task_source_hash"),
)
"""The entries that a continued run takes over from its earlier result."""


def new_result(config: Config, directory: RunDirectory, threads: int) -> dict[str, Any]:
    """The result of a run that is starting, with the progress that the directory holds."""
    earlier = directory.result()
    return {
        "status": "running",
        "error": None,
        "cell": config.cell.name,
        "task": config.task.name,
        "seed": config.seed,
        "swept": directory.swept(),
        "steps": earlier.get("steps", 0),
        "stopped_by": None,
        **{name: earlier.get(name) for name in PROGRESS},
        "baseline_metrics": earlier.get("baseline_metrics", {}),
        "metrics": {k: v for k, v in earlier.get("metrics", {}).items() if not k.startswith("test/")},
        "threads": threads,
        "versions": _versions(),
        **{name: earlier[name] for name in ("sources", "finished_earlier") if name in earlier},
    }


def title_of(result: dict[str, Any]) -> str:
    """Such as `lstm on adding, remedy=chrono, seed 0`, with what else sets a job of a sweep apart."""
    swept = result.get("swept", {})
    cell, task = swept.get("cell", result["cell"]), swept.get("task", result["task"])
    others = [f"{key}={value}" for key, value in swept.items() if key not in ("cell", "task", "seed")]
    return ", ".join([f"{cell} on {task}", *others, f"seed {result['seed']}"])


def closing_line(result: dict[str, Any], path: Path) -> str:
    """The results beside the no-memory baseline, the model's size and the run's directory."""
    place = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    if result["status"] == "failed":
        more = f"See {place / TRACEBACK}" if (path / TRACEBACK).exists() else f"In {place}"
        return f"{title_of(result)} failed: {result['error']} {more}"
    if result["status"] != "finished":
        return f"{title_of(result)} {result['status']}: {result['error']}; {place}"
    yardsticks = {"no-memory baseline": {**result["baseline_metrics"], "loss": result["baseline"]}}
    if shortcut := result.get("shortcut"):
        yardsticks[shortcut["name"]] = shortcut["scores"]
    parts = []
    for name in dict.fromkeys([result["headline"], "loss"]):
        if (value := result["metrics"].get(f"test/{name}")) is not None:
            known = {
                label: scores[name] for label, scores in yardsticks.items() if scores.get(name) is not None
            }
            beside = "; ".join(f"{label} {score:.4g}" for label, score in known.items())
            parts.append(f"test/{name} {value:.4g}" + (f" ({beside})" if beside else ""))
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
        "llvmlite",
    )
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}
