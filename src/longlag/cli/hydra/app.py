"""The Hydra app: `longlag cell=... task=...`, and `longlag -m ...`."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from longlag.cli.hydra import launchers, sweep
from longlag.cli.hydra.arguments import for_hydra
from longlag.cli.hydra.compose import explained, resolve, store_groups
from longlag.errors import LonglagError
from longlag.registry import cells, tasks
from longlag.training.job import run_job
from longlag.training.signals import Interrupted, interruptible

USAGE = """\
longlag trains recurrent cells on long-range tasks and measures their gradient at every timestep.

  longlag cell=lstm task=adding task.length=200    train one model
  longlag -m cell=rnn,gru,lstm seed=0,1,2          sweep, and report
  longlag experiment=quickstart                    run a named study
  longlag list                                     cells, tasks and experiments, with their options
  longlag report DIR...                            compare runs
  longlag probe RUN_DIR                            explain a trained model's gradient
  longlag check CELL                               test a cell of your own
  longlag predict RUN_DIR FILE                     apply a trained model

Running a command again with the same hydra.run.dir or hydra.sweep.dir continues it.

cell: {cells}
task: {tasks}
optimizer: adam, adamw, rmsprop, sgd
scheduler: none, cosine, linear, plateau
callbacks: early_stopping, lr_monitor
loggers: csv, tensorboard

Set any key below with key=value. --hydra-help lists Hydra's own flags.
"""


def job(composed: DictConfig) -> float:
    """Run one job, here or in a launcher's worker. Returns its best validation loss, for sweepers."""
    runtime = HydraConfig.get()
    overrides, path = runtime.overrides.task, Path(runtime.runtime.output_dir)
    if runtime.mode == RunMode.MULTIRUN:
        group = Path(runtime.sweep.dir).absolute().name
        result = run_job(resolve(composed, overrides), path, group, **launchers.prepare_worker(runtime))
    else:
        try:
            result = run_job(resolve(composed, overrides), path)
        except LonglagError as error:
            if not any(word.startswith("hydra.run.dir=") for word in runtime.overrides.hydra):
                with suppress(OSError):
                    path.rmdir()  # Hydra has just made it
            raise SystemExit(error) from error  # past Hydra, which would add a line of its own
        if result["status"] == "failed":
            sys.exit(1)
    return result["metrics"]["val/loss"] if result["status"] == "finished" else math.inf


def main(argv: list[str]) -> int:
    store_groups()
    if {"-h", "--help"} & set(argv):  # Hydra's own help takes over a second to list its groups
        print(USAGE.format(cells=", ".join(cells.all()), tasks=", ".join(tasks.all())))
        argv = ["--cfg=job", *(word for word in argv if word not in ("-h", "--help"))]
    app = hydra.main(config_path="pkg://longlag.conf", config_name="config", version_base="1.3")(job)
    # Hydra reads its arguments from sys.argv, and prints errors itself unless this variable is set.
    with (
        mock.patch.object(sys, "argv", [sys.argv[0], *for_hydra(argv)]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        try:
            with interruptible(), sweep.reported():
                app()
        except HydraException as error:
            raise explained(error) from None
        except Interrupted as interrupted:
            # Lightning kills the first process of a distributed run if another one exits with an error.
            return 0 if int(os.environ.get("LOCAL_RANK", 0)) else 128 + interrupted.number
        except RuntimeError as error:
            if message := launchers.explained(error):
                raise LonglagError(message) from error
            raise
        except (FileExistsError, NotADirectoryError) as error:
            raise LonglagError(f"{error.filename} cannot be a directory: a file is in the way.") from error
        except OSError as error:
            raise LonglagError(str(error)) from error
        except SystemExit as stop:
            if isinstance(stop.code, Exception):
                raise stop.code from None
            return int(stop.code or 0)
    return 0
