"""What the sections of a config are made of."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field

from longlag.errors import unknown


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number; got {value}.")
    return value


Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1), Number]
Whole = Annotated[int, Field(ge=0), Number]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
Share = Annotated[float, Field(ge=0, lt=1), Number]
Limit = Annotated[int, Field(ge=1, strict=True)] | Annotated[float, Field(gt=0, le=1), Number]


class Section(pydantic.BaseModel):
    """A fixed set of keys."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                section = cls.model_config.get("title") or cls.__name__.lower()
                raise unknown(f"key of {section}:", key, cls.model_fields)
        return given


class OpenSection(pydantic.BaseModel):
    """Some fixed keys, beside the arguments of a constructor, which declares those itself."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Choice(OpenSection):
    """A plugin's name, beside its options."""

    name: str


class Target(OpenSection):
    """A class given by Hydra's `_target_`, which is among the `options`. Its `name` is that of the class."""

    name: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _named_after_its_class(cls, given: Any) -> Any:
        return {**given, "name": str(given["_target_"]).rpartition(".")[2]}


def name_or_target(section: Any) -> str:
    """Tells the members of a union apart. A `_target_` wins over the stock choice that it is written on."""
    values = dict(section) if isinstance(section, Mapping | pydantic.BaseModel) else {}
    return "_target_" if "_target_" in values else str(values.get("name"))
