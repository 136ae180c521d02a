"""What is checked before a sweep writes or launches anything."""

from pathlib import Path

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.registry import make_task
from longlag.runs.format import CONFIG, RESULT, SWEEP
from longlag.training.setup import cpu_settings, set_up


def check_one_process(config: Config) -> None:
    if config.trainer.distributed:
        raise LonglagError(
            "A sweep cannot use DDP: each process would start the whole sweep again. Run each job by itself "
            "without -m, or keep trainer.devices=1 and run the jobs side by side with hydra/launcher=joblib."
        )


def check_task(config: Config) -> None:
    """Raise if the task refuses its options, or a length at which the job would train or test."""
    try:
        with cpu_settings():
            task = make_task(config.task.name, **config.task.options)
            for length in (*config.test_lengths, *config.training.curriculum):
                task.at_length(length)
            task.batch("train", config.seed, 0)  # a task that reads a file learns only now how long it is
    except LonglagError as error:
        raise LonglagError(f"Task {config.task.name!r}: {error}") from error
    except (
        Exception,
        SystemExit,
    ):  # a fault in the task's code: the job meets it again, and keeps the traceback
        return


def check_some_job_can_start(configs: list[Config]) -> None:
    """Say once what would otherwise fail every job."""
    errors = []
    for config in configs:
        try:
            with cpu_settings():
                set_up(config)
        except LonglagError as error:
            errors.append(error)
        except (Exception, SystemExit):
            return
        else:
            return
    if errors:
        raise errors[0]


def check_sweep_directory(path: Path) -> None:
    if (path / CONFIG).exists() and (path / RESULT).exists():
        raise LonglagError(f"{path} holds a single run. Choose another directory for a sweep.")
    if (path / SWEEP).exists() and b"_target_: longlag.cli." not in (path / SWEEP).read_bytes():
        raise LonglagError(f"{path / SWEEP} was not written by longlag. Choose another directory.")
