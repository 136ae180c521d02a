"""The figures that sum up a group."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from longlag.report.analyse.configs import CELL, TASK, group_by
from longlag.report.analyse.groups import Group, median
from longlag.report.analyse.intervals import Estimate, estimate, share_interval
from longlag.report.read.profiles import quantile
from longlag.report.read.run import OUTCOMES

_SIZES = ("hidden_size", "parameters", "state_size")


class GradientAt(NamedTuple):
    """log10 of the share of the gradient that arrives at some lag, as medians over seeds.

    `during` is the median over the probes between the first and the last.
    """

    before: float
    during: float
    after: float


def estimates(group: Group) -> dict[str, Estimate]:
    """Each test metric over the group's finished runs, the loss first."""
    finished = [run.metrics for run in group.finished]
    names = {name for metrics in finished for name in metrics if name.startswith("test/")}
    found, all_or_nothing = {}, has_criterion([group])
    for name in sorted(names, key=lambda name: (name != "test/loss", name.count("/"), len(name), name)):
        values = np.array([metrics.get(name, math.nan) for metrics in finished])
        if len(values := values[~np.isnan(values)]):
            found[name] = estimate(name, values, all_or_nothing)
    return found


def far_lag(group: Group) -> int | None:
    """The longest lag that all the group's runs measured."""
    return min((profiles.far_lag for profiles in group.profiles), default=None)


def relevant_lag(group: Group) -> int | None:
    """How far the earliest step that matters lies before the answer, if the task says which steps matter."""
    curves = (run.curve("gradient_flow/relevant_lag")[1] for run in group.runs)
    lag = median(float(values[0]) for values in curves if len(values))
    return None if math.isnan(lag) else round(lag)


def gradient_at(group: Group, lag: int | None) -> GradientAt:
    if lag is None or not group.profiles:
        return GradientAt(math.nan, math.nan, math.nan)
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
    return GradientAt(*quantile(np.array(moments), 0.5).tolist())


def horizon(group: Group, trained: bool = True) -> float:
    """The median horizon at the last probe or at step 0. Truncation ends it."""
    curves = [run.curve("gradient_flow/horizon") for run in (group.finished if trained else group.runs)]
    if trained:
        lag = median(float(values[-1]) for _, values in curves if len(values))
    else:
        lag = median(float(values[0]) for steps, values in curves if len(steps) and steps[0] == 0)
    return float(min(lag, group.truncate - 1))


def baseline(group: Group, metric: str = "loss") -> float:
    """The score of a model without memory."""
    return typical(group, "baseline" if metric == "loss" else f"baseline_metrics.{metric}")


def shortcut(group: Group, metric: str) -> tuple[str | None, float]:
    """The name and the score of a way to beat the baseline without solving the task, if the task has one."""
    name = next((run.result["shortcut.name"] for run in group.runs if run.result.get("shortcut.name")), None)
    return name, typical(group, f"shortcut.scores.{metric}")


def typical(group: Group, key: str) -> float:
    """The median over the group's runs of a number in result.json."""
    return median(run.number(key) for run in group.runs)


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
    shortcuts = sorted(key for key in entries if key.startswith("shortcut.scores."))
    rows = []
    for group, test in zip(groups, tests, strict=True):
        outcomes = Counter(run.outcome for run in group.runs)
        row: dict[str, Any] = {"group": group.name, "cell": group.cell, "task": group.task}
        row |= {key: group.config.get(key) for key in keys}
        row |= {"tried": len(group.runs), "solved": group.solved if group.problem in solvable else None}
        ends = share_interval(group.solved, len(group.ended) if group.problem in solvable else 0)
        row |= {"with_result": len(group.ended), "solved_low": ends[0], "solved_high": ends[1]}
        row |= {outcome: outcomes[outcome] for outcome in OUTCOMES}
        row |= {
            "steps_to_solve": typical(group, "solved_at_step"),
            "seconds_to_solve": typical(group, "seconds_to_solve"),
            "val/loss": group.val_loss,
            "best_lr": group.best_lr,
            "lr_edge": group.lr_edge,
            "main_metric": group.headline,
        }
        for name in metrics:
            found = test.get(name, Estimate(math.nan, math.nan, math.nan, 0))
            row |= dict(zip((name, f"{name}_low", f"{name}_high", f"{name}_n"), found, strict=True))
        row["baseline"] = typical(group, "baseline")
        row |= {key.replace("_metrics.", "/", 1): typical(group, key) for key in baselines}
        if shortcuts:
            row["shortcut"] = shortcut(group, "loss")[0]
            row |= {key.replace(".scores.", "/", 1): typical(group, key) for key in shortcuts}
        row |= {key: typical(group, key) for key in (*_SIZES, "steps", "seconds")}
        row |= _gradient_columns(group)
        for key in ("steps_to_solve", *_SIZES, "steps", "horizon"):
            row[key] = int(row[key]) if row[key].is_integer() else row[key]
        rows.append({key: value if value == value else None for key, value in row.items()})
    return rows


def _gradient_columns(group: Group) -> dict[str, Any]:
    relevant, far = relevant_lag(group), far_lag(group)
    before, _, after = gradient_at(group, relevant)
    slopes = (run.curve("gradient_flow/decay_per_step")[1] for run in group.finished)
    return {
        "relevant_lag": relevant,
        "log10_relevant_before": before,
        "log10_relevant_after": after,
        "far_lag": far,
        **{f"log10_gradient_{when}": value for when, value in gradient_at(group, far)._asdict().items()},
        "horizon": horizon(group),
        "decay_per_step": median(float(values[-1]) for values in slopes if len(values)),
    }
