"""A plugin's options: its constructor's arguments, checked against their annotations."""

import inspect
import typing
from collections.abc import Collection, Mapping
from typing import Any

import pydantic

from longlag.errors import LonglagError, unknown

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


def declared_options(cls: type, skip: int = 0) -> dict[str, inspect.Parameter]:
    """The named constructor arguments after the first `skip`, with those that `**kwargs` hands to a base."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        constructor = vars(base)["__init__"]
        try:
            hints = typing.get_type_hints(constructor, include_extras=True)
        except NameError:  # annotations that exist only for a type checker
            hints = {}
        parameters = list(inspect.signature(constructor).parameters.values())
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        for p in named[1 + skip :]:
            found.setdefault(p.name, p.replace(annotation=hints.get(p.name, _type_of_default(p))))
        if parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            break
    return found


def checked_options(
    owner: str, declared: Mapping[str, inspect.Parameter], given: Mapping[str, Any]
) -> dict[str, Any]:
    """`given`, converted to the declared types. Raises on an unknown, missing or ill-typed option."""
    for name in given:
        if name not in declared:
            raise unknown(f"option of {owner}:", name, declared)
    for name, parameter in declared.items():
        if parameter.default is parameter.empty and name not in given:
            raise LonglagError(f"The {owner} needs the option {name!r}.")
    return {name: _converted(owner, declared[name], value) for name, value in given.items()}


def _type_of_default(parameter: inspect.Parameter) -> Any:
    """An unannotated option with a number as its default takes any number."""
    kind = type(parameter.default)
    return {bool: bool, int: int | float, float: float}.get(kind, Any)


def _converted(owner: str, parameter: inspect.Parameter, value: Any) -> Any:
    if value is parameter.default:
        return value
    kinds: Collection[Any] = typing.get_args(parameter.annotation) or (parameter.annotation,)
    try:
        adapter = pydantic.TypeAdapter(list[parameter.annotation], config=_CONFIG)  # type: ignore[name-defined]
        # Lax conversion would read `true` as the number 1.
        return adapter.validate_python([value], strict=isinstance(value, bool) and bool not in kinds)[0]
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ")
        raise LonglagError(f"Option {parameter.name!r} of {owner} {reason}; got {value!r}.") from None
