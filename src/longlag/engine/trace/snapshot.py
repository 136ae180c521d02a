"""Everything that a cell's step can read besides its arguments, so that a trace never goes stale."""

import array
import contextlib
import copy
import copyreg
import functools
import itertools
import logging
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from longlag.engine.graph import Unsupported
from longlag.engine.trace.reads import Reads, impure, is_library, names_in

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_SEQUENCES = frozenset({list, tuple, set, frozenset, deque})
_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hook" in name)
_CALL_HOOKS = [name for name in _HOOK_TABLES if "ward" in name and "hooks" in name]
_GLOBAL_HOOKS = [
    name
    for name in vars(nn.modules.module)
    if name.startswith("_global") and "ward" in name and "hooks" in name
]
# How many facts are worth comparing, at every call, about an attribute that no code names.
_UNNAMED_FACTS = 1000


_BY_IDENTITY = logging.Logger | np.dtype | types.GetSetDescriptorType | types.ClassMethodDescriptorType


class _Unseen(Exception):
    """A value whose state cannot be compared with what it was."""


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Snapshot:
    """A walk over a cell's attributes and classes, and over the globals that its step has read.

    While the `facts` stay equal, the cell computes the same function of its `tensors`, whose values are left
    out. An object is seen as pickle sees it. With `undoable`, `restore` puts back what has changed since.
    """

    def __init__(self, root: Any, reads: Reads, undoable: bool = False) -> None:
        self._reads, self._undoable = reads, undoable
        # A walk that learns a name, or an attribute to ignore, starts again.
        count = -1
        while count < (count := len(reads.ignored) + len(reads.names)):
            self.tensors: list[Tensor] = []
            self.facts: list[Any] = []
            # Hooks that cannot be found, under a torch that has renamed them, count as present.
            self.hooked = not (_CALL_HOOKS and _GLOBAL_HOOKS)
            self.hooked |= any(map(vars(nn.modules.module).get, _GLOBAL_HOOKS))
            self._undo: list[Callable[[], Any]] = []
            self._seen: dict[int, tuple[int, object]] = {}
            self._limit = sys.maxsize
            try:
                self._visit(root)
                for namespace, names in reads.namespaces.values():
                    self._visit_globals(namespace, names)
                for name in reads.modules:
                    self._visit(sys.modules.get(name))
            except (_Unseen, RecursionError) as error:
                what = error if isinstance(error, _Unseen) else "a value that is nested too deeply"
                raise Unsupported(f"it can read {what}, which may change unseen") from None
        self.facts.append(self.hooked)

    def same_as(self, other: "Snapshot") -> bool:
        return self.facts == other.facts and all(map(operator.is_, self.tensors, other.tensors))

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _visit(self, value: Any) -> None:
        kind, facts = type(value), self.facts
        if kind in _PLAIN:
            facts += kind, value or repr(value)  # 0.0 equals -0.0
            return
        if id(value) in self._seen:
            facts.append(self._seen[id(value)][0])
            return
        if len(facts) > self._limit:
            raise _Unseen("a large object")
        self._seen[id(value)] = len(self._seen), value
        facts.append(kind)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            facts += value.shape, value.dtype, value.device, value.requires_grad
            if vars(value):
                self._visit_attributes(value)
        elif kind is dict:
            self._keep(value)
            self._visit_items(value.items())
        elif isinstance(value, nn.Module):
            self.hooked = self.hooked or any(map(vars(value).get, _CALL_HOOKS))
            if _own_classes(cast(type, kind)):
                self._visit(kind)
            self._visit_attributes(value, _HOOK_TABLES)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind in _SEQUENCES:
            self._keep(value)
            self._visit_all(value)
        elif isinstance(value, type):
            facts.append(value)
            for base in _own_classes(value):
                self._visit_members(base)
        else:
            self._visit_object(value)

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self._visit(value)
        self.facts.append(None)

    def _visit_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        for key, item in items:
            if type(key) is str:
                self.facts.append(key)
            else:
                self._visit(key)
            self._visit(item)
        self.facts.append(None)

    def _visit_attributes(self, owner: Any, skip: frozenset[str] = frozenset()) -> None:
        self._keep(vars(owner))
        facts = self.facts
        attributes = vars(owner)
        for name in itertools.filterfalse(skip.__contains__, attributes):
            value = attributes[name]
            kind = type(value)
            if kind in _PLAIN:  # as `_visit` would; this runs at every call of a layer
                facts += name, kind, (value or repr(value)) if kind is float else value
            elif (kind is dict or kind is set) and not value and not self._undoable:
                facts += name, kind
            else:
                self._visit_attribute(type(owner), name, value)
        facts.append(None)

    def _visit_attribute(self, owner: type, name: str, value: Any) -> None:
        reads, limit = self._reads, self._limit
        self.facts.append(name)
        if name in ("_parameters", "_buffers", "_modules") or reads.may_read(name):
            self._visit(value)
        elif (owner, name) not in reads.ignored:
            self._limit = min(limit, len(self.facts) + _UNNAMED_FACTS)
            try:
                self._visit(value)
            except (_Unseen, RecursionError):
                reads.ignored.add((owner, name))
            self._limit = limit

    def _visit_members(self, cls: type) -> None:
        members = vars(cls)
        if self._undoable:
            self._undo.append(functools.partial(_restore_members, cls, dict(members)))
        for name, member in members.items():
            special = name[:2] == "__" or name == "_abc_impl"
            if not special or (type(member) is types.FunctionType and name != "__init__"):
                self._visit_attribute(cls, name, member)

    def _visit_function(self, function: types.FunctionType) -> None:
        self.facts.append(function.__code__)
        if self._undoable and not is_library(function.__module__):
            self._reads.names.update(names_in(function.__code__))
        for variable in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                value = variable.cell_contents
                if self._undoable:
                    self._undo.append(functools.partial(setattr, variable, "cell_contents", value))
                self._visit(value)
        for extra in (function.__defaults__, function.__kwdefaults__, vars(function) or None):
            if extra is not None:
                self._visit(extra)

    def _visit_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        read = {name: namespace[name] for name in names if name in namespace and name[:2] != "__"}
        if self._undoable:
            self._undo.append(functools.partial(namespace.update, read))
        self._visit_items(read.items())

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            self.facts.append(value)
            if not is_library(value.__name__):
                self._visit_globals(vars(value), self._reads.members(value))
        elif isinstance(value, types.MethodType):
            self._visit_all((value.__func__, value.__self__))
        elif isinstance(value, types.BuiltinFunctionType):
            if name := impure(value):
                raise _Unseen(f"{name}, which draws random numbers" if "random" in name else name)
            self._visit_all((value.__qualname__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__)
        elif isinstance(value, property):
            self._visit(value.fget)
        elif isinstance(value, weakref.ref):
            self._visit(value())
        elif isinstance(value, types.MappingProxyType):
            self._visit_items(value.items())
        elif isinstance(value, _BY_IDENTITY) or _is_operator(value):
            self.facts.append(value)
        elif isinstance(value, Iterator):
            raise _Unseen(f"an iterator, {type(value).__name__}")
        else:
            self._visit_pickled(value)

    def _visit_pickled(self, value: Any) -> None:
        kind = type(value)
        try:
            reduced = (
                copyreg.dispatch_table[kind](value)
                if kind in copyreg.dispatch_table
                else value.__reduce_ex__(4)
            )
        except Exception as error:  # an object may refuse pickle in any way
            raise _Unseen(f"a {kind.__qualname__}") from error
        if isinstance(reduced, str):
            # Pickle knows it by name, and two objects can have one name.
            self.facts.append(_Identity(value))
            reduced = kind, ()
        if isinstance(value, operator.attrgetter | operator.methodcaller):
            self._reads.names.add("attrgetter")
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        self._keep(value)
        self._visit_all((kind, arguments))
        if isinstance(getattr(value, "__dict__", None), dict):
            self._visit_attributes(value)
        if kind.__reduce__ is object.__reduce__ and kind.__getstate__ is object.__getstate__:
            # The state is the attributes, which have been seen, and the slots.
            state = state[1] if isinstance(state, tuple) else None
            if self._undoable:
                self._undo += [
                    functools.partial(object.__setattr__, value, *slot) for slot in (state or {}).items()
                ]
        elif (
            self._undoable and state is not None and hasattr(value, "__setstate__") and not _is_buffer(value)
        ):
            self._undo.append(functools.partial(value.__setstate__, state))
        self._visit(state)
        self._visit_all(items or ())
        self._visit_items(pairs or ())

    def _keep(self, value: Any) -> None:
        """Remember what a container holds."""
        if self._undoable and (isinstance(value, dict | list | set | deque) or _is_buffer(value)):
            self._undo.append(functools.partial(_refill, value, copy.copy(value)))


def _is_operator(value: Any) -> bool:
    """Whether a value is one of `torch.ops` or a ufunc, which pickle refuses or takes apart."""
    return callable(value) and type(value).__module__ in ("torch._ops", "numpy")


def _is_buffer(value: Any) -> bool:
    return isinstance(value, bytearray | array.array | np.ndarray)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        if container.flags.writeable:
            container[...] = contents
    elif isinstance(container, list | bytearray | array.array):
        container[:] = contents
    else:
        container.clear()
        (container.extend if isinstance(container, deque) else container.update)(contents)


def _restore_members(cls: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        if vars(cls).get(name) is not member:
            setattr(cls, name, member)


@functools.lru_cache(1024)
def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not is_library(base.__module__)]
