"""Whether two configs describe the same run."""

import inspect
from typing import Any

from longlag.config import Config
from longlag.runs.plugins import registries

LIMITS = ("trainer.max_steps", "trainer.max_epochs")
DISPLAY = ("logger.", "loggers.", "trainer.enable_progress_bar", "trainer.enable_model_summary")
"""The keys that say where a run is shown, and have no bearing on its results."""
CHOICES = ("cell.", "block.", "task.", "optimizer.", "scheduler.")

Flat = dict[str, Any]


def settings_of(config: Config) -> Flat:
    """The keys that decide the results, without the limits.

    An option that is absent stands at its default: the plugin may have gained it after the run was stored.
    """
    values = {key: value for key, value in config.flat().items() if not key.startswith((*DISPLAY, *LIMITS))}
    known = {kind: registry.all() for kind, registry in registries().items()}
    sections = [(kind, kind, values.get(f"{kind}.name")) for kind in known]
    sections += [(f"cells.{name}", "cell", name) for name in getattr(config, "cells", ())]
    for section, kind, name in sections:
        for option, parameter in known[kind][name].options.items() if name in known[kind] else ():
            default = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
            if default is not inspect.Parameter.empty and isinstance(default, str | int | float | list):
                values.setdefault(f"{section}.{option}", default)
    return {key: value for key, value in values.items() if value is not None}


def limits_of(config: Config) -> Flat:
    return dict(zip(LIMITS, (config.trainer.max_steps, config.trainer.max_epochs), strict=True))


def changes(old: Flat, new: Flat) -> list[str]:
    """A phrase for each key that differs. Another cell, task or optimizer counts as one change."""
    chosen = tuple(choice for choice in CHOICES if old.get(f"{choice}name") != new.get(f"{choice}name"))
    return [
        f"{key} is {old.get(key)!r} there and {new.get(key)!r} now"
        for key in old | new
        if old.get(key) != new.get(key) and ((key in old and key in new) or not key.startswith(chosen))
    ]
