"""The code that a run was trained with: its record in result.json, its copies, and edits to it since.

An entry of the record has the `step` from which it holds, longlag's version, and for each of `PARTS` the
hashes of its files by name.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import metadata, resources
from pathlib import Path

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.runs.code import SourceFile, imported_content, source_files, users_modules
from longlag.runs.directory import RunDirectory
from longlag.runs.format import ENDED, SOURCE, Values
from longlag.runs.plugins import chosen_plugins, model_targets, registries, values_under

PARTS = ("cell", "task", "training")
"""`cell` is the whole model. `training` is what `_target_` names: optimizers, callbacks and the like."""
ALLOW_EDITED = "LONGLAG_ALLOW_EDITED"
"""`--allow-edited` sets this variable, which the workers of a launcher inherit."""
_STOCK = "longlag.plugins"

Files = dict[str, dict[str, str]]


def current_sources(config: Config) -> dict[str, dict[str, SourceFile]]:
    """For each part, the files that a run of `config` uses, by name."""
    roots: dict[str, list[tuple[str, Path]]] = {part: [] for part in PARTS}
    for plugin in chosen_plugins(config):
        if plugin.file:
            roots["task" if plugin.kind == "task" else "cell"].append((plugin.cls.__module__, plugin.file))
        for base in plugin.cls.__mro__[1:]:  # it may come from the registry, and so from no import
            roots["task" if plugin.kind == "task" else "cell"] += users_modules(base.__module__)[-1:]
    targets = {"cell": model_targets(config), "training": values_under(config.model_dump(), "_target_")}
    for part, names in targets.items():
        roots[part] += [module for name in names for module in users_modules(name)]
    return {part: {_name(file): file for file in source_files(roots[part])} for part in PARTS}


def remember_imported_plugins() -> None:
    """Read the plugins' files now. By the time that a later job uses one, it may have been edited."""
    for registry in registries().values():
        for plugin in registry.all().values():
            if plugin.file and plugin.file.is_file():
                imported_content(plugin.cls.__module__, plugin.file)
                if not plugin.cls.__module__.startswith(_STOCK):
                    source_files([(plugin.cls.__module__, plugin.file)])


def record_sources(config: Config, directory: RunDirectory, result: Values) -> None:
    """Add the present code to the result's record, and copy the user's files into the run."""
    sources = current_sources(config)
    entries = recorded(result) if directory.checkpoint("last").exists() else []
    entry: Values = {"step": result["steps"] if entries else 0, "longlag": _version()}
    entry |= {part: _hashes(sources[part]) for part in PARTS}
    if not entries or any(_changed(entries[-1].get(part, {}), entry[part]) for part in PARTS):
        entries.append(entry)
    result["sources"] = entries
    for key, part in (("source_hash", "cell"), ("task_source_hash", "task")):
        result[key] = next((hashes["sha256"] for hashes in entry[part].values()), None)
    for part in PARTS:
        for name, file in sources[part].items():
            # As .txt, a copy is never imported, wherever the run is put.
            copy = f"{SOURCE}/{file.path.stem}.{entry[part][name]['sha256'][:12]}.py.txt"
            if not _is_released(name, file) and not (directory.path / copy).exists():
                directory.write(copy, file.content)


def recorded(result: Values) -> list[Values]:
    """The record's entries, oldest first. Version 0.1.0 kept one hash for the cell and one for the task."""
    if "sources" in result:
        first, *later = result["sources"]  # an attempt that trained no step has left nothing behind
        return [first, *(e for e in later if e["step"] < result["steps"] or result["status"] in ENDED)]
    hashes = {"cell": result.get("source_hash"), "task": result.get("task_source_hash")}
    known = {part: {"": {"sha256": digest}} for part, digest in hashes.items() if digest}
    return [{"step": 0, "longlag": None, **known}] if known else []


def check_unedited(
    config: Config, directory: RunDirectory, parts: Collection[str] = PARTS, allow: bool = False
) -> str | None:
    """Raise if the code has been edited since the run last trained. If that is allowed, return a note."""
    entries = recorded(directory.result())
    if not entries:
        return None
    last, sources = entries[-1], current_sources(config)
    edited = [name for part in parts if part in last for name in _edited(last, part, sources[part])]
    if not edited:
        return None
    what = f"{', '.join(dict.fromkeys(edited))} changed since {directory.path} was trained"
    if allow or os.environ.get(ALLOW_EDITED):
        return f"{what}."
    copies = f" (see {directory.path / SOURCE})" if (directory.path / SOURCE).is_dir() else ""
    raise LonglagError(
        f"{what}. Restore the earlier code{copies}, or train in another directory. To use the new code with "
        "the old weights, add --allow-edited, or allow_edited=True in Python."
    )


def versions_of(results: Sequence[Values]) -> list[dict[str, str | None]]:
    """For each result, a label for the code of each part. Runs with equal labels ran the same code."""
    records = [recorded(result) for result in results]
    files = [hashes for record in records for e in record for p in PARTS for hashes in e.get(p, {}).values()]
    code_of = {hashes["sha256"]: hashes["code"] for hashes in files if "code" in hashes}

    def label(files: Files) -> str:
        codes = sorted(code_of.get(hashes["sha256"], hashes["sha256"]) for hashes in files.values())
        return hashlib.sha256(" ".join(codes).encode()).hexdigest()[:12]

    return [
        {
            part: "+".join(dict.fromkeys(label(entry[part]) for entry in record if entry.get(part))) or None
            for part in PARTS
        }
        for record in records
    ]


def _edited(entry: Values, part: str, sources: Mapping[str, SourceFile]) -> Iterable[str]:
    """The files that differ from the entry's, less the stock ones that an upgrade of longlag has changed."""
    old, new = entry[part], _hashes(sources)
    if entry["longlag"] is None:  # only the plugin's own file is known
        name = next(iter(new), "")
        if old[""]["sha256"] in _released_stock() and name.startswith(_STOCK):
            return []
        return _changed(old, {name: new[name]} if new else {})[:1]
    upgraded = entry["longlag"] != _version()
    return [name for name in _changed(old, new) if not (upgraded and name.startswith(_STOCK))]


def _changed(old: Files, new: Files) -> list[str]:
    """The names of the files whose content only one side has. Moving a file changes nothing."""

    def missing(files: Files, others: Files) -> Iterator[str]:
        known = {digest for hashes in others.values() for digest in hashes.values()}
        return (name for name, hashes in files.items() if not known & set(hashes.values()))

    return list(dict.fromkeys([*missing(new, old), *missing(old, new)]))


def _hashes(sources: Mapping[str, SourceFile]) -> Files:
    return {name: file.hashes() for name, file in sources.items()}


def _name(file: SourceFile) -> str:
    """Never an absolute path, which would tell whoever gets the run about this machine."""
    if file.module.startswith(_STOCK):
        return file.module
    here = Path.cwd().resolve()
    if file.path.is_relative_to(here):
        return file.path.relative_to(here).as_posix()
    return f"{file.path.parent.name}/{file.path.name}"


def _is_released(name: str, file: SourceFile) -> bool:
    """Whether it is a stock file of an installed longlag. In a checkout those are the user's to edit."""
    return name.startswith(_STOCK) and file.path.is_relative_to(Path(__file__).resolve().parents[1])


@cache
def _released_stock() -> set[str]:
    lines = resources.files("longlag.runs").joinpath("stock_0.1.0.txt").read_text().splitlines()
    return {line.split()[0] for line in lines[1:]}


@cache
def _version() -> str:
    return metadata.version("longlag")
