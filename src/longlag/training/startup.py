"""Importing large libraries quickly. They take longer than a small model does to train."""

import gc
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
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
    """Import Lightning without scipy.signal, matplotlib and torch._dynamo, which cost over two seconds.

    torchmetrics imports the first two to patch one name and to annotate its plots, and Lightning the third
    to recognise a compiled module and to keep `self.log` out of one. Stand-ins answer for just those names.
    If anything else is asked of one, then or later, it imports the real module.
    """
    stand_ins: dict[str, ModuleType] = {}

    def withdraw() -> None:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
        stand_ins.clear()

    def import_with_stand_ins(name: str) -> None:
        sys.modules.update(stand_ins)
        try:
            importlib.import_module(name)
        finally:
            withdraw()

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
        import_with_stand_ins("torchmetrics")
        if "torch._dynamo" not in sys.modules:
            compiled = _OnceCompiling("OptimizedModule", (), {})
            defer("torch._dynamo", OptimizedModule=compiled, disable=lambda function, *_, **__: function)
        import_with_stand_ins("pytorch_lightning")


class _OnceCompiling(type):
    """Stands for the class of its name in torch._dynamo, which has no instances until that is imported."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, getattr(sys.modules.get("torch._dynamo"), cls.__name__, ()))


@cache
def without_dynamo(optimizer: Any) -> Any:
    """An optimizer class without the decorators that guard it from torch.compile, and import all of that."""
    import torch

    methods = {
        name: inspect.unwrap(getattr(optimizer, name))
        for name in ("step", "add_param_group", "state_dict", "load_state_dict")
    }
    return type(optimizer.__name__, (optimizer,), methods | {"step": torch.no_grad()(methods["step"])})
