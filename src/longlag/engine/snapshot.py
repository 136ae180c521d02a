"""Everything that a cell's step can read besides its arguments, so that a trace never goes stale."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor, nn

from longlag.cell import Cell

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
# How many plain objects and functions deep the walk goes. Modules and containers are always entered.
_DEPTH = 4


class Snapshot:
    """A walk over a cell's attributes, its classes, and the globals and closures that its code names.

    Cells with equal `key`s compute the same function of their `tensors`, whose values are left out.
    """

    def __init__(self, cell: Cell) -> None:
        self.tensors: list[Tensor] = []
        self.hooked = any(getattr(nn.modules.module, f"_global{name}") for name in _HOOKS)
        self._containers: list[Any] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._facts: list[Any] = []
        self._visit(cell, _DEPTH)
        self.key = (self.hooked, *self._facts)

    def contents(self) -> list[tuple[Any, Any]]:
        """A copy of each mutable container that was met, for `restore`."""
        return [(container, container.copy()) for container in self._containers]

    def _visit(self, value: Any, depth: int) -> None:
        kind, note = type(value), self._facts.append
        if kind in _PLAIN:
            note((kind, value))
            return
        if id(value) in self._seen:
            note(self._seen[id(value)][0])
            return
        self._seen[id(value)] = len(self._seen), value
        if kind is dict:
            self._visit_items(value, depth)
        elif kind is types.FunctionType:
            self._visit_function(value, depth)
        elif isinstance(value, Tensor):
            self.tensors.append(value)
            note((value.shape, value.dtype, value.device, value.requires_grad))
        elif isinstance(value, nn.Module):
            attributes = vars(value)
            self.hooked = self.hooked or any(map(attributes.get, _HOOKS))
            self._visit(kind, depth)
            self._visit_items(attributes, depth, _BOOKKEEPING)
        elif isinstance(value, dict):
            self._visit_items(value, depth)
        elif isinstance(value, list | tuple | set | deque):
            note((kind, len(value)))
            if not isinstance(value, tuple):
                self._containers.append(value)
            for item in value:
                self._visit(item, depth)
        elif isinstance(value, np.ndarray | np.generic):
            note((value.shape, value.dtype, value.tobytes()))
        elif isinstance(value, type):
            note(value)
            for base in _own_classes(value):
                for name, member in vars(base).items():
                    if name[:2] != "__" and name != "_abc_impl":
                        self._visit(member, depth)
        else:
            self._visit_object(value, depth)

    def _visit_items(self, items: dict[Any, Any], depth: int, skip: frozenset[str] = frozenset()) -> None:
        self._containers.append(items)
        facts = self._facts
        for name, item in items.items():
            if name in skip:
                continue
            kind = type(item)
            if kind in _PLAIN:  # as `_visit` would, which runs on every call of a layer
                facts += name, kind, item
            else:
                facts.append(name)
                self._visit(item, depth)
        facts.append(None)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        self._facts.append(function.__code__)
        if not depth:
            return
        for variable in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                self._visit(variable.cell_contents, depth - 1)
        self._visit(function.__defaults__, depth - 1)
        if _is_library(function.__module__):
            return
        names = _names(function.__code__)
        for name in names:
            value = function.__globals__.get(name)
            if isinstance(value, types.ModuleType):
                if not _is_library(value.__name__):
                    self._visit([vars(value).get(member) for member in names], depth - 1)
            elif value is not None:
                self._visit(value, depth - 1)

    def _visit_object(self, value: Any, depth: int) -> None:
        if isinstance(value, types.MethodType):
            self._visit((value.__func__, value.__self__), depth)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__, depth)
        elif isinstance(value, property):
            self._visit(value.fget, depth)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), depth)
        elif depth and not _is_library(type(value).__module__):
            self._visit(type(value), depth - 1)
            self._visit(getattr(value, "__dict__", None), depth - 1)
            self._visit([getattr(value, name, None) for name in getattr(value, "__slots__", ())], depth - 1)
        else:
            self._facts.append(value if isinstance(value, Hashable) else type(value))


def restore(contents: list[tuple[Any, Any]]) -> None:
    """Put back what `Snapshot.contents` copied."""
    for container, copy in contents:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(copy)


@functools.cache
def _is_library(module: str | None) -> bool:
    """Whether a module is one whose globals no user changes to alter a step."""
    return (module or "").partition(".")[0] in ("torch", "numpy", "math", "builtins", "logging", "typing")


@functools.lru_cache(1024)
def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in Cell.__mro__ and not _is_library(base.__module__)]


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const)]
    return (*code.co_names, *nested)
