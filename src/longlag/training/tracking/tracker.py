"""A run's history, mirrored to wandb. Nothing that wandb does changes the run's own results."""

import os
import re
import shutil
import sys
import time
import uuid
from contextlib import suppress
from typing import Any

import wandb

from longlag.config import Config
from longlag.runs.directory import RunDirectory
from longlag.runs.format import WANDB
from longlag.runs.history import History
from longlag.training.tracking.charts import diagnostic_charts, profile_charts, profile_heat_map

HEAT_MAP_SECONDS = 60
FINISH_SECONDS = 120
"""How long wandb may take over its last uploads."""
RECORD = f"{WANDB}/run.json"
"""Holds the wandb run's id, and how much of the run it is known to have."""


class Tracker:
    """One wandb run. It is sent every row of the history from the step that it has reached.

    Offline, wandb cannot continue a run. So a resumed run starts its folder anew under the same id, and is
    sent the whole history: one folder, with each row once. The same mends a run whose wandb process died.
    No method raises for a fault of wandb's.
    """

    def __init__(self, config: Config, history: History, group: str | None) -> None:
        self.config, self.history, self.group = config, history, group
        self.mode = config.logger.wandb_mode
        self._started = self._working = False
        try:
            self._start()
        except Exception as error:
            self._say("did not start", error)

    def send(self) -> None:
        """Send the rows that are whole: all but the newest."""
        if self._working:
            try:
                self._send(closing=False)
            except Exception:
                self._working = False

    def finish(self, result: dict[str, Any]) -> None:
        """Send the rest and close the wandb run. If it broke on the way, make it anew, once."""
        if self._working:
            try:
                return self._finish(result)
            except TimeoutError as error:
                return self._say("did not finish", error)
            except Exception:
                pass
        if self._started:
            with suppress(Exception, SystemExit):
                wandb.teardown()
        if self._started and result["status"] != "interrupted":  # a cluster's signal reaches wandb too
            try:
                self._start()
                self._finish(result)
            except Exception as error:
                self._say("did not finish", error)

    def _say(self, what: str, error: Exception) -> None:
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        print(
            f"note: wandb {what}: {reason}. The run's own files are not affected. Once it has ended, the "
            "same command sends it to wandb, in any logger.mode.",
            file=sys.stderr,
        )

    def _start(self) -> None:
        directory, config = self.history.directory, self.config
        options, mode = config.logger, self.mode
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        identity = str(directory.read_json(RECORD).get("id"))
        self._id = identity if re.fullmatch("[0-9a-f]{12}", identity) else uuid.uuid4().hex[:12]
        directory.write_json(RECORD, {"id": self._id, "sent": None})
        if mode != "online":
            for stale in directory.path.glob(f"{WANDB}/offline-run-*-{self._id}"):
                shutil.rmtree(stale)
        settings = wandb.Settings(
            silent=mode != "online",
            console="off",
            disable_git=True,
            save_code=False,
            symlink=False,  # its links would replace those of the user's own runs in this folder
            finish_timeout=FINISH_SECONDS,
            finish_timeout_raises=True,
            x_disable_meta=True,
            x_disable_stats=mode != "online",
            x_disable_machine_info=mode != "online",
            x_save_requirements=False,
        )
        self.run = wandb.init(
            dir=directory.path,
            mode=mode,
            id=self._id,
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
        self._first_step, self._sent, self._drawn = self.run.step, 0, time.monotonic()
        self._started = self._working = True

    def _send(self, closing: bool) -> None:
        rows = self.history.rows
        for row in rows[self._sent : None if closing else -1]:
            values = dict(row)
            if (step := int(values.pop("step"))) >= self._first_step:
                pictures = self._pictures(step, last=closing and row is rows[-1])
                self.run.log(values | pictures, step=step, commit=True)
            self._sent += 1

    def _finish(self, result: dict[str, Any]) -> None:
        self._send(closing=True)
        scalars = {name: value for name, value in result.items() if not isinstance(value, dict | list)}
        best = {f"best/{name}": value for name, value in result["metrics"].items() if name.startswith("val/")}
        self.run.summary.update(scalars | best)
        self.run.finish(exit_code=int(result["status"] != "finished"))
        self.history.directory.write_json(
            RECORD, {"id": self._id, "sent": _extent(result), "mode": self.mode}
        )

    def _pictures(self, step: int, last: bool) -> dict[str, Any]:
        pictures: dict[str, Any] = {}
        profiles, diagnostics = self.history.curves["gradient_flow"], self.history.curves["diagnostics"]
        if step in profiles:
            pictures.update(profile_charts(profiles[step]))
        if step in diagnostics:
            pictures.update(diagnostic_charts(diagnostics[step]))
        if self.mode != "online":
            # wandb makes an artifact of a table that is not yet among the run's files. Offline it records
            # that by an absolute path, and the folder would then not sync from anywhere else.
            for key, chart in pictures.items():
                chart.table.bind_to_run(self.run, f"{key}_table", step)
        if profiles and (last or (step in profiles and time.monotonic() - self._drawn > HEAT_MAP_SECONDS)):
            so_far = {probed: table for probed, table in profiles.items() if probed <= step}
            pictures["gradient_flow/heat_map"] = profile_heat_map(so_far)
            self._drawn = time.monotonic()
        return pictures


def catch_up(config: Config, directory: RunDirectory, group: str | None) -> None:
    """Send a run that has ended to wandb, unless wandb has all of it."""
    record, result = directory.read_json(RECORD), directory.result()
    in_this_mode = record.get("mode") in ("online", config.logger.wandb_mode)
    if (record and "sent" not in record) or (record.get("sent") == _extent(result) and in_this_mode):
        return  # version 0.1.0 kept only the id, and did not end a run before wandb had it
    history = History(directory)
    history.restore()
    Tracker(config, history, group).finish(result)


def _extent(result: dict[str, Any]) -> list[Any]:
    return [result["status"], result["steps"], len(result["metrics"])]
