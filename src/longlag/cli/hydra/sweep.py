"""A sweep: its jobs are checked and given their folders, and then go to one of Hydra's launchers."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from longlag.cli.hydra import job as job_module
from longlag.cli.hydra import launchers
from longlag.cli.hydra.arguments import quoted, typed_values
from longlag.cli.hydra.job_loader import JobLoader
from longlag.cli.preflight import (
    check_one_process,
    check_some_job_can_start,
    check_sweep_directory,
    check_task,
)
from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.continuing import check_directory
from longlag.runs.directory import RunDirectory, locked
from longlag.runs.folders import assign_folders
from longlag.runs.format import CONFIG, SWEEP


class Job(NamedTuple):
    overrides: list[str]
    subdir: str
    config: Config


class Sweep:
    """The sweep that this process leads. Nothing is written until its first jobs have passed their checks."""

    def __init__(self, master: DictConfig, loader: ConfigLoader) -> None:
        launchers.check(master.hydra.launcher)
        self.master, self.loader = master, JobLoader(loader)
        self.path = Path(master.hydra.sweep.dir)
        self.folders: list[Path] = []
        """Of the jobs launched so far. Empty under a sweeper such as Optuna, which launches them itself."""
        self.started = self._claimed = False
        self._lock = ExitStack()
        self._callbacks = Callbacks(master)
        self._checked_tasks: set[str] = set()

    @cached_property
    def choices(self) -> dict[str, list[str]]:
        """The values of each key, from the command line and the experiment, as `key=value` takes them."""
        words = [f"{key}={value}" for key, value in (self.master.hydra.sweeper.params or {}).items()]
        words += job_module.overrides_of(self.master.hydra)
        choices = {}
        for override in OverridesParser.create(self.loader.loader).parse_overrides(words):
            if not override.is_sweep_override():
                values = [override.get_value_element_as_str()]
            elif override.is_discrete_sweep():
                values = list(override.sweep_string_iterator())
            else:
                raise LonglagError(f"{override.input_line} needs a sweeper that samples, such as Optuna.")
            choices[override.get_key_element()] = values
        return choices

    def check(self, overrides: Sequence[str]) -> Config:
        """The config of a job, or an error if a key is wrong or the task refuses its options."""
        return self._job(overrides, 0).config

    def run(self) -> None:
        """Run every combination of the choices, or else what the chosen sweeper asks for."""
        sweeper = self.master.hydra.sweeper
        if not sweeper._target_.endswith(".BasicSweeper"):
            config = job_module.job_config(self.master, self.master.hydra)
            check_one_process(config)
            self._claim([])
            self.started = True
            other = Plugins.instance().instantiate_sweeper(**self._plugin_arguments())
            other.sweep(arguments=job_module.overrides_of(self.master.hydra))
            return
        grid = itertools.product(*([f"{key}={v}" for v in values] for key, values in self.choices.items()))
        jobs = [self._job(overrides, number) for number, overrides in enumerate(grid)]
        if not jobs:
            raise LonglagError("The sweep has no jobs: one of its ranges or patterns is empty.")
        if OmegaConf.to_container(self.master.hydra.sweep)["subdir"] == "${hydra.job.num}":  # type: ignore[call-overload, index]
            self._claim([job.config for job in jobs])
            folders = assign_folders(self.path, [job.config for job in jobs])
            jobs = [job._replace(subdir=folder.name) for job, folder in zip(jobs, folders, strict=True)]
        self._launch(jobs)

    def launch(self, jobs: Sequence[tuple[Sequence[str], str]]) -> list[dict[str, Any]]:
        """Bring jobs to their end, and return their results. Each is all its overrides, and its subfolder."""
        planned = [Job(list(overrides), str(subdir), self.check(overrides)) for overrides, subdir in jobs]
        if planned:
            self._launch(planned)
        return [RunDirectory(self.path / job.subdir).result() for job in planned]

    def close(self) -> None:
        with self._lock:
            if self._claimed:
                self._callbacks.on_multirun_end(self.master, config_name=self.master.hydra.job.config_name)

    def _job(self, overrides: Sequence[str], number: int) -> Job:
        composed = self.loader.load_sweep_config(self.master, list(overrides))
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = number
        HydraConfig.instance().set_config(composed)
        config = job_module.job_config(composed, composed.hydra)
        check_one_process(config)
        if (
            task := repr((config.task, config.test_lengths, config.training.curriculum))
        ) not in self._checked_tasks:
            check_task(config)
            self._checked_tasks.add(task)
        return Job(list(overrides), str(composed.hydra.sweep.subdir), config)

    def _claim(self, configs: list[Config]) -> None:
        if self._claimed:
            return
        check_sweep_directory(self.path)
        check_some_job_can_start(configs)
        self._lock.enter_context(locked(self.path))
        self._claimed = True
        name = self.master.hydra.job.config_name
        self._callbacks.on_multirun_start(self.master, config_name=name, taken_over=True)

    def _launch(self, jobs: list[Job]) -> None:
        folders = [self.path / job.subdir for job in jobs]
        if shared := next((folder for folder, n in Counter(folders).items() if n > 1), None):
            raise LonglagError(f"Two jobs would share {shared}. Make hydra.sweep.subdir differ between jobs.")
        self._claim([job.config for job in jobs])
        for job, folder in zip(jobs, folders, strict=True):
            with (
                locked(folder) if folder.exists() else nullcontext()
            ):  # a cluster's job can outlive its sweep
                check_directory(job.config, RunDirectory(folder))
        RunDirectory(self.path).write(SWEEP, OmegaConf.to_yaml(self.master))
        typed = [typed_values(job.overrides) for job in jobs]
        several = {key.lstrip("+") for key, values in self.choices.items() if len(values) > 1}
        given = typed_values([f"{key}={values[0]}" for key, values in self.choices.items() if values])
        for job, folder, own in zip(jobs, folders, typed, strict=True):
            if not (folder / CONFIG).exists():  # so that the report counts jobs that never start
                RunDirectory(folder).write_config(job.config)
            swept = [key for key, value in own.items() if key in several or given.get(key) != value]
            RunDirectory(folder).write_overrides(own, swept)
        self.started, first = True, len(self.folders)
        self.folders += [folder for folder in folders if folder not in self.folders]
        launcher = Plugins.instance().instantiate_launcher(**self._plugin_arguments())
        words = [[*job.overrides, f"hydra.sweep.subdir={quoted(job.subdir)}"] for job in jobs]
        size = self.master.hydra.sweeper.get("max_batch_size") or len(words)
        for start in range(0, len(words), size):
            for ended in launcher.launch(words[start : start + size], initial_job_idx=first + start):
                _ = ended.return_value  # raises what the job has raised

    def _plugin_arguments(self) -> dict[str, Any]:
        context = HydraContext(config_loader=self.loader, callbacks=self._callbacks)  # type: ignore[arg-type]
        return {"hydra_context": context, "task_function": job_module.job, "config": self.master}
