"""Importing large libraries quickly. They take longer than a small model does to train."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any


@contextmanager
def importing(library: str) -> Iterator[None]:
    """Keep the garbage collector off what the first import of `library` creates, then and afterwards.

    Those million objects live for ever. Walking them slows the import, every full collection, and the exit.
    """
    if library in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_lightning() -> None:
    """Import Lightning without scipy.signal and matplotlib, which cost over a second.

    torchmetrics imports them to patch one name and to annotate its plots. Stand-ins answer for just those
    names. If anything else is asked of one, then or later, it imports the real module.
    """
    stand_ins: dict[str, ModuleType] = {}

    def withdraw() -> None:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]

    def defer(name: str, **known: Any) -> ModuleType:
        def from_real(attribute: str) -> Any:
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            withdraw()
            return getattr(importlib.import_module(name), attribute)

        stand_ins[name] = ModuleType(name)
        vars(stand_ins[name]).update(known, __getattr__=from_real)
        return stand_ins[name]

    with importing("pytorch_lightning"):
        if "scipy.signal" not in sys.modules:
            defer("scipy.signal", hamming=None)
        if "matplotlib" not in sys.modules:
            unstyled = SimpleNamespace(context=lambda _: lambda function: function)
            defer(
                "matplotlib",
                axes=defer("matplotlib.axes", Axes=object),
                colors=defer("matplotlib.colors", Colormap=object),
                pyplot=defer("matplotlib.pyplot", Figure=object, style=unstyled),
            )
        sys.modules.update(stand_ins)
        try:
            importlib.import_module("torchmetrics")
        finally:
            withdraw()
        importlib.import_module("pytorch_lightning")
