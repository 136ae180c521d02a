"""Plugins as Hydra's config groups, and a composed config as a checked one."""

import inspect
import re
import shlex
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from longlag.cli.hydra.arguments import quoted
from longlag.cli.hydra.inherit import inherit
from longlag.config import Config
from longlag.config.optimization import SGD, Adam, Decay, RMSprop
from longlag.config.targets import RUN_DIR, replaced
from longlag.errors import LonglagError, unknown
from longlag.options import checked_options
from longlag.registry import Plugin, Registry, blocks, cells, tasks

SECTIONS = (
    *("cell", "cells", "block", "task", "model", "optimizer", "scheduler"),
    *("training", "probe", "trainer", "logger", "loggers", "callbacks"),
)


def store_groups() -> None:
    """Make every plugin a choice of `cell=`, `block=` or `task=`, with its options at their defaults."""
    OmegaConf.register_new_resolver("by_cell", _by_cell, replace=True)
    store = ConfigStore.instance()
    # An open section takes any key without `+`. `resolve` then checks it, and can name the valid ones.
    sections = OmegaConf.create({name: {} for name in SECTIONS})
    for name in SECTIONS:
        OmegaConf.set_struct(sections[name], False)
    store.store("open_sections", sections, package="_global_")
    for registry in (cells, blocks, tasks):
        store.repo.pop(registry.kind, None)
        for name, plugin in registry.all().items():
            if "name" in plugin.options:
                raise LonglagError(f"The {plugin.kind} {name!r} cannot have an option `name`. Rename it.")
            store.store(name, {"name": name, **defaults_of(plugin)}, group=plugin.kind)
    store.store("none", {"name": "none"}, group="block")


def defaults_of(plugin: Plugin[Any]) -> dict[str, Any]:
    """The defaults that YAML can hold. Any other is left to the constructor."""
    return {
        name: list(option.default) if isinstance(option.default, tuple) else option.default
        for name, option in plugin.options.items()
        if _is_plain(option.default)
    }


def resolve(composed: DictConfig, overrides: Sequence[str]) -> Config:
    """The config of one job, with `cells.<name>` merged into `cell` and every name and type checked."""
    values = _plain_values(composed)
    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    if values["init_from"]:
        inherit(values, typed, _defaults_of_choice)
    for kind in ("cell", "block", "task"):
        if "name" not in values.get(kind, {}):
            raise LonglagError(f"No {kind} is chosen. A file in conf/{kind}/ says which with `name: ...`.")
    by_cell = values.pop("cells")
    known = cells.all()
    for name, options in by_cell.items():
        if name not in known:
            raise unknown("cell in cells.<name>:", name, known)
        if not isinstance(options, dict):
            raise LonglagError(f"Write cells.{name}.<option>=<value>; got cells.{name}={options!r}.")
        _checked(known[name], options, partial=True)
    # The specific key wins, unless only the general one was typed on the command line.
    selected: list[Registry[Any]] = [tasks]
    if values["model"].get("layers"):
        _mix_layers(values, by_cell, typed)
    else:
        selected.insert(0, cells)
        name = values["cell"]["name"]
        for option, value in by_cell.get(name, {}).items():
            if f"cell.{option}" not in typed or f"cells.{name}.{option}" in typed:
                values["cell"][option] = value
    if values["block"]["name"] != "none":
        selected.append(blocks)
    elif options := [key for key in values["block"] if key != "name"]:
        raise LonglagError(f"block.{options[0]} needs a block. Add block=prenorm or block=postnorm.")
    for registry in selected:
        options = values[registry.kind]
        name = options.pop("name")
        values[registry.kind] = {
            "name": name,
            **defaults_of(registry[name]),
            **_checked(registry[name], options),
        }
    if values["model"].get("parameter_budget"):
        values["model"]["hidden_size"] = None
    config = Config.parse(values)
    config.check_for_training()
    return config


def _mix_layers(values: dict[str, Any], by_cell: dict[str, Any], typed: set[str]) -> None:
    """Put the cells of `model.layers`, with their checked options, in the place of `cell`."""
    names, count = values["model"]["layers"], values["model"]["num_layers"]
    if not isinstance(names, list) or type(count) is not int or count < 1:
        return  # the config's validation names the wrong value
    if any(key.partition(".")[0] == "cell" for key in typed):
        raise LonglagError("model.layers takes the place of cell=. Give options as cells.<name>.<option>.")
    if count > 1 and count % len(names):
        raise LonglagError(
            f"model.num_layers={count} must be a multiple of the {len(names)} in model.layers."
        )
    values["model"]["num_layers"] = max(count, len(names))
    values["cells"] = {
        name: _checked(cells[name], defaults_of(cells[name]) | by_cell.get(name, {})) for name in names
    }
    values["cell"] = {"name": "+".join(names)}


def _defaults_of_choice(group: str, name: str) -> dict[str, Any]:
    registries: dict[str, Registry[Any]] = {"cell": cells, "block": blocks, "task": tasks}
    return {} if (group, name) == ("block", "none") else defaults_of(registries[group][name])


def _plain_values(composed: DictConfig) -> dict[str, Any]:
    """Dicts and lists with interpolations resolved, and without the callbacks and loggers set to null."""
    values: dict[str, Any] = {}
    try:
        for key in map(str, composed):
            if key == "hydra":
                continue
            node = composed[key]
            if key in SECTIONS and not isinstance(node, dict | DictConfig):  # by_cell gives a plain dict
                raise LonglagError(f"{key} should hold keys, as in {key}.<name>=...; got {node!r}.")
            if key in ("callbacks", "loggers"):
                entries = replaced(OmegaConf.to_container(node), RUN_DIR, f"\\{RUN_DIR}")
                node = OmegaConf.create({k: v for k, v in entries.items() if v is not None}, parent=composed)
            if OmegaConf.is_config(node):
                node = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
            values[key] = node
    except MissingMandatoryValue as error:
        raise LonglagError(f"{error.full_key} has no default. Give it as {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise LonglagError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return values


def explained(error: Exception) -> LonglagError:
    """One of Hydra's errors, as a short message with the valid choices."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(group, name, error.options)
    if found := re.match(r"Could not override '(?!hydra[./])([^'.]+)", str(error)):
        if homes := _full_keys(found[1]):
            return LonglagError(f"Unknown key {found[1]!r}. Did you mean {' or '.join(homes)}?")
        return unknown("key", found[1], [*Config.model_fields, "experiment"])
    if "not in 'BasicLauncherConf'" in str(error.__cause__):
        return LonglagError("hydra.launcher.* needs hydra/launcher=joblib, submitit_slurm or submitit_local.")
    if found := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        return LonglagError(f"{found[1]} has several values. Add -m to sweep them, or write a list as [a,b].")
    if isinstance(error, OverrideParseException):
        key, equals, value = error.override.partition("=")
        as_text = f" If it is text, write {shlex.quote(f'{key}={quoted(value)}')}." if equals else ""
        advice = "Write key=value without spaces, a sweep as a,b or range(3), and a list as [a,b]"
        reason = next((line for line in str(error).splitlines() if "while evaluating" in line), advice)
        return LonglagError(f"Cannot read {error.override!r}. {reason}.{as_text}")
    lines = str(error).partition("Config search path")[0].strip().splitlines()
    cause = [line for line in str(error.__cause__ or "").splitlines()[:1] if line not in str(error)]
    return LonglagError(" ".join(line.strip() for line in lines + cause))


def _full_keys(name: str) -> list[str]:
    """The keys that end in `name`, such as optimizer.lr for lr."""
    sections = {
        **{key: getattr(field.annotation, "model_fields", ()) for key, field in Config.model_fields.items()},
        "optimizer": Adam.model_fields | SGD.model_fields | RMSprop.model_fields,
        "scheduler": Decay.model_fields,
        "cell": [option for plugin in cells.all().values() for option in plugin.options],
        "block": [option for plugin in blocks.all().values() for option in plugin.options],
        "task": [option for plugin in tasks.all().values() for option in plugin.options],
    }
    return [f"{section}.{name}" for section, keys in sections.items() if name in keys]


def _by_cell(values: DictConfig, otherwise: Any, *, _root_: DictConfig) -> Any:
    """`${by_cell:{rnn:100,lstm:36},64}` is the value for the selected cell."""
    return otherwise if _root_.model.layers else values.get(_root_.cell.name, otherwise)


def _checked(plugin: Plugin[Any], options: dict[str, Any], partial: bool = False) -> dict[str, Any]:
    declared = plugin.options
    if partial:
        declared = {
            name: option.replace(default=None) if option.default is inspect.Parameter.empty else option
            for name, option in declared.items()
        }
    defaults = defaults_of(plugin)
    # A default passes as it is, even where its annotation disagrees.
    given = {k: v for k, v in options.items() if k not in defaults or repr(v) != repr(defaults[k])}
    converted = checked_options(f"{plugin.kind} {plugin.name!r}", declared, given)
    return options | {
        name: value
        for name, value in converted.items()
        if isinstance(value, str | int | float) and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool)
