"""One job: skip it, continue it or start it, and leave its status behind whatever happens."""

import gc
import logging
import shlex
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.continuing import check_directory, is_done
from longlag.runs.directory import RunDirectory, locked
from longlag.runs.format import OUTCOME_FILES, RESULT, TASK, TRACEBACK
from longlag.runs.plugins import chosen_plugins
from longlag.runs.result import closing_line, new_result, title_of
from longlag.runs.sources import record_sources, remember_imported_plugins
from longlag.training.evaluate import baseline_scores
from longlag.training.init_from import set_up_from_run
from longlag.training.setup import cpu_settings, set_up
from longlag.training.signals import interruptible
from longlag.training.unused_settings import unused_settings

if TYPE_CHECKING:
    from longlag.training.fit import Fit

COLLECT_SECONDS = 10
_collected = time.monotonic()


def run_job(
    config: Config,
    path: Path,
    group: str | None = None,
    threads: int | None = None,
    bar: bool = True,
    typed: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Bring the run in `path` to its end, and return what its result.json then holds.

    Raises if the directory is not this run's to write. Any later error makes the run `failed`. `group` is
    the name of the job's sweep, and `typed` its overrides by key.
    """
    logging.raiseExceptions = False  # on a full disk, each line of wandb's log would print a traceback
    with interruptible(), cpu_settings(config.threads or threads), ExitStack() as lock:
        remember_imported_plugins()
        directory = RunDirectory(path.absolute(), writes=_is_first_process(config))
        if directory.writes:
            lock.enter_context(locked(path))
        if (note := check_directory(config, directory)) and directory.writes:
            print(f"note: {note}", file=sys.stderr)
        if done := is_done(config, directory):
            result = directory.result() | {"swept": directory.swept()}
            _catch_up_wandb(config, directory, group)
        else:
            result = _begin(config, directory, typed)
            _attempt(config, directory, result, group, bar)
        if directory.writes:
            line = closing_line(result, directory.path) + (" (done earlier)" if done else "")
            print(line, file=sys.stderr if result["status"] == "failed" else sys.stdout, flush=True)
        if not done:
            _free_finished_jobs()
    return result


def _free_finished_jobs() -> None:
    """Lightning's objects refer to each other, so a finished model lingers until garbage is collected.

    That takes a quarter of a second, so short jobs share one collection, unless they hold a GPU's memory.
    """
    global _collected
    if time.monotonic() - _collected > COLLECT_SECONDS or torch.cuda.is_initialized():
        gc.collect()
        _collected = time.monotonic()


def _begin(config: Config, directory: RunDirectory, typed: dict[str, str] | None) -> dict[str, Any]:
    """Store the config, and return the result to go on from. A finished run is first copied aside."""
    earlier, result = directory.result(), new_result(config, directory, torch.get_num_threads())
    if not directory.writes:
        return result
    if earlier.get("status") == "finished":
        kept = {"steps": earlier["steps"], "metrics": earlier["metrics"], "folder": directory.keep_finished()}
        result["finished_earlier"] = kept
    elif directory.failed_at_once():  # its config may have been another
        for name in set(OUTCOME_FILES) - {RESULT}:
            (directory.path / name).unlink(missing_ok=True)
    if earlier:  # first, or a kill would leave a raised limit beside the status `finished`
        directory.write_result(result)
    directory.write_config(config)
    if typed is not None:
        directory.write_overrides(typed, swept=[key for key in directory.swept() if key in typed])
    return result


def _catch_up_wandb(config: Config, directory: RunDirectory, group: str | None) -> None:
    if directory.writes and config.logger.wandb_mode != "disabled":
        from longlag.training.tracking.tracker import catch_up

        try:
            catch_up(config, directory, group)
        except LonglagError as error:
            print(f"note: the run cannot be sent to wandb. {error}", file=sys.stderr)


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
                    directory.write(TRACEBACK, traceback.format_exc())

    fit = None
    try:
        with noting_errors():
            directory.write_result(result)
            fit = _prepare(config, directory, result, bar)
            fit.run(group)
    finally:
        with noting_errors():
            if fit:
                fit.history.merge_parts()
            if result["status"] == "finished":
                result.pop("finished_earlier", None)
        with noting_errors():
            directory.write_result(result)
        if result["status"] == "interrupted" and directory.writes:
            place = shlex.quote(str(directory.path))
            advice = "" if group else f" To go on, run the same command with hydra.run.dir={place}"
            print(f"{title_of(result)} interrupted at step {result['steps']}.{advice}", file=sys.stderr)
        if fit and fit.tracker:  # last, since it may have to wait for the network
            fit.tracker.finish(result)


def _prepare(config: Config, directory: RunDirectory, result: dict[str, Any], bar: bool) -> "Fit":
    if directory.writes:
        (directory.path / TRACEBACK).unlink(missing_ok=True)
    from longlag.training.fit import Fit

    setup = set_up_from_run(config, directory) if config.init_from else set_up(config)
    task, model = setup.task, setup.model
    record_sources(config, directory, result)
    for note in unused_settings(config, setup) if directory.writes else ():
        print(f"note: {note}", file=sys.stderr)
    directory.write_json(TASK, {"fingerprint": task.fingerprint(), "fitted": task.fitted})
    baselines = baseline_scores(task, config.seed, config.trainer.limit_test_batches)
    result.update(
        hidden_size=model.sizes.hidden_size,
        parameters=model.count_parameters(),
        state_size=model.state_size(task.probe_batch(config.seed).inputs.shape[1]),
        headline=task.headline,
        shortcut=shortcut._asdict() if (shortcut := task.shortcut()) else None,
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
    return {str(plugin.file) for plugin in chosen_plugins(config)}


def _one_line(error: BaseException, config: Config) -> str:
    """The cause, and the line of the cell or the task that it came from."""
    message = " ".join(str(error).split())[:500].rstrip(".!")
    if isinstance(error, LonglagError):
        return f"{message}."
    plugins = _plugin_files(config)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in plugins]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {message}{where}."
