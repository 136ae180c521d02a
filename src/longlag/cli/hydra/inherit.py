"""With `init_from`, the keys that describe the weights default to those of the other run."""

from collections.abc import Callable, Collection
from importlib import resources
from typing import Any

import yaml

from longlag.runs.directory import RunDirectory
from longlag.runs.plugins import check_targets
from longlag.training.init_from import source_of

GROUPS = ("cell", "task", "block")


def inherit(values: dict[str, Any], typed: Collection[str], defaults_of: Callable[[str, str], Any]) -> None:
    """Fill the other run's cell, block, task and model into `values`, wherever the user has set nothing.

    `typed` has the keys on the command line, and `defaults_of(group, name)` gives a choice's defaults.
    """
    path = source_of(str(values["init_from"]))[0]
    source = RunDirectory(path).config()
    if source is None or "experiment" in typed:
        return  # a missing run is reported when its weights are needed, and a resumed run does not need them
    check_targets(source, path)  # they are about to pass for the user's own
    theirs = source.model_dump()
    stock = yaml.safe_load(resources.files("longlag.conf").joinpath("config.yaml").read_text("utf-8"))
    for section in (*GROUPS, "model"):
        name = values[section].get("name")
        defaults = {"name": name, **defaults_of(section, name)} if section in GROUPS else stock[section]
        own = {
            key: value
            for key, value in values[section].items()
            if f"{section}.{key}" in typed or value != defaults.get(key, ...)
        }
        if section not in GROUPS:
            # A width that the user gives must not lose to the other run's parameter budget.
            budget = {"parameter_budget": None} if "hidden_size" in own else {}
            values[section] = theirs[section] | budget | own
        elif name == theirs[section]["name"] or (
            section not in typed and {section: name} in stock["defaults"]
        ):
            values[section] = theirs[section] | own
    for name, options in theirs["cells"].items():
        values["cells"][name] = options | values["cells"].get(name, {})
