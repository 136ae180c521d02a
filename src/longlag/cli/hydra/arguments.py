"""The command line as people type it, put the way Hydra needs it."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from longlag.errors import LonglagError

SWEEP_FLAGS = ("-m", "--multirun")
COMBINED_GROUPS = ("callbacks", "loggers")
"""The groups of which a run takes any number of choices."""
_PATH_KEY = re.compile(r"\+*(\w[\w.]*[._](path|dir)|init_from)")
_HYDRA_FUNCTION = re.compile(r"(bool|choice|float|glob|int|interval|range|shuffle|sort|str|tag)\(")


def for_hydra(argv: list[str], groups: Collection[str] = ()) -> list[str]:
    words = [word if word.startswith("-") else _readable(word) for word in argv]
    words = [_as_choice(word) if word.lstrip("+").partition("=")[0] in groups else word for word in words]
    # Hydra takes its overrides in one row, so -m cannot stand among them.
    return _with_run_dir(sorted(words, key=lambda word: word not in SWEEP_FLAGS))


def typed_values(overrides: list[str]) -> dict[str, str]:
    """One job's overrides by key, without the quotes that were for Hydra."""
    typed = {}
    for override in OverridesParser.create().parse_overrides(overrides):
        if not override.is_hydra_override() and not override.is_delete():
            value = override.value()
            spelled = json.dumps(value) if isinstance(value, bool | None) else override.get_value_string()
            typed[override.key_or_group] = value if isinstance(value, str) else spelled
    return typed


def values_given(words: list[str], key: str) -> list[str]:
    """The text values that the command line gives a key: several in a sweep."""
    found = [
        override for word in words if word.lstrip("+").startswith(f"{key}=") and (override := _parsed(word))
    ]
    values = [v for o in found for v in (o.sweep_iterator() if o.is_choice_sweep() else [o.value()])]
    return [value.text if isinstance(value, QuotedString) else str(value) for value in values if value]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def _readable(word: str) -> str:
    """Quote text that Hydra's grammar cannot read, such as `T (degC)` or `données.csv`."""
    key, equals, value = word.partition("=")
    if _PATH_KEY.fullmatch(key):  # a shell leaves the ~ in `task.path=~/a.csv` alone
        value = re.sub(r"""(^|,)(['"]?)~(?=/)""", lambda found: f"{found[1]}{found[2]}{Path.home()}", value)
    word = f"{key}{equals}{value}"
    if not equals or _parsed(word) or value.startswith(("'", '"', "{")) or _HYDRA_FUNCTION.match(value):
        return word
    candidate = f"{key}={_with_quoted_items(value)}"
    return candidate if _parsed(candidate) else word


def _with_quoted_items(text: str) -> str:
    """Commas outside brackets part the values of a sweep, or the items of a list."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return ",".join(_quoted_item(item.strip()) for item in items)


def _quoted_item(item: str) -> str:
    if not item or _parsed(f"key={item}"):
        return item
    return f"[{_with_quoted_items(item[1:-1])}]" if item[0] + item[-1] == "[]" else quoted(item)


def _as_choice(word: str) -> str:
    """Hydra would merge the files of a list into one choice, and takes no number for a file's name."""
    key, override = word.partition("=")[0], _parsed(word)
    if override is None or (override.is_sweep_override() and not override.is_choice_sweep()):
        return word
    several = override.is_sweep_override()
    texts = list(override.sweep_string_iterator()) if several else [override.get_value_element_as_str()]
    for text in texts:
        if text.startswith("[") and key.lstrip("+") not in COMBINED_GROUPS:
            names = text[1:-1] or "a,b"
            layers = f" To stack them, write model.layers=[{names}]." if key == "cell" else ""
            raise LonglagError(
                f"{key} takes one choice, not the list {text}. To run each, write -m {key}={names}.{layers}"
            )
    values = [override.value() for text in texts if (override := _parsed(f"key={text}"))]
    names_only = [
        t if isinstance(v, str | list | dict) else quoted(t) for t, v in zip(texts, values, strict=True)
    ]
    return word if names_only == texts else f"{key}={','.join(names_only)}"


def _parsed(word: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException:
        return None


def _with_run_dir(words: list[str]) -> list[str]:
    """Without -m, Hydra would ignore hydra.sweep.dir, and the same command would not continue the run."""
    for index, word in enumerate(words):
        key, _, value = word.partition("=")
        if key == "hydra.sweep.dir" and not any("hydra.run.dir" in other for other in words):
            return [*words[:index], f"hydra.run.dir={value}", *words[index:]]
    return words
