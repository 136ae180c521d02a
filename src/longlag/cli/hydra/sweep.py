"""Before a sweep: check every job and claim its directory. After it: the summary and the report."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict

from longlag.cli.hydra import launchers
from longlag.cli.hydra.compose import explained, resolve
from longlag.cli.hydra.job_configs import JobConfigs
from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.directory import ENDED, RunDirectory, locked
from longlag.runs.folders import assign_folders
from longlag.training.job import check_directory
from longlag.training.setup import cpu_settings, set_up


@dataclass
class Sweep:
    """The sweep that this process leads. `jobs` is empty if the sweeper decides on them as it goes."""

    locks: ExitStack = field(default_factory=ExitStack)
    path: Path | None = None
    jobs: list[Path] = field(default_factory=list)


class Job(NamedTuple):
    overrides: list[str]
    folder: Path
    config: Config


_sweeps: list[Sweep] = []


class SweepGuard(Callback):
    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Hydra calls this before it writes or launches anything."""
        try:
            _begin(_sweeps[-1], config)
        except Exception as error:
            # Hydra turns any other exception of a callback into a warning, and goes on.
            known = isinstance(error, LonglagError | HydraException | OSError)
            raise SystemExit(explained(error) if known else error) from error

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        """Hydra would keep two copies of each job's config until the sweep ends."""
        job_return.cfg = job_return.hydra_cfg = None


@contextmanager
def reported() -> Iterator[None]:
    """If a sweep runs inside, end it with its report, and exit with an error unless every job ended."""
    sweep = Sweep()
    _sweeps.append(sweep)
    try:
        with sweep.locks:
            try:
                yield
            except Exception:
                _finish(sweep)
                raise
            except BaseException:
                if sweep.path:
                    _summarise(sweep.path, sweep.jobs)
                raise
            if _finish(sweep).keys() - ENDED:  # on a full disk, a job cannot even record that it failed
                sys.exit(1)
    finally:
        _sweeps.pop()


def _begin(sweep: Sweep, master: DictConfig) -> None:
    launchers.check(master.hydra.launcher)
    path = Path(master.hydra.sweep.dir)
    loader = GlobalHydra.instance().config_loader()
    composer, planned = JobConfigs(loader), []
    if master.hydra.sweeper._target_.endswith(".BasicSweeper"):
        loader.load_sweep_config = composer  # type: ignore[method-assign]
        planned = list(_planned_jobs(master, path, composer))
        if not planned:
            raise LonglagError("The sweep has no jobs: one of its ranges or patterns is empty.")
    configs = [job.config for job in planned] or [resolve(master, [])]
    if any(config.trainer.distributed for config in configs):
        raise LonglagError(
            "A sweep cannot use DDP: each process would start the whole sweep again. Run each job by itself "
            "without -m, or keep trainer.devices=1 and run the jobs side by side with hydra/launcher=joblib."
        )
    if (path / "config.yaml").exists() and (path / "result.json").exists():
        raise LonglagError(f"{path} holds a single run. Choose another directory for a sweep.")
    if planned:
        _check_some_job_can_start(configs)
    sweep.locks.enter_context(locked(path))
    jobs = {job.folder: job.config for job in planned}
    if planned and OmegaConf.to_container(master.hydra.sweep)["subdir"] == "${hydra.job.num}":  # type: ignore[call-overload, index]
        jobs = dict(zip(assign_folders(path, configs), configs, strict=True))
        for number, (job, folder) in enumerate(zip(planned, jobs, strict=True)):
            if folder != job.folder:
                composer.move(number, job.overrides, folder.name)
    for folder, config in jobs.items():
        with locked(folder) if folder.exists() else nullcontext():  # a cluster's job can outlive its sweep
            check_directory(config, RunDirectory(folder))
    for folder, config in jobs.items():
        if not (folder / "config.yaml").exists():  # so that the report counts jobs that never start
            RunDirectory(folder).write_config(config)
    sweep.path, sweep.jobs = path, list(jobs)


def _planned_jobs(master: DictConfig, path: Path, composer: JobConfigs) -> Iterator[Job]:
    words = [f"{key}={value}" for key, value in (master.hydra.sweeper.params or {}).items()]
    # Unresolved, because a value such as ${task.length} differs from job to job.
    typed: Any = OmegaConf.to_container(master.hydra.overrides.task)
    parsed = OverridesParser.create(composer.loader).parse_overrides([*words, *typed])
    seen = set()
    for number, overrides in enumerate(BasicSweeper.split_arguments(parsed, None)[0]):
        composed = composer(master, overrides)
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = number
        HydraConfig.instance().set_config(composed)
        job = path / str(composed.hydra.sweep.subdir)
        if job in seen:
            raise LonglagError(f"Two jobs would share {job}. Make hydra.sweep.subdir differ between jobs.")
        seen.add(job)
        yield Job(overrides, job, resolve(composed, overrides))


def _check_some_job_can_start(configs: list[Config]) -> None:
    """Say once what would otherwise fail every job, such as a missing file."""
    errors = []
    for config in configs:
        try:
            with cpu_settings():
                set_up(config)
        except LonglagError as error:
            errors.append(error)
        except (Exception, SystemExit):  # the job will meet this again, and keep its traceback
            return
        else:
            return
    raise errors[0]


def _finish(sweep: Sweep) -> Counter[str]:
    if sweep.path is None:
        return Counter()
    try:
        if any(sweep.path.glob("**/config.yaml")):
            _settle(sweep.path, sweep.jobs)
            from longlag.report import write_report

            write_report([sweep.path])
    finally:
        counts = _summarise(sweep.path, sweep.jobs)
    return counts


def _settle(path: Path, jobs: list[Path]) -> dict[Path, dict[str, Any]]:
    """Each job's result. One that says `running` but has no process was killed."""
    results = {}
    for job in jobs or sorted(
        file.parent for file in path.glob("**/config.yaml") if "wandb" not in file.relative_to(path).parts
    ):
        directory = RunDirectory(job)
        results[job] = directory.result()
        if results[job].get("status") == "running":
            with suppress(LonglagError, OSError), locked(job):
                results[job] = result = directory.result()
                if result["status"] == "running":
                    result["status"] = "interrupted"
                    directory.write_result(result)
    return results


def _summarise(path: Path, jobs: list[Path]) -> Counter[str]:
    results = _settle(path, jobs)
    counts = Counter(result.get("status", "not started") for result in results.values())
    total = f"{len(results)} job{'s' * (len(results) != 1)}"
    print(f"{total} in {path}: " + ", ".join(f"{n} {status}" for status, n in counts.items()))
    if counts.keys() - ENDED:
        print(f"To go on, run the same command with hydra.sweep.dir={shlex.quote(str(path))}")
    return counts
