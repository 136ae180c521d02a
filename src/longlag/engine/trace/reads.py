"""Finds the Python code that a step runs, and so the globals and the outside state that it can read."""

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

# No user changes the globals of these packages to alter a step.
_LIBRARIES = frozenset(
    {"torch", "numpy", "builtins", "math", "cmath", "abc", "collections", "contextlib", "copy", "copyreg"}
    | {"dataclasses", "decimal", "enum", "fractions", "functools", "inspect", "itertools", "logging"}
    | {"numbers", "operator", "re", "types", "typing", "warnings", "weakref"}
)
# Compiled functions of these modules compute from their arguments alone, but for the few built-ins below.
_PURE = _LIBRARIES | {"array", "bisect", "heapq", "sre", "struct"}
_IMPURE_BUILTINS = frozenset({"breakpoint", "eval", "exec", "globals", "input", "open", "print"})
_BY_STRING = frozenset({"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"})


@dataclass
class Reads:
    """What the steps of one cell have been seen to read. It only grows."""

    names: set[str] = field(default_factory=set)
    """Every name and string in the user's code that can run in a step."""
    namespaces: dict[int, tuple[dict[str, Any], dict[str, None]]] = field(default_factory=dict)
    """The globals of each function that ran, with the names in those functions."""
    modules: dict[str, None] = field(default_factory=dict)
    """What those functions import."""
    calls: set[str] = field(default_factory=set)
    """The compiled functions that they called."""
    ignored: set[tuple[type, str]] = field(default_factory=set)
    """Attributes that no code names, and that cannot be seen into or are too large to compare."""

    def may_read(self, name: str) -> bool:
        return name in self.names or not self.names.isdisjoint(_BY_STRING)

    def members(self, module: types.ModuleType) -> list[str]:
        """The names in a module that a step can read. By a string, that is all but other modules' names."""
        by_string = any(not _BY_STRING.isdisjoint(names) for _, names in self.namespaces.values())
        own = by_string and module.__name__.partition(".")[0] not in sys.stdlib_module_names
        return [
            name
            for name, value in vars(module).items()
            if name in self.names or (own and not isinstance(value, types.ModuleType))
        ]


@functools.cache
def is_library(module: str | None) -> bool:
    module = module or ""
    return module.partition(".")[0] in _LIBRARIES or module.startswith(
        ("longlag.engine.", "longlag.cell", "longlag.nested")
    )


def impure(function: Any) -> str | None:
    """The name of a compiled function, if its result may depend on more than its arguments."""
    owner = getattr(function, "__self__", None)
    kind = owner if isinstance(owner, type) else type(owner)
    # A method that a user's class inherits belongs to the compiled class that defines it.
    kind = next((base for base in reversed(kind.__mro__) if function.__name__ in vars(base)), kind)
    module = function.__module__ or kind.__module__
    if function is sys.intern:
        return None
    if module == "builtins":
        return function.__name__ if function.__name__ in _IMPURE_BUILTINS else None
    module = module.partition(".")[0].lstrip("_")
    return None if module in _PURE else f"{module}.{function.__name__}"


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    nested = [
        name for const in code.co_consts if isinstance(const, types.CodeType) for name in names_in(const)
    ]
    strings = [const for const in code.co_consts if isinstance(const, str) and const.isidentifier()]
    return (*code.co_names, *strings, *nested)


@contextlib.contextmanager
def watching(reads: Reads, entering: Callable[[types.FrameType], None]) -> Iterator[list[str]]:
    """Add to `reads` what runs in the block, and list the impure functions that it calls.

    `entering` is called before a function of the user's first runs.
    """
    found: list[str] = []
    seen: set[types.CodeType] = set()
    muted: types.FrameType | None = None

    def profile(frame: types.FrameType, event: str, function: Any) -> None:
        nonlocal muted
        code = frame.f_code
        if muted is not None:
            muted = None if event == "return" and frame is muted else muted
        elif code.co_name in ("__torch_dispatch__", "_find_and_load"):
            # What the tracer itself runs, or an import, is no part of the step.
            muted = frame if event == "call" else None
        elif is_library(frame.f_globals.get("__name__")):
            return
        elif event == "c_call":
            reads.calls.add(function.__name__)
            found.extend(filter(None, [impure(function)]))
        elif event == "call" and code not in seen:
            seen.add(code)
            names = names_in(code)
            reads.names.update(names)
            reads.namespaces.setdefault(id(frame.f_globals), (frame.f_globals, {}))[1].update(
                dict.fromkeys(names)
            )
            reads.modules.update(dict.fromkeys(_imports(code, frame.f_globals)))
            entering(frame)

    before: Any = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield found
    finally:
        # cProfile's profiler is no function, and has its own way back.
        sys.setprofile(before if callable(before) else None)
        if before is not None and not callable(before):
            before.enable()


def _imports(code: types.CodeType, namespace: dict[str, Any]) -> list[str]:
    """The modules that an import inside a function may name, relative ones too."""
    names = [i.argval for i in dis.get_instructions(code) if i.opname == "IMPORT_NAME"]
    package = namespace.get("__package__") or ""
    parents = [package.rsplit(".", level)[0] for level in range(package.count(".") + 1)] if package else []
    return [*names, *(f"{parent}.{name}".rstrip(".") for parent in parents for name in names)]
