"""The figures that sum up a group."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from longlag.report.analyse.configs import CELL, TASK, group_by
from longlag.report.analyse.groups import Group, median
from longlag.report.read.profiles import quantile
from longlag.report.read.runs import OUTCOMES


class Estimate(NamedTuple):
    """A mean over `seeds`, and the half-width of its 95% Student interval, which is nan for one seed."""

    mean: float
    margin: float
    seeds: int


class Reach(NamedTuple):
    """log10 of the share of the gradient that arrives `lag` steps back, as medians over seeds.

    `during` is the median over the probes between the first and the last.
    """

    lag: int
    before: float
    during: float
    after: float


def estimates(group: Group) -> dict[str, Estimate]:
    """Each test metric over the group's finished runs, the loss first."""
    finished = [run.metrics for run in group.runs if run.status == "finished"]
    names = {name for metrics in finished for name in metrics if name.startswith("test/")}
    found = {}
    for name in sorted(names, key=lambda name: (name != "test/loss", name.count("/"), name)):
        values = np.array([metrics.get(name, math.nan) for metrics in finished])
        values = values[~np.isnan(values)]
        if n := len(values):
            margin = stdtrit(n - 1, 0.975) * values.std(ddof=1) / math.sqrt(n) if n > 1 else math.nan
            found[name] = Estimate(float(values.mean()), float(margin), n)
    return found


def reach(group: Group) -> Reach | None:
    """How much gradient reaches the longest lag that all the group's runs measured."""
    if not group.profiles:
        return None
    lag = min(profiles.far_lag for profiles in group.profiles)
    moments = []
    for profiles in group.profiles:
        far, trained = profiles.at(lag), profiles.steps > 0
        between = far[trained][:-1]
        moments.append(
            (
                math.nan if trained[0] else far[0],
                quantile(between, 0.5) if len(between) else math.nan,
                far[-1] if trained[-1] else math.nan,
            )
        )
    return Reach(lag, *quantile(np.array(moments), 0.5).tolist())


def typical(group: Group, key: str) -> float:
    """The median over the group's runs of a number in result.json."""
    return median(run.number(key) for run in group.runs)


def last_logged(group: Group, key: str) -> float:
    """The median over the group's finished runs of the last value of a curve."""
    curves = (run.curve(key)[1] for run in group.runs if run.status == "finished")
    return median(float(values[-1]) for values in curves if len(values))


def has_criterion(groups: Sequence[Group]) -> bool:
    """Whether the groups' common task can count as solved. A run that ends early may not know."""
    runs = [run for group in groups for run in group.runs]
    if any(run.solved or run.result.get("solved", False) is not None for run in runs if run.result):
        return True
    return not any(run.status == "finished" for run in runs)


def summarise(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The rows of summary.csv, all with the same keys. What is not known is None."""
    solvable = {
        same[0].problem for same in group_by(groups, lambda group: group.problem) if has_criterion(same)
    }
    keys = sorted({key for group in groups for key in group.differs} - {CELL, TASK})
    tests = [estimates(group) for group in groups]
    metrics = list(dict.fromkeys(name for test in tests for name in test))
    entries = {key for group in groups for run in group.runs for key in run.result}
    baselines = sorted(key for key in entries if key.startswith("baseline_metrics."))
    rows = []
    for group, test in zip(groups, tests, strict=True):
        outcomes = Counter(run.outcome for run in group.runs)
        row: dict[str, Any] = {"group": group.name, "cell": group.cell, "task": group.task}
        row |= {key: group.config.get(key) for key in keys}
        row |= {"tried": len(group.runs), "solved": group.solved if group.problem in solvable else None}
        row |= {outcome: outcomes[outcome] for outcome in OUTCOMES}
        row |= {
            "steps_to_solve": typical(group, "solved_at_step"),
            "seconds_to_solve": typical(group, "seconds_to_solve"),
            "val/loss": group.val_loss,
            "best_lr": group.best_lr,
        }
        for name in metrics:
            mean, margin, seeds = test.get(name, (math.nan, math.nan, 0))
            row |= {
                name: mean,
                f"{name}_low": mean - margin,
                f"{name}_high": mean + margin,
                f"{name}_n": seeds,
            }
        row["baseline"] = typical(group, "baseline")
        row |= {key.replace("_metrics.", "/", 1): typical(group, key) for key in baselines}
        row |= {key: typical(group, key) for key in ("hidden_size", "parameters", "steps", "seconds")}
        lag, *moments = reach(group) or (None,) * 4
        row["far_lag"] = lag
        row |= {
            f"log10_gradient_{when}": value for when, value in zip(Reach._fields[1:], moments, strict=True)
        }
        row |= {key: last_logged(group, f"gradient_flow/{key}") for key in ("horizon", "decay_per_step")}
        for key in ("steps_to_solve", "hidden_size", "parameters", "steps", "horizon"):
            row[key] = int(row[key]) if row[key].is_integer() else row[key]
        rows.append({key: value if value == value else None for key, value in row.items()})
    return rows
