"""A run's history, mirrored to wandb."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from typing import Any

import wandb

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.history import History
from longlag.training.charts import diagnostic_charts, profile_charts, profile_heat_map

HEAT_MAP_SECONDS = 60


class Tracker:
    """One wandb run. It is sent every row of the history from the step that it has reached.

    Offline, wandb cannot continue a run. So a resumed run starts its folder anew under the same id, and is
    sent the whole history: one folder, with each row once. The same mends a run whose wandb process died.
    """

    def __init__(self, config: Config, history: History, group: str | None) -> None:
        self.config, self.history, self.group = config, history, group
        self._broken = False
        self._start()

    def send(self) -> None:
        """Send the rows that are whole: all but the newest. If wandb breaks, training goes on."""
        if not self._broken:
            try:
                self._send(closing=False)
            except Exception:
                self._broken = True

    def finish(self, result: dict[str, Any]) -> None:
        if not self._broken:
            with suppress(Exception):
                return self._finish(result)
        with suppress(Exception, SystemExit):
            wandb.teardown()
        if result["status"] != "interrupted":  # a cluster's signal reaches wandb's process too
            self._start()
            self._finish(result)

    def _start(self) -> None:
        directory, config = self.history.directory, self.config
        options, mode, folder = config.logger, config.logger.wandb_mode, directory.path / "wandb"
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ["WANDB_DATA_DIR"] = str(folder)  # where tables wait to be uploaded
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
                group=options.group or self.group,
                name=options.name or f"{config.cell.name}-{config.task.name}-seed{config.seed}",
                tags=options.tags,
                config=config.model_dump(),
                allow_val_change=True,
                reinit="create_new",
                settings=settings,
            )
        except wandb.Error as error:
            raise LonglagError(f"wandb did not start: {error}") from error
        self._first_step, self._sent, self._drawn, self._broken = self.run.step, 0, time.monotonic(), False

    def _send(self, closing: bool) -> None:
        rows = self.history.rows if closing else self.history.rows[:-1]
        for row in rows[self._sent :]:
            values = dict(row)
            if (step := int(values.pop("step"))) >= self._first_step:
                pictures = self._pictures(step, last=closing and row is rows[-1])
                self.run.log(values | pictures, step=step, commit=True)
            self._sent += 1

    def _finish(self, result: dict[str, Any]) -> None:
        self._send(closing=True)
        scalars = {name: value for name, value in result.items() if not isinstance(value, dict)}
        best = {f"best/{name}": value for name, value in result["metrics"].items() if name.startswith("val/")}
        self.run.summary.update(scalars | best)
        self.run.finish(exit_code=int(result["status"] != "finished"))

    def _pictures(self, step: int, last: bool) -> dict[str, Any]:
        pictures: dict[str, Any] = {}
        profiles, diagnostics = self.history.curves["gradient_flow"], self.history.curves["diagnostics"]
        if step in profiles:
            pictures.update(profile_charts(profiles[step]))
        if step in diagnostics:
            pictures.update(diagnostic_charts(diagnostics[step]))
        if profiles and (last or (step in profiles and time.monotonic() - self._drawn > HEAT_MAP_SECONDS)):
            so_far = {probed: table for probed, table in profiles.items() if probed <= step}
            pictures["gradient_flow/heat_map"] = profile_heat_map(so_far)
            self._drawn = time.monotonic()
        return pictures
