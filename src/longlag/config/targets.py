"""Classes that a config names by Hydra's `_target_`. Only training imports them; opening a run never does."""

import inspect
from collections.abc import Mapping
from typing import Any

from longlag.discovery import working_directory_on_path
from longlag.errors import LonglagError, unknown

RUN_DIR = "${hydra:runtime.output_dir}"
"""Stays unresolved in a stored config, which then does not depend on where its run lies."""


def check(key: str, section: Any, base: type) -> Any:
    """The subclass of `base`, or the function, that a section names. It must take all the arguments."""
    import hydra.utils  # here, because `longlag report` reads configs and needs no Hydra

    if not isinstance(section, Mapping) or not isinstance(section.get("_target_"), str):
        raise LonglagError(f"{key} needs a _target_, the dotted path of a class; got {section!r}.")
    name = section["_target_"]
    try:
        with working_directory_on_path():
            target = hydra.utils.get_object(name)
    except (ImportError, ValueError) as error:
        raise LonglagError(f"{key}: cannot import {name!r}: {_cause(error)}") from error
    if not (issubclass(target, base) if isinstance(target, type) else callable(target)):
        raise LonglagError(f"{key}: {name} must be a subclass of {base.__module__}.{base.__name__}.")
    parameters = inspect.signature(target).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for argument in section:
            if argument not in parameters and not (argument.startswith("_") and argument.endswith("_")):
                raise unknown(f"argument of {name} in {key}:", argument, parameters)
    return target


def check_callback(key: str, section: Any) -> None:
    """As `check`. Lightning's callbacks that wait for a later epoch would silently never act."""
    from pytorch_lightning import callbacks

    target = check(key, section, callbacks.Callback)
    instead = {
        callbacks.StochasticWeightAveraging: "Use pytorch_lightning.callbacks.WeightAveraging",
        callbacks.GradientAccumulationScheduler: "Set trainer.accumulate_grad_batches",
    }
    for kind, way_out in instead.items():
        if isinstance(target, type) and issubclass(target, kind):
            raise LonglagError(
                f"{key}: {kind.__name__} counts epochs, and Lightning sees one endless epoch. "
                f"{way_out} instead."
            )


def instantiate(key: str, section: Mapping[str, Any], *arguments: Any) -> Any:
    """The object that a section describes. `arguments` come first in the call, so `_partial_` is implied."""
    import hydra.utils

    try:
        with working_directory_on_path():
            return hydra.utils.instantiate(dict(section), _convert_="all", _partial_=True)(*arguments)
    except Exception as error:
        raise LonglagError(f"{key}: cannot build {section['_target_']}: {_cause(error)}") from error


def replaced(value: Any, old: str, new: str) -> Any:
    """A copy of nested dicts and lists, with `old` replaced in every string."""
    if isinstance(value, dict):
        return {key: replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _cause(error: BaseException) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {' '.join(str(cause).split())}"
