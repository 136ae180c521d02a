"""One job: skip it, continue it or start it, and leave its status behind whatever happens."""

import gc
import logging
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.registry import cells, make_task, tasks
from longlag.runs.directory import ENDED, RunDirectory, locked
from longlag.runs.result import closing_line, new_result, source_hashes, title_of
from longlag.training.evaluate import baseline_scores
from longlag.training.init_from import set_up_from_run
from longlag.training.setup import cpu_settings, set_up
from longlag.training.signals import interruptible
from longlag.training.unused_settings import unused_settings

if TYPE_CHECKING:
    from longlag.training.fit import Fit


def run_job(
    config: Config, path: Path, group: str | None = None, threads: int | None = None, bar: bool = True
) -> dict[str, Any]:
    """Bring the run in `path` to its end, and return what its result.json then holds.

    Raises if the directory is not this run's to write. Any later error makes the run `failed`.
    """
    logging.raiseExceptions = False  # on a full disk, each line of wandb's log would print a traceback
    with ExitStack() as stack:
        stack.enter_context(interruptible())
        stack.enter_context(cpu_settings(config.threads or threads))
        directory = RunDirectory(path.absolute(), writes=_is_first_process(config))
        if directory.writes:
            stack.enter_context(locked(path))
        check_directory(config, directory)
        result = earlier = directory.result()
        done = earlier.get("status") in ENDED and directory.config() == config
        if earlier.get("steps") and any(earlier[k] != v for k, v in source_hashes(config).items()):
            print(f"note: the source of the cell or the task has changed since {path} ran.", file=sys.stderr)
        if not done:
            result = new_result(config, earlier, torch.get_num_threads())
            if earlier:  # first, or a kill would leave a raised limit beside the status `finished`
                directory.write_result(result)
            directory.write_config(config)
            _attempt(config, directory, result, group, bar)
            gc.collect()  # Lightning's objects refer to each other, so a finished model would linger
    if directory.writes:
        line = closing_line(result, directory.path) + (" (done earlier)" if done else "")
        print(line, file=sys.stderr if result["status"] == "failed" else sys.stdout, flush=True)
    return result


def check_directory(config: Config, directory: RunDirectory) -> None:
    """Raise if the directory holds a run with another config, or one that was trained on other data."""
    directory.check_continues(config)
    stored = directory.read_json("task.json").get("fingerprint")
    if stored is None or not directory.checkpoint("last").exists():
        return
    if make_task(config.task.name, **config.task.options).fingerprint() != stored:
        raise LonglagError(
            f"The data of task {config.task.name!r} has changed since the run in {directory.path} began. "
            "Choose another directory."
        )


def _attempt(
    config: Config, directory: RunDirectory, result: dict[str, Any], group: str | None, bar: bool
) -> None:
    @contextmanager
    def noting_errors() -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not _is_fault(error, config):
                result["status"] = "interrupted"
                raise
            if not directory.writes:
                raise  # this process must die, or the other ranks would wait for it
            if result["status"] not in ("failed", "interrupted"):
                result.update(status="failed", error=_one_line(error, config))
                with suppress(OSError):  # a full disk
                    directory.write("traceback.txt", traceback.format_exc())

    fit = None
    try:
        try:
            with noting_errors():
                directory.write_result(result)
                fit = _prepare(config, directory, result, bar)
                fit.run(group)
        finally:
            # Before the status: a run killed in between is then resumed, and its wandb run made whole.
            with noting_errors():
                if fit and fit.tracker:
                    fit.tracker.finish(result)
    finally:
        with noting_errors():
            directory.write_result(result)
        if result["status"] == "interrupted" and directory.writes:
            place = shlex.quote(str(directory.path))
            advice = "" if group else f" To go on, run the same command with hydra.run.dir={place}"
            print(f"{title_of(result)} interrupted at step {result['steps']}.{advice}", file=sys.stderr)


def _prepare(config: Config, directory: RunDirectory, result: dict[str, Any], bar: bool) -> "Fit":
    if directory.writes:
        (directory.path / "traceback.txt").unlink(missing_ok=True)
    from longlag.training.fit import Fit

    setup = set_up_from_run(config, directory) if config.init_from else set_up(config)
    task, model = setup.task, setup.model
    for note in unused_settings(config, setup) if directory.writes else ():
        print(f"note: {note}", file=sys.stderr)
    directory.write_json("task.json", {"fingerprint": task.fingerprint(), "fitted": task.fitted})
    baselines = baseline_scores(task, config.seed, config.trainer.limit_test_batches)
    result.update(
        hidden_size=model.sizes.hidden_size,
        parameters=model.count_parameters(),
        state_size=model.state_size(task.probe_batch(config.seed).inputs.shape[1]),
        headline=task.headline,
        baseline=baselines.pop("loss", None),
        baseline_metrics=baselines,
    )
    return Fit(config, setup, directory, result, bar)


def _is_first_process(config: Config) -> bool:
    if not config.trainer.distributed:
        return True
    from longlag.training.trainer import make_trainer

    return make_trainer(config).is_global_zero


def _is_fault(error: BaseException, config: Config) -> bool:
    """A plugin's call of sys.exit is a fault. A launcher's, on a signal, is an interruption."""
    if isinstance(error, SystemExit):
        return traceback.extract_tb(error.__traceback__)[-1].filename in _plugin_files(config)
    return isinstance(error, Exception)


def _plugin_files(config: Config) -> set[str]:
    return {*(str(cells[name].file) for name, _ in config.layers()), str(tasks[config.task.name].file)}


def _one_line(error: BaseException, config: Config) -> str:
    """The cause, and the line of the cell or the task that it came from."""
    message = " ".join(str(error).split())[:500].rstrip(".!")
    if isinstance(error, LonglagError):
        return f"{message}."
    plugins = _plugin_files(config)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in plugins]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {message}{where}."
