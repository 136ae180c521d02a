"""Cells, blocks and tasks by name."""

import hashlib
import inspect
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from longlag.cell import Cell
from longlag.discovery import discover
from longlag.errors import LonglagError, unknown
from longlag.models.block import Block
from longlag.models.mixer import Mixer
from longlag.options import checked_options, declared_options
from longlag.task import Task

T = TypeVar("T")
Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Plugin(Generic[T]):
    """A registered class. `file` and `source_hash` are None for one typed into an interpreter."""

    kind: str
    name: str
    cls: type[T]
    options: dict[str, inspect.Parameter]
    file: Path | None
    source_hash: str | None

    def build(self, *sizes: int, **options: Any) -> T:
        """An instance, after checking the names and types of `options`."""
        return self.cls(*sizes, **checked_options(f"{self.kind} {self.name!r}", self.options, options))


class Registry(Generic[T]):
    """The plugins of one kind, whose constructors take `sizes` leading arguments that are not options."""

    def __init__(self, kind: str, bases: tuple[type, ...], sizes: int) -> None:
        self.kind = kind
        self._bases = bases
        self._sizes = sizes
        self._stock: dict[str, Plugin[T]] = {}
        self._plugins: dict[str, Plugin[T]] = {}

    def register(self, name: str) -> Callable[[Class], Class]:
        """A class decorator that makes the class selectable as `name`."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
            raise LonglagError(
                f'Write @register_{self.kind}("name"), with letters, digits, "_" and "-"; got {name!r}.'
            )

        def decorate(cls: Class) -> Class:
            self._add(name, cls)
            return cls

        return decorate

    def all(self) -> dict[str, Plugin[T]]:
        """Every plugin by name: the stock ones, installed ones and those in `./plugins/`.

        A user's plugin takes the place of a stock one of its name, so that a new stock name breaks nothing.
        """
        discover(f"longlag.plugins.{self.kind}s")
        return dict(sorted((self._stock | self._plugins).items()))

    def __getitem__(self, name: str) -> Plugin[T]:
        plugins = self.all()
        if name not in plugins:
            raise unknown(self.kind, name, plugins)
        return plugins[name]

    def _add(self, name: str, cls: Any) -> None:
        file = _file_of(cls)
        where = f"{cls.__name__} in {file or cls.__module__}"
        if not issubclass(cls, self._bases):
            raise LonglagError(f"{where} must be a subclass of longlag.{self._bases[0].__name__}.")
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
            raise LonglagError(f"{where} must define {missing}.")
        # The same definition run again, as in a notebook, replaces the first.
        plugins = self._stock if cls.__module__.startswith("longlag.plugins.") else self._plugins
        first = plugins.get(name)
        if first and (first.file, first.cls.__qualname__) != (file, cls.__qualname__):
            raise LonglagError(
                f"Two {self.kind}s are named {name!r}: {first.cls.__name__} in "
                f"{first.file or first.cls.__module__} and {where}. Rename one."
            )
        digest = hashlib.sha256(file.read_bytes()).hexdigest() if file else None
        plugins[name] = Plugin(self.kind, name, cls, declared_options(cls, self._sizes), file, digest)
        if name in self._stock and name in self._plugins:
            source = self._plugins[name].file or "this program"
            logging.getLogger(__name__).warning(
                f"The {self.kind} {name!r} from {source} hides the stock one."
            )


def _file_of(cls: type) -> Path | None:
    try:
        file = Path(inspect.getfile(cls)).resolve()
    except (OSError, TypeError):
        return None
    return file if file.is_file() else None


cells: Registry[Cell | Mixer] = Registry("cell", (Cell, Mixer), sizes=2)
blocks: Registry[Block] = Registry("block", (Block,), sizes=1)
tasks: Registry[Task] = Registry("task", (Task,), sizes=0)
register_cell = cells.register
register_block = blocks.register
register_task = tasks.register


def make_cell(name: str, /, input_size: int, hidden_size: int, **options: Any) -> Cell:
    """A new cell of a registered kind."""
    cell = cells[name].build(input_size, hidden_size, **options)
    if isinstance(cell, Mixer):
        raise LonglagError(f"{name!r} takes whole sequences and has no step. Use it in a run: cell={name}.")
    return cell


def make_task(name: str, /, **options: Any) -> Task:
    """A new task of a registered kind."""
    return tasks[name].build(**options)
