"""The function that Hydra runs for each job, in this process or in a launcher's worker."""

import math
import sys
from contextlib import chdir, suppress
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from longlag.cli.hydra import launchers
from longlag.cli.hydra.arguments import typed_values
from longlag.cli.hydra.compose import resolve
from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.comparison import CHOICES
from longlag.training.job import run_job


def job(composed: DictConfig) -> float:
    """Returns the run's best validation loss, for sweepers to minimise."""
    runtime = HydraConfig.get()
    path = Path(runtime.runtime.output_dir)
    # Whatever hydra.job.chdir says: data, plugins and the user's modules are found from where they typed.
    with chdir(runtime.runtime.cwd):
        typed = typed_values(overrides_of(runtime))
        if runtime.mode == RunMode.MULTIRUN:
            group = Path(runtime.sweep.dir).absolute().name
            options = launchers.prepare_worker(runtime)
            result = run_job(job_config(composed, runtime), path, group, typed=typed, **options)
        else:
            try:
                result = run_job(job_config(composed, runtime), path, typed=typed)
            except LonglagError as error:
                if not any(word.startswith("hydra.run.dir=") for word in runtime.overrides.hydra):
                    with suppress(OSError):
                        path.rmdir()  # Hydra has just made it
                raise SystemExit(error) from error  # past Hydra, which would add a line of its own
            if result["status"] == "failed":
                sys.exit(1)
    return result["metrics"]["val/loss"] if result["status"] == "finished" else math.inf


def job_config(composed: DictConfig, runtime: HydraConf) -> Config:
    overrides = overrides_of(runtime)
    if runtime.job.config_name in ("config", "longlag"):
        for group in (choice.rstrip(".") for choice in CHOICES):
            # Hydra records no choice for a group that a file has given a list, and merges the list's files.
            dropped = any(word.partition("=")[0] == f"~{group}" for word in overrides)
            if group in composed and group not in runtime.runtime.choices and not dropped:
                raise LonglagError(
                    f"A defaults list gives {group} several choices, and a run takes one. To run each, "
                    f"write `{group}: a,b` under hydra.sweeper.params."
                )
    return resolve(composed, overrides)


def overrides_of(runtime: HydraConf) -> list[str]:
    """Unresolved, because a value such as ${task.length} differs from job to job."""
    return list(OmegaConf.to_container(runtime.overrides.task))  # type: ignore[arg-type]
