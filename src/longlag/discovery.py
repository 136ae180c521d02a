"""Finds plugin files and imports them. Importing a plugin registers it."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from longlag.errors import LonglagError

ENTRY_POINT = "longlag.plugins"


def discover(stock_package: str) -> None:
    """Import one package of stock plugins, every installed entry point, and `./plugins/`."""
    _import_stock(stock_package)
    _import_entry_points()
    folder = Path.cwd() / "plugins"
    for path in sorted(folder.rglob("*.py")):
        if not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts):
            import_file(path)


def import_file(path: Path) -> None:
    """Import a plugin file, once. A copy of a stock file, as in a checkout of longlag, is left out."""
    path = path.resolve()
    name = f"longlag_plugin_{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name in sys.modules:
        return
    if not path.is_file():
        raise LonglagError(f"Plugin file {path} does not exist.")
    stock = Path(importlib.import_module("longlag.plugins").__path__[0], path.parent.name, path.name)
    if stock.is_file() and stock.read_bytes() == path.read_bytes():
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise LonglagError(f"Plugin file {path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with working_directory_on_path():
            _guarded(str(path), partial(spec.loader.exec_module, module))
    except LonglagError:
        del sys.modules[name]
        raise


@contextmanager
def working_directory_on_path() -> Iterator[None]:
    """A console script does not have it there. It comes last, so that no user's file hides a library."""
    folder = str(Path.cwd())
    absent = folder not in sys.path
    if absent:
        sys.path.append(folder)
    try:
        yield
    finally:
        if absent and folder in sys.path:
            sys.path.remove(folder)


@cache
def _import_stock(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


@cache
def _import_entry_points() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT):
        _guarded(entry.value, entry.load)


def _guarded(source: str, load: Callable[[], object]) -> None:
    try:
        load()
    except (Exception, SystemExit) as error:
        if isinstance(error, LonglagError) and source in str(error):
            raise
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == source]
        where = f" at line {lines[-1]}" if lines else ""
        kind = "" if isinstance(error, LonglagError) else f"{type(error).__name__}: "
        raise LonglagError(f"Plugin {source} failed to import{where}: {kind}{error}") from error
