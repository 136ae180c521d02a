"""What a job needs from the launcher that runs it, and what can go wrong with one."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import BrokenExecutor
from functools import cache
from typing import Any

from hydra.conf import HydraConf

from longlag.errors import LonglagError


def check(launcher: Any) -> None:
    """Raise if the launcher cannot start any job."""
    if launcher._target_.endswith("SlurmLauncher") and not shutil.which("srun"):
        raise LonglagError(
            "hydra/launcher=submitit_slurm needs Slurm, and there is no srun on the PATH. "
            "On one machine, use hydra/launcher=joblib or submitit_local."
        )
    if "joblib" in launcher._target_ and launcher.n_jobs == 0:
        raise LonglagError("hydra.launcher.n_jobs should be a number of workers, or -1 for all cores; got 0.")


def explained(error: RuntimeError) -> str | None:
    """A short message, if the error is a launcher's."""
    if isinstance(error, BrokenExecutor):
        return (
            "A worker process died, which stops the whole sweep. It may have run out of memory: "
            "try a lower hydra.launcher.n_jobs."
        )
    if type(error).__module__.startswith("submitit."):
        first = str(error).strip().partition("\n")[0].rstrip(".:")
        return f"A job was refused or lost: {first}. Any logs are in the sweep's .submitit folder."
    return None


def prepare_worker(runtime: HydraConf) -> dict[str, Any]:
    """The job's share of the cores, and whether it has the terminal to itself for a progress bar."""
    launcher = runtime.launcher
    if "submitit" in launcher._target_:
        _allow_late_requeue()
        return {"threads": launcher.cpus_per_task or 1}
    if "joblib" in launcher._target_:
        import joblib

        workers = joblib.effective_n_jobs(launcher.n_jobs)
        if parent := multiprocessing.parent_process():
            _end_with(parent.pid)
            return {"threads": max(joblib.cpu_count() // workers, 1), "bar": False}
    return {}


def _allow_late_requeue() -> None:
    """Slurm requeues a pre-empted job itself, and then refuses submitit's request to. That is no failure."""
    requeue = signal.getsignal(signal.SIGUSR2)

    def handler(number: int, frame: Any) -> None:
        try:
            requeue(number, frame)  # type: ignore[operator, misc]
        except subprocess.CalledProcessError:
            raise SystemExit(1) from None

    if callable(requeue):
        signal.signal(signal.SIGUSR2, handler)


@cache
def _end_with(parent: int) -> None:
    """After a kill -9 of the sweep, a worker would train on and keep its run locked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
