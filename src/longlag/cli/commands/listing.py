"""`longlag list`: the cells, blocks, tasks and experiments that can be chosen."""

import argparse
import inspect
import textwrap
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from longlag.errors import unknown
from longlag.registry import Registry, blocks, cells, tasks

KINDS = ("cells", "blocks", "tasks", "experiments")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("longlag list", description="Show what can be chosen, with its options.")
    parser.add_argument("kind", nargs="?", help=f"only one of {', '.join(KINDS)}")
    kind = parser.parse_args(argv).kind
    listings = {
        "cells": _plugins(cells),
        "blocks": _plugins(blocks),
        "tasks": _plugins(tasks),
        "experiments": _experiments(),
    }
    if kind and kind not in KINDS:
        raise unknown("kind", kind, KINDS)
    for shown in [kind] if kind else KINDS:
        entries = dict(listings[shown])
        width = max(map(len, entries)) + 4
        print(f"{shown.capitalize()}: {shown[:-1]}=NAME")
        for name, paragraphs in entries.items():
            lines = [line for text in paragraphs for line in textwrap.wrap(text, 110 - width)]
            print(f"  {name}".ljust(width) + f"\n{' ' * width}".join(lines))
        print()
    return 0


def _plugins(registry: Registry[Any]) -> Iterator[tuple[str, list[str]]]:
    for name, plugin in registry.all().items():
        summary = inspect.cleandoc(plugin.cls.__doc__ or "").partition("\n\n")[0]
        options = " ".join(f"{key}={_as_typed(option.default)}" for key, option in plugin.options.items())
        outside = [] if plugin.cls.__module__.startswith("longlag.") else [f"from {plugin.file}"]
        yield name, [summary, options, *outside]


def _as_typed(default: Any) -> str:
    if default is inspect.Parameter.empty:
        return "(required)"
    return {"None": "null", "True": "true", "False": "false"}.get(str(default), str(default))


def _experiments() -> Iterator[tuple[str, list[str]]]:
    """Each file's first comment says what it is."""
    stock = Path(str(resources.files("longlag.conf")))
    for folder in (stock, Path("conf")):
        for file in sorted(folder.glob("experiment/*.yaml")):
            lines = file.read_text(encoding="utf-8").splitlines()
            yield (
                file.stem,
                [line[1:].strip() for line in lines if line[:1] == "#" and "@package" not in line][:1],
            )
