"""The report's runs as data frames, for a notebook."""

import warnings
from collections.abc import Callable
from functools import cached_property

import pandas as pd

from longlag.errors import LonglagError
from longlag.report.analyse.findings import comparisons
from longlag.report.analyse.grouping import group_runs
from longlag.report.analyse.groups import Group
from longlag.report.analyse.summary import summarise
from longlag.report.read.run import Run
from longlag.report.read.runs import Places, paths_of, read_runs
from longlag.runs.format import FLOW_COLUMNS, GRADIENT_FLOW


class Runs:
    """Five data frames, each built on first use. All have the column `group`, and the last three `run`."""

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups
        self._pairs = [(group, run) for group in groups for run in group.runs]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each group, as in summary.csv."""
        return pd.DataFrame(summarise(self._groups))

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """A row for each pair of groups that the report tests against each other."""
        rows = [(found.first.name, found.second.name, *found[2:]) for found in comparisons(self._groups)]
        columns = ["group", "other", "measure", "seeds", "lower", "higher", "p", "significant", "enough"]
        return pd.DataFrame(rows, columns=columns)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run: its result, its metrics, and its config under dotted keys."""
        rows = []
        for group, run in self._pairs:
            result = {key: value for key, value in run.result.items() if not key.startswith("metrics.")}
            own = _identifiers(group, run) | {"status": run.status, "damage": "; ".join(run.damage) or None}
            # `own` comes twice: first for the order of the columns, and last to prevail.
            rows.append(own | run.config | result | run.metrics | own)
        return pd.DataFrame(rows)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The rows of every metrics.csv."""
        return self._stacked(lambda run: run.curves, ["step"])

    @cached_property
    def gradient_flow(self) -> pd.DataFrame:
        """The rows of every gradient_flow.parquet, with all sources, layers, states and lags."""
        return self._stacked(
            lambda run: pd.read_parquet(run.path / GRADIENT_FLOW) if run.profiles else None,
            list(FLOW_COLUMNS),
        )

    def __repr__(self) -> str:
        sizes = f"{len(self._pairs)} runs in {len(self._groups)} groups"
        return f"<Runs: {sizes}; see .summary, .comparisons, .runs, .metrics and .gradient_flow>"

    def _stacked(self, read: Callable[[Run], pd.DataFrame | None], columns: list[str]) -> pd.DataFrame:
        having = [(pair, frame) for pair in self._pairs if (frame := read(pair[1])) is not None]
        if not having:
            return pd.DataFrame(columns=[*_identifiers(*self._pairs[0]), *columns])
        rows = pd.concat([frame for _, frame in having], ignore_index=True)
        labels = pd.DataFrame([_identifiers(*pair) for pair, _ in having])
        # As categories, names cost a byte or two in each of what may be millions of rows.
        labels = labels.astype({name: "category" for name in labels if name != "seed"})
        labels = labels.loc[labels.index.repeat([len(frame) for _, frame in having])].reset_index(drop=True)
        return pd.concat([labels, rows.astype({"step": "int64"})], axis=1)


def load_runs(*dirs: Places) -> Runs:
    """The runs in or below `dirs`, grouped and named as `longlag report` does it. Nothing is written."""
    folders = [path for places in dirs for path in paths_of(places)]
    if not folders:
        raise LonglagError("load_runs takes one or more directories of runs or sweeps.")
    runs = read_runs(folders)
    if damaged := sum(bool(run.damage) for run in runs):
        warnings.warn(f"{damaged} of the runs have damaged files: see .runs['damage'].", stacklevel=2)
    return Runs(group_runs(runs))


def _identifiers(group: Group, run: Run) -> dict[str, object]:
    return {
        "group": group.name,
        "run": str(run.path),
        "cell": group.cell,
        "task": group.task,
        "seed": run.seed,
    }
