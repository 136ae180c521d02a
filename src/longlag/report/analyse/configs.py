"""Compares flat configs: which keys differ, and the fewest words that tell the configs apart."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Config = dict[str, Any]

CELL, TASK, LENGTH, RATE = "cell.name", "task.name", "task.length", "optimizer.lr"
TRUNCATE = "training.truncate"
VERSIONS = ("cell.source", "task.source", "training.source", "task.data")
"""The keys that are added to configs whose files changed between runs."""
UNREADABLE = "config"
"""The key that stands in for a damaged config."""
_CHOICES = (CELL, TASK, "optimizer.name", "scheduler.name", "block.name")
_MOST_WORDS = 3


def defines_problem(key: str) -> bool:
    """Whether losses stop being comparable when `key` changes."""
    return key.startswith("task.") and key != "task.batch_size"


def differing(configs: Sequence[Config]) -> set[str]:
    """The keys on which `configs` do not all agree."""
    keys = {key for config in configs for key in config}
    return {key for key in keys if len({config.get(key, ...) for config in configs}) > 1}


def differences(configs: Sequence[Config]) -> list[Config]:
    """The part of each config that sets it apart.

    An option of a cell, task or optimiser counts only where it varies for that one: else the name says it.
    """
    readable = [config for config in configs if UNREADABLE not in config]
    options = {choice: set[str]() for choice in _CHOICES}
    general = {UNREADABLE}
    for key in differing(readable):
        # A model of mixed layers has them all in its cell's name.
        choice = CELL if key.startswith(("cells.", "model.layers")) else f"{key.partition('.')[0]}.name"
        (options[choice] if choice in options and key not in (choice, RATE) else general).add(key)
    own = {
        (choice, alike[0].get(choice)): differing(alike) & keys
        for choice, keys in options.items()
        for alike in group_by(readable, lambda config: config.get(choice))  # noqa: B023
    }
    parts = []
    for config in configs:
        keys = general.union(*(own.get((choice, config.get(choice)), ()) for choice in _CHOICES))
        parts.append({key: value for key, value in config.items() if key in keys and key != CELL})
    return parts


def is_unused_size(key: str, value: Any) -> bool:
    """A run has a width or a budget of parameters, and null for the other."""
    return key in ("model.hidden_size", "model.parameter_budget") and value is None


def named(part: Config, unsettled: set[str]) -> Config:
    """What a name needs of one of `differences`, given the keys that vary among the groups of its task."""
    return {
        key: value
        for key, value in part.items()
        if key in (TASK, UNREADABLE) or (key in unsettled and not is_unused_size(key, value))
    }


def name_parts(parts: Sequence[Config]) -> list[dict[str, str]]:
    """For each of `differences`, the words of its name by key."""
    order = sorted({key for part in parts for key in part}, key=key_order)
    stems = {key: key.removesuffix(".name").rpartition(".")[2] for key in order}
    stems |= {key: key for key in order if key.startswith("probe.")}  # `enabled=false` would say nothing
    shared = Counter(stems.values())
    long = any(len(part) > _MOST_WORDS for part in parts)
    words: list[dict[str, str]] = [{} for _ in parts]
    for key in order:
        start = "" if key == TASK else f"{stems[key] if shared[stems[key]] == 1 else key}="
        having = [index for index, part in enumerate(parts) if key in part]
        texts = _texts([parts[index][key] for index in having])
        # Where settings were changed one at a time, a name needs only its departures from the usual.
        usual, count = Counter(texts).most_common(1)[0]
        always = defines_problem(key) or key in VERSIONS or "." not in key
        implied = long and not always and len(texts) / 2 < count < len(texts)
        for index, text in zip(having, texts, strict=True):
            if not (implied and text == usual):
                words[index][key] = start + text
    return words


def as_typed(value: Any) -> str:
    """A value as a command line has it."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def key_order(key: str) -> tuple[bool, bool, bool, bool, bool, str]:
    return key != TASK, not defines_problem(key), key != CELL, not key.startswith("cell."), key == RATE, key


def value_order(value: Any) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, as_typed(value))


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Lists of the items with equal keys, in order of first appearance."""
    parts: dict[Hashable, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def _texts(values: list[Any]) -> list[str]:
    """The values spelt out, with floats as short as keeps them apart."""
    for style in (".3g", ".6g", ""):
        texts = [format(v, style) if isinstance(v, float) else as_typed(v) for v in values]
        if len(set(texts)) >= len(set(values)):
            break
    return texts
