"""The names, types and ranges of a run's config. The defaults are in conf/.

A key that is added later needs a default here too, so that older run directories still open.
"""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field

from longlag.errors import LonglagError, unknown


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
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                raise unknown(f"key of {cls.__name__.lower()}:", key, cls.model_fields)
        return given


class Choice(pydantic.BaseModel):
    """A plugin's name, beside its options. The plugin's constructor declares those."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)
    name: str

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Model(Section):
    hidden_size: Count | None
    parameter_budget: Count | None
    num_layers: Count
    dropout: Share
    output_dropout: Share
    embedding_size: Count | None
    embedding_std: Amount
    embedding_dropout: Share


class Adam(Section):
    name: Literal["adam"]
    lr: Amount
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)]
    eps: Amount
    weight_decay: Amount


class SGD(Section):
    name: Literal["sgd"]
    lr: Amount
    momentum: Share
    nesterov: bool
    weight_decay: Amount


class RMSprop(Section):
    name: Literal["rmsprop"]
    lr: Amount
    alpha: Share
    eps: Amount
    momentum: Share
    weight_decay: Amount


class Training(Section):
    weight_noise: Amount
    truncate: Count | None
    regulariser: Amount
    patience: Count | None
    stop_after_solved: Whole | None


class Probe(Section):
    enabled: bool
    every: Count | None
    batch_size: Count | None
    diagnostics: list[Literal["gates", "lyapunov", "inputs", "weights"]]


class Trainer(Section):
    max_steps: Annotated[int, Field(ge=-1), Number]
    max_epochs: Count | None
    max_time: Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | None
    val_check_interval: Count | None
    log_every_n_steps: Count
    limit_val_batches: Limit
    limit_test_batches: Limit
    gradient_clip_val: Amount | None
    gradient_clip_algorithm: Literal["norm", "value"]
    accumulate_grad_batches: Count
    accelerator: Literal["cpu", "gpu", "cuda", "auto"]
    devices: Count | Literal["auto", -1] | list[int]
    num_nodes: Count
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"]
    precision: Literal["32-true", "64-true", "bf16-mixed", "16-mixed", 32, 64]
    deterministic: bool | Literal["warn"] | None
    detect_anomaly: bool
    profiler: Literal["simple", "advanced", "pytorch"] | None
    num_sanity_val_steps: Whole
    enable_progress_bar: bool
    enable_model_summary: bool

    @property
    def distributed(self) -> bool:
        """Whether the run may take several processes."""
        one = len(self.devices) == 1 if isinstance(self.devices, list) else self.devices == 1
        one = one or (self.devices == "auto" and self.accelerator == "cpu")
        return not one or self.num_nodes > 1 or self.strategy != "auto"


class Logger(Section):
    mode: Literal["offline", "online", "disabled"] | None
    project: str
    entity: str | None
    group: str | None
    name: str | None
    tags: list[str]

    @property
    def wandb_mode(self) -> Any:
        """The mode in force. `dryrun` is wandb's older word for offline."""
        mode = self.mode or os.environ.get("WANDB_MODE") or "offline"
        return {"dryrun": "offline", "run": "online"}.get(mode, mode)


class Config(Section):
    """Everything that decides a run's results, as its config.yaml holds it."""

    cell: Choice
    task: Choice
    seed: Annotated[int, Field(ge=0, lt=2**63), Number]
    engine: Literal["auto", "fused", "eager"]
    threads: Count | None
    test_lengths: list[Count]
    model: Model
    optimizer: Annotated[Adam | SGD | RMSprop, Field(discriminator="name")]
    training: Training
    probe: Probe
    trainer: Trainer
    logger: Logger

    @classmethod
    def parse(cls, values: Any) -> "Config":
        """The config, or an error that names the first bad key."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as invalid:
            error = invalid.errors()[0]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, LonglagError):
            raise cause
        path = error["loc"][::2] if error["loc"][:1] == ("optimizer",) else error["loc"][:2]
        if error["type"] == "missing":
            reason = "is missing."
        elif path == ("trainer", "max_time"):
            reason = f"should be days:hours:minutes:seconds, such as 00:01:30:00; got {error['input']!r}."
        elif error["type"] == "list_type":
            reason = f"should be a list, such as [{error['input']}]; got {error['input']!r}."
        elif error["type"].startswith("union_tag"):
            reason = "should be chosen as optimizer=adam, optimizer=sgd or optimizer=rmsprop."
        else:
            reason = cause or f"should {error['msg'].partition('should ')[2]}; got {error['input']!r}."
        raise LonglagError(f"{'.'.join(map(str, path)) or 'The config'} {reason}")

    def flat(self) -> dict[str, Any]:
        """The values by dotted key."""
        values: dict[str, Any] = {}
        for name, section in self.model_dump().items():
            if isinstance(section, dict):
                values |= {f"{name}.{key}": value for key, value in section.items()}
            else:
                values[name] = section
        return values
