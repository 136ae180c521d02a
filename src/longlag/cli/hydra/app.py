"""The Hydra app: `longlag cell=... task=...`, and `longlag -m ...`."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from longlag.cli.environment import variable_set
from longlag.cli.hydra import job, launchers
from longlag.cli.hydra.arguments import SWEEP_FLAGS, for_hydra, values_given
from longlag.cli.hydra.compose import explained, store_groups
from longlag.cli.hydra.local_conf import STOCK_PATH, group_names, use_local_conf
from longlag.cli.hydra.sweep import Sweep
from longlag.cli.summary import close_sweep
from longlag.errors import LonglagError
from longlag.registry import cells, tasks
from longlag.runs.plugins import check_no_plugins_inside
from longlag.training.init_from import source_of
from longlag.training.signals import Interrupted, interruptible

USAGE = """\
longlag trains recurrent cells on long-range tasks and measures their gradient at every timestep.

  longlag cell=lstm task=adding task.length=200    train one model
  longlag -m cell=rnn,gru,lstm seed=0,1,2          sweep, and report
  longlag experiment=quickstart                    run a named study
  longlag list                                     cells, tasks and experiments, with their options
  longlag report DIR...                            compare runs
  longlag reach cell=rnn,gru,lstm task=adding      find the longest length that each cell learns
  longlag probe RUN_DIR                            explain a trained model's gradient
  longlag test RUN_DIR... --lengths 200,400        test trained models at other lengths
  longlag check CELL                               test a cell of your own
  longlag predict RUN_DIR FILE                     apply a trained model

Running a command again with the same hydra.run.dir or hydra.sweep.dir continues it.
--allow-edited lets any command use a run whose cell or task you have edited since.

cell: {cells}
task: {tasks}
optimizer: adam, adamw, rmsprop, sgd
scheduler: none, cosine, linear, plateau
callbacks: early_stopping, lr_monitor
loggers: csv, tensorboard

Set any key below with key=value. --hydra-help lists Hydra's own flags.
"""


class SweepBegins(BaseException):
    """Carries a sweep's config out of Hydra, which would turn a callback's `Exception` into a warning."""

    def __init__(self, master: DictConfig, loader: ConfigLoader) -> None:
        self.master, self.loader = master, loader


class TakeOverSweep(Callback):
    """Lets `Sweep` lead a multirun: Hydra's own sweeper writes to its directory before any job is checked."""

    def on_multirun_start(self, config: DictConfig, taken_over: bool = False, **_: Any) -> None:
        if not taken_over:
            raise SweepBegins(config, GlobalHydra.instance().config_loader())

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        """Hydra would keep two copies of each job's config until the sweep ends."""
        job_return.cfg = job_return.hydra_cfg = None


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):  # Hydra's own help takes over a second to list its groups
        print(USAGE.format(cells=", ".join(cells.all()), tasks=", ".join(tasks.all())))
        argv = ["--cfg=job", *(word for word in argv if word not in ("-h", "--help"))]
    try:
        with _short_errors():
            sweep = _run_hydra(argv)
            return _run_and_report(sweep) if sweep else 0
    except SystemExit as stop:
        return int(stop.code or 0)


@contextmanager
def open_sweep(argv: list[str]) -> Iterator[Sweep]:
    """The sweep that a command line describes, for a command that chooses and launches its jobs itself.

    A signal ends the block with SystemExit, and a launcher's error with a LonglagError.
    """
    with _short_errors():
        sweep = _run_hydra(["-m", *(word for word in argv if word not in SWEEP_FLAGS)])
        if sweep is None:  # a flag such as --cfg has been served
            raise SystemExit(0)
        with closing(sweep):
            yield sweep


def _run_hydra(argv: list[str]) -> Sweep | None:
    """Train the single run that the arguments describe, or return their sweep, which has not begun."""
    words = for_hydra(argv, group_names())
    for source in values_given(words, "init_from"):
        check_no_plugins_inside(source_of(source)[0])
    store_groups()
    app = hydra.main(config_path=STOCK_PATH, config_name=use_local_conf(), version_base="1.3")(job.job)
    # Hydra takes its arguments from sys.argv alone, and so does Lightning for the processes that it starts.
    before, sys.argv = sys.argv, [sys.argv[0], *words]
    try:
        with variable_set("HYDRA_FULL_ERROR"):  # or Hydra would print errors itself
            app()
    except SweepBegins as begun:
        return Sweep(begun.master, begun.loader)
    finally:
        sys.argv = before
    return None


def _run_and_report(sweep: Sweep) -> int:
    with closing(sweep):
        try:
            sweep.run()
        except BaseException as error:
            if sweep.started:
                close_sweep(sweep.path, sweep.folders, report=isinstance(error, Exception))
            raise
        return 0 if close_sweep(sweep.path, sweep.folders, report=True) else 1


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        with interruptible():
            yield
    except HydraException as error:
        raise explained(error) from None
    except Interrupted as interrupted:
        # Lightning kills the first process of a distributed run if another one exits with an error.
        raise SystemExit(0 if int(os.environ.get("LOCAL_RANK", 0)) else 128 + interrupted.number) from None
    except RuntimeError as error:
        if message := launchers.explained(error):
            raise LonglagError(message) from error
        raise
    except (FileExistsError, NotADirectoryError) as error:
        raise LonglagError(f"{error.filename} cannot be a directory: a file is in the way.") from error
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LonglagError(str(error)) from error
    except SystemExit as stop:
        if isinstance(stop.code, Exception):
            raise stop.code from None
        raise
