from longlag import Cell
from longlag.registry import cells

STOCK = [
    name
    for name, plugin in cells.all().items()
    if plugin.cls.__module__.startswith("longlag.") and issubclass(plugin.cls, Cell)
]
"""The names of the stock cells that have a step, which is all but attention."""
