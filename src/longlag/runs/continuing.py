"""Whether a config may start a run in a directory, or go on with the run that is there."""

import math

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs import format
from longlag.runs.comparison import changes, limits_of, settings_of
from longlag.runs.directory import RunDirectory
from longlag.runs.plugins import registries
from longlag.runs.sources import check_unedited


def check_directory(config: Config, directory: RunDirectory) -> str | None:
    """Raise unless the directory is free, or holds a run of the same config, code and data.

    Returns a note if the code has been edited and the user allows that.
    """
    stored, path = directory.config(), directory.path
    if stored is None:
        _check_free(directory)
    if stored is None or directory.failed_at_once():
        return None
    if changed := changes(settings_of(stored), settings_of(config)):
        raise LonglagError(
            f"{path} holds a run with another config: {'; '.join(changed)}. Choose another directory, with "
            "init_from to start from these weights. Only trainer.max_steps and max_epochs may change."
        )
    if reason := why_not_these_limits(stored, config, directory):
        raise LonglagError(reason)
    if not directory.checkpoint("last").exists() and directory.result().get("status") not in format.ENDED:
        return None  # it will train from the start
    note = check_unedited(config, directory)
    check_same_data(config, directory)
    return note


def is_done(config: Config, directory: RunDirectory) -> bool:
    """Whether a directory that has passed `check_directory` needs no training."""
    stored = directory.config()
    ended = directory.result().get("status") in format.ENDED
    return ended and stored is not None and limits_of(stored) == limits_of(config)


def check_same_data(config: Config, directory: RunDirectory) -> None:
    stored = directory.read_json(format.TASK).get("fingerprint")
    if stored and registries()["task"][config.task.name].build(**config.task.options).fingerprint() != stored:
        raise LonglagError(
            f"The data of task {config.task.name!r} has changed since the run in {directory.path} began. "
            "Restore it, or train in another directory."
        )


def why_not_these_limits(stored: Config, config: Config, directory: RunDirectory) -> str | None:
    """A run takes any limit that it has not passed, unless its schedule has been laid out for the old one."""
    changed = "; ".join(changes(limits_of(stored), limits_of(config)))
    if not changed or not (steps := _steps_kept(directory)):
        return None
    start = f"{directory.path} holds a run with another config: {changed}."
    if config.schedule_depends_on_length:
        return (
            f"{start} Its learning rate schedule depends on its length. Start a new run from these weights "
            f"with init_from={directory.path}. A run that has scheduler.steps from the start can be extended."
        )
    result, epochs, old_epochs = directory.result(), config.trainer.max_epochs, stored.trainer.max_epochs
    too_low = 0 <= config.trainer.max_steps < steps
    if epochs and epochs < (old_epochs or math.inf):
        too_low |= math.ceil(epochs * (result.get("steps_per_epoch") or 0)) < steps
    if not too_low:
        return None
    advice = f"It has trained {steps} steps, so no limit can be lower. trainer.max_steps={steps} ends it."
    if earlier := result.get("finished_earlier"):
        advice += (
            f" As it finished at step {earlier['steps']}, it is in {directory.path / earlier['folder']}."
        )
    return f"{start} {advice}"


def _steps_kept(directory: RunDirectory) -> int:
    """After a failure or a kill, result.json can be ahead of the checkpoint or behind it."""
    result, checkpoint = directory.result(), directory.checkpoint("last")
    if result.get("status") in format.ENDED:
        return result["steps"]
    return format.read_checkpoint(checkpoint)["global_step"] if checkpoint.exists() else 0


def _check_free(directory: RunDirectory) -> None:
    path = directory.path
    if (path / format.SWEEP).exists():
        raise LonglagError(f"{path} holds a sweep. Add -m to continue it, or choose another directory.")
    found = [name for name in (*format.OUTCOME_FILES, format.OVERRIDES) if (path / name).exists()]
    if found and directory.writes:
        raise LonglagError(
            f"{path} has no config.yaml, and a run would overwrite its {', '.join(found)}. "
            "Choose another directory."
        )
