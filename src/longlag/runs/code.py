"""Finds the user's Python files behind a plugin or a dotted name, without importing any of them."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

_PACKAGE = Path(__file__).resolve().parents[1]
_ALWAYS_LIBRARIES = {"torch", "numpy"}  # also where they are built from source
MOST_FILES = 100
"""Imports are followed breadth first up to here, since they may lead into a checkout of a large library."""
_as_imported: WeakKeyDictionary[ModuleType, tuple[Any, bytes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class SourceFile:
    """A module's file, as this process has imported it or would import it."""

    module: str
    path: Path
    content: bytes

    def hashes(self) -> dict[str, str]:
        """`sha256` is of the bytes. `code` leaves out comments, docstrings and layout."""
        return {"sha256": hashlib.sha256(self.content).hexdigest(), "code": _parsed(self.content)[0]}


def module_paths(name: str) -> list[tuple[str, Path]]:
    """The modules that importing a dotted name would load, each with its file or its folder.

    As for `cell.target` and `_target_`, the working directory is searched last.
    """
    found: list[tuple[str, Path]] = []
    module, folders = "", None
    for part in name.replace(":", ".").split("."):
        if not part.isidentifier() or folders == []:
            break
        module = f"{module}.{part}".lstrip(".")
        if module in sys.modules:
            spec = getattr(sys.modules[module], "__spec__", None)
        elif folders is None:
            spec = find_spec(part) or PathFinder.find_spec(part, [str(Path.cwd())])
        else:
            spec = PathFinder.find_spec(part, folders)
        if spec is None:
            break
        if folders is None or module in sys.modules or spec.has_location:
            folders = list(spec.submodule_search_locations or [])
        else:  # a package without an __init__.py would look for itself on sys.path
            folders = [f"{folder}/{part}" for folder in folders if Path(folder, part).is_dir()]
        found += [(module, Path(place)) for place in ([spec.origin] if spec.has_location else folders)]
    return found


def source_files(modules: Iterable[tuple[str, Path]]) -> list[SourceFile]:
    """The files of these modules, and those of the user's modules that they import in turn."""
    files: dict[Path, SourceFile] = {}
    waiting = list(modules)
    while waiting and len(files) < MOST_FILES:
        module, path = waiting.pop(0)
        if (path := path.resolve()) not in files and path.suffix == ".py" and path.is_file():
            files[path] = file = SourceFile(module, path, imported_content(module, path))
            waiting += [found for name in _imported_names(file) for found in users_modules(name)]
    return list(files.values())


def users_modules(name: str) -> list[tuple[str, Path]]:
    """Those of `module_paths` that are not part of Python, of an installed library or of longlag's core."""
    if name.partition(".")[0] in sys.stdlib_module_names | _ALWAYS_LIBRARIES:
        return []
    return [(module, path) for module, path in module_paths(name) if not _is_installed(module, path)]


def _is_installed(module: str, path: Path) -> bool:
    """An installer leaves its *.dist-info beside a package, whatever the folder is called."""
    if path.resolve().is_relative_to(_PACKAGE):
        return True
    depth = module.count(".") + (path.name == "__init__.py")
    root = path.parents[min(depth, len(path.parents) - 1)]
    return root != Path.cwd() and _holds_distributions(root)


@lru_cache
def _holds_distributions(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def imported_content(name: str, path: Path) -> bytes:
    """A file that is edited while a sweep runs does not change the module that the sweep has imported."""
    module = sys.modules.get(name)
    if module is None:
        return path.read_bytes()
    if module not in _as_imported or _as_imported[module][0] is not module.__spec__:  # a reload has a new one
        _as_imported[module] = module.__spec__, path.read_bytes()
    return _as_imported[module][1]


def _imported_names(file: SourceFile) -> Iterator[str]:
    package = file.module.split(".")[: None if file.path.name == "__init__.py" else -1]
    for level, name in _parsed(file.content)[1]:
        yield ".".join([*package[: len(package) + 1 - level], name]) if level else name


@lru_cache(256)
def _parsed(content: bytes) -> tuple[str, list[tuple[int, str]]]:
    """The hash of the code, and each name that it imports with the number of its leading dots."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError, RecursionError):  # importing the file will say what is wrong with it
        return hashlib.sha256(content).hexdigest(), []
    imports: list[tuple[int, str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    with suppress(RecursionError):  # a very long expression
        content = ast.unparse(tree).encode()
    return hashlib.sha256(content).hexdigest(), imports
