"""The sections `optimizer` and `scheduler`.

Most of their defaults are here and not in conf/. Hydra merges an experiment's keys into the chosen file, and
a class given by `_target_` must not inherit the arguments of Adam.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from longlag.config.base import Amount, Count, OpenSection, Section, Share, Target, Whole, name_or_target


class Group(OpenSection):
    """The parameters whose names fit the pattern `match`, with optimizer options of their own."""

    match: str | list[str]


class Adam(Section):
    name: Literal["adam"]
    lr: Amount
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = Field([0.9, 0.999])
    eps: Amount = 1e-8
    weight_decay: Amount = 0.0
    groups: dict[str, Group] = Field(default_factory=dict)


class AdamW(Adam):
    name: Literal["adamw"]  # type: ignore[assignment]
    weight_decay: Amount = 0.01


class SGD(Section):
    name: Literal["sgd"]
    lr: Amount
    momentum: Share = 0.0
    nesterov: bool = False
    weight_decay: Amount = 0.0
    groups: dict[str, Group] = Field(default_factory=dict)


class RMSprop(Section):
    name: Literal["rmsprop"]
    lr: Amount
    alpha: Share = 0.9
    eps: Amount = 1e-8
    momentum: Share = 0.0
    weight_decay: Amount = 0.0
    groups: dict[str, Group] = Field(default_factory=dict)


class TargetOptimizer(Target):
    groups: dict[str, Group] = Field(default_factory=dict)


def _steps_or_share(value: Any) -> Any:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (number and (0 <= value < 1 or (value >= 1 and value % 1 == 0))) or repr(value) == "1.0":
        raise ValueError(f"should be a share of the steps below 1, or a whole number of them; got {value!r}.")
    return value if 0 < value < 1 else int(value)


Warmup = Annotated[int | float, BeforeValidator(_steps_or_share)]


class Scheduler(Section):
    """A constant rate after the warm-up. `steps` is the schedule's length, if that is not the run's."""

    model_config = ConfigDict(title="scheduler")

    name: Literal["none"] = "none"
    warmup: Warmup = 0
    steps: Count | None = None


class Decay(Scheduler):
    name: Literal["cosine", "linear"]  # type: ignore[assignment]
    final_factor: Share = 0.0


class Plateau(Scheduler):
    name: Literal["plateau"]  # type: ignore[assignment]
    monitor: str = "val/loss"
    mode: Literal["min", "max"] = "min"
    factor: Share = 0.5
    patience: Whole = 3
    threshold: Amount = 1e-4
    cooldown: Whole = 0
    min_lr: Amount = 0.0

    @model_validator(mode="after")
    def _direction_is_known(self) -> Self:
        if not self.monitor.endswith("loss") and "mode" not in self.model_fields_set:
            raise ValueError(
                f"must know whether {self.monitor} should rise or fall: set scheduler.mode=max or min"
            )
        return self


class TargetScheduler(Target):
    warmup: Warmup = 0
    steps: Count | None = None
    monitor: str = "val/loss"


AnyOptimizer = Annotated[
    Annotated[Adam, Tag("adam")]
    | Annotated[AdamW, Tag("adamw")]
    | Annotated[SGD, Tag("sgd")]
    | Annotated[RMSprop, Tag("rmsprop")]
    | Annotated[TargetOptimizer, Tag("_target_")],
    Discriminator(name_or_target),
]
AnyScheduler = Annotated[
    Annotated[Scheduler, Tag("none")]
    | Annotated[Decay, Tag("cosine")]
    | Annotated[Decay, Tag("linear")]
    | Annotated[Plateau, Tag("plateau")]
    | Annotated[TargetScheduler, Tag("_target_")],
    Discriminator(name_or_target),
]
