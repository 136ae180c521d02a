"""Values inside nested tuples, lists and dicts. torch's own functions for this are private."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any


def leaves(nested: Any) -> list[Any]:
    """All that is not itself a container, in order."""
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, tuple | list | deque):
        return [leaf for item in nested for leaf in leaves(item)]
    return [nested]


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """The same containers, with `function` applied to each leaf."""
    if isinstance(nested, dict):
        mapped = copy.copy(nested)  # which keeps a subclass, such as one with keys as attributes
        for key, item in nested.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if isinstance(nested, tuple | list | deque):
        items = [map_leaves(function, item) for item in nested]
        return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)
    return function(nested)


def map_only(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    """`map_leaves` for the leaves of one kind."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, nested)
