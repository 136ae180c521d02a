"""A run's history, mirrored to wandb."""

import itertools
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from longlag.errors import LonglagError
from longlag.training.config import Config
from longlag.training.heat_map import heat_map
from longlag.training.history import History
from longlag.training.startup import importing

MAX_POINTS = 2000
"""Of one line in a chart. Longer ones are thinned evenly and keep both ends; the files keep every point."""
MAX_ROWS = 10_000
"""Of one chart: wandb cuts a table here without a word."""
HEAT_MAP_SECONDS = 60


def wandb_mode(config: Config) -> Any:
    return config.logger.mode or os.environ.get("WANDB_MODE") or "offline"


class Tracker:
    """One wandb run. It is sent every row of the history from the step that it has reached.

    Offline, wandb cannot continue a run. So a resumed run starts its folder anew under the same id, and is
    sent the whole history: one folder, with each row once.
    """

    def __init__(self, config: Config, history: History, group: str | None) -> None:
        directory, options, mode = history.directory, config.logger, wandb_mode(config)
        folder = directory.path.absolute() / "wandb"
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ["WANDB_DATA_DIR"] = str(folder)  # where tables wait to be uploaded
        with importing("wandb"):
            import wandb

        identity = directory.read_json("wandb/run.json").get("id") or uuid.uuid4().hex[:12]
        if mode != "online":
            for stale in [*folder.glob(f"offline-run-*-{identity}"), *folder.glob("artifacts")]:
                shutil.rmtree(stale)
        directory.write_json("wandb/run.json", {"id": identity})
        settings = wandb.Settings(
            silent=mode != "online",
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=mode != "online",
            x_disable_machine_info=mode != "online",
            x_save_requirements=False,
        )
        try:
            self.run = wandb.init(
                dir=directory.path,
                mode=mode,
                id=identity,
                resume="allow" if mode == "online" else None,
                project=options.project,
                entity=options.entity,
                group=options.group or group,
                name=options.name or f"{config.cell.name}-{config.task.name}-seed{config.seed}",
                tags=options.tags,
                config=config.model_dump(),
                allow_val_change=True,
                reinit="create_new",
                settings=settings,
            )
        except wandb.Error as error:
            raise LonglagError(f"wandb did not start: {error}") from error
        self.history = history
        self._first_step = self.run.step
        self._sent = 0
        self._drawn = time.monotonic()

    def send(self, closing: bool = False) -> None:
        """Send the rows that are whole: all but the newest, until the run is `closing`."""
        rows = self.history.rows if closing else self.history.rows[:-1]
        for row in rows[self._sent :]:
            step, values = int(row["step"]), {name: value for name, value in row.items() if name != "step"}
            if step >= self._first_step:
                self.run.log(
                    values | self._pictures(step, closing and row is rows[-1]), step=step, commit=True
                )
            self._sent += 1

    def finish(self, result: dict[str, Any]) -> None:
        try:
            self.send(closing=True)
            scalars = {name: value for name, value in result.items() if not isinstance(value, dict)}
            self.run.summary.update(
                scalars | {f"best/{k}": v for k, v in result["metrics"].items() if k[:4] == "val/"}
            )
        finally:
            self.run.finish(exit_code=int(result["status"] != "finished"))

    def _pictures(self, step: int, last: bool) -> dict[str, Any]:
        import wandb

        pictures: dict[str, Any] = {}
        profiles, diagnostics = self.history.curves["gradient_flow"], self.history.curves["diagnostics"]
        if step in profiles:
            for (source,), table in _split(profiles[step], "source"):
                lines = {
                    f"layer {layer} {state}": part for (layer, state), part in _split(table, "layer", "state")
                }
                title = f"log10 gradient norm against lag (source: {source})"
                pictures[f"gradient_flow/{source}"] = chart(lines, "lag", "log10_norm", title)
        if step in diagnostics:
            for (name, x, y), table in _split(diagnostics[step], "curve", "x_label", "y_label"):
                lines = {line: part for (line,), part in _split(table, "line")}
                pictures[f"diagnostics/{name}"] = chart(lines, "x", "y", f"{name}: {y} against {x}")
        if profiles and (last or (step in profiles and time.monotonic() - self._drawn > HEAT_MAP_SECONDS)):
            columns = {probed: _largest_part(table) for probed, table in profiles.items() if probed <= step}
            pictures["gradient_flow/heat_map"] = wandb.Image(heat_map(columns))
            self._drawn = time.monotonic()
        return pictures


def _split(table: pa.Table, *names: str) -> Iterator[tuple[tuple[str, ...], pa.Table]]:
    """The runs of rows that agree in the named columns."""
    start = 0
    for key, rows in itertools.groupby(zip(*(table[name].to_pylist() for name in names), strict=True)):
        count = len(list(rows))
        yield key, table.slice(start, count)
        start += count


def _largest_part(profile: pa.Table) -> np.ndarray:
    parts = _split(profile, "source", "layer", "state")
    return np.fmax.reduce([part["log10_norm"].to_pylist() for key, part in parts if key[0] == "unit"])


def chart(lines: dict[str, pa.Table], x: str, y: str, title: str) -> Any:
    import wandb

    rows = []
    for name, table in lines.items():
        points = list(zip(table[x].to_pylist(), table[y].to_pylist(), strict=True))
        points = [point for point in points if math.isfinite(point[1])]
        kept = np.linspace(0, len(points) - 1, min(len(points), MAX_POINTS, MAX_ROWS // len(lines)))
        rows += [[*points[round(index)], name] for index in kept]
    # Given as `data`, the rows would make wandb import pandas.
    return wandb.plot.line(wandb.Table(columns=[x, y, "line"], rows=rows), x, y, stroke="line", title=title)
