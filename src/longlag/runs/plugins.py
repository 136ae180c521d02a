"""The plugins and classes that a config names, and the rule that none is imported from inside a run."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.code import module_paths
from longlag.runs.format import EARLIER, SWEEP

if TYPE_CHECKING:
    from longlag.registry import Plugin, Registry


def registries() -> dict[str, "Registry[Any]"]:
    from longlag.registry import blocks, cells, tasks  # these import torch

    return {registry.kind: registry for registry in (cells, blocks, tasks)}


def chosen_plugins(config: Config) -> list["Plugin[Any]"]:
    return [registries()[kind][name] for kind, name in config.plugins()]


def model_targets(config: Config) -> list[str]:
    """The classes that the model's options name, as `cell.target` does."""
    values = config.model_dump()
    return [name for key in ("cell", "cells", "block") for name in values_under(values.get(key), "target")]


def values_under(tree: Any, key: str) -> Iterator[str]:
    """Every text that stands under `key`, at any depth."""
    if isinstance(tree, Mapping) and isinstance(tree.get(key), str):
        yield tree[key]
    for branch in tree.values() if isinstance(tree, Mapping) else tree if isinstance(tree, list) else ():
        yield from values_under(branch, key)


def check_no_plugins_inside(run: Path) -> None:
    """Raise if discovering plugins would import a file that came with the run. Call it before that."""
    folder, bundle = Path.cwd().resolve() / "plugins", _bundle(run)
    for file in folder.rglob("*.py"):
        if file.is_relative_to(bundle) or file.resolve().is_relative_to(bundle):
            raise _refusal(run, file)


def check_targets(config: Config, run: Path) -> None:
    """Raise unless the classes that the run's model names can be imported without running the run's files."""
    bundle = _bundle(run)
    for target in model_targets(config):
        parts = target.replace(":", ".").split(".")
        if "__main__" in parts[1:] or parts[0] in sys.stdlib_module_names:  # importing these can act
            raise LonglagError(f"{run} has the target {target!r}, which is no subclass of torch.nn.Module.")
        # A namesake in the working directory puts that on sys.path, even where a library is found first.
        local = [path for path in (Path.cwd() / parts[0], Path.cwd() / f"{parts[0]}.py") if path.exists()]
        if local and Path.cwd().resolve().is_relative_to(bundle):
            raise _refusal(run, local[0])
        for _, path in module_paths(target):
            # A folder around the run, taken as a package, may well have come with it.
            place = path.parent if path.name == "__init__.py" else path
            places = (place.parent.resolve() / place.name, place.resolve())
            overlaps = any(p.is_relative_to(bundle) or bundle.is_relative_to(p) for p in places)
            if overlaps and not _all_imported(target):
                raise _refusal(run, path)


def _all_imported(target: str) -> bool:
    return all(module in sys.modules for module, _ in module_paths(target))


def _bundle(run: Path) -> Path:
    """The run's directory, or that of the run or the sweep which it is a part of."""
    run = run.resolve()
    if run.parent.name == EARLIER:
        run = run.parents[1]
    return run.parent if (run.parent / SWEEP).is_file() else run


def _refusal(run: Path, path: Path) -> LonglagError:
    return LonglagError(
        f"Opening {run} would import {path}, which shares a folder with the run. A run's files are never "
        "executed. If you trust that code, copy it to another directory and open the run from there."
    )
