"""A run's whole config, and its smaller sections.

A key that is added later needs a default here too, so that older run directories still open.
"""

import os
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from longlag.config import targets
from longlag.config.base import Amount, Choice, Count, Number, Section, Share, Target, Whole
from longlag.config.optimization import AnyOptimizer, AnyScheduler, Decay, Scheduler
from longlag.config.trainer import Trainer
from longlag.errors import LonglagError


class Model(Section):
    hidden_size: Count | None
    parameter_budget: Count | None
    num_layers: Count
    layers: Annotated[list[str], Field(min_length=1)] | None = None
    bidirectional: bool = False
    dropout: Share
    output_dropout: Share
    embedding_size: Count | None
    embedding_std: Amount
    embedding_dropout: Share


class Training(Section):
    weight_noise: Amount
    truncate: Count | None
    regulariser: Amount
    patience: Count | None
    stop_after_solved: Whole | None
    curriculum: list[Count] = Field(default_factory=list)
    curriculum_steps: Count = 200


class Probe(Section):
    enabled: bool
    every: Count | None
    batch_size: Count | None
    diagnostics: list[Literal["gates", "lyapunov", "eigenvalues", "rank", "inputs", "weights"]]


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
    """With `model.layers`, only a name such as "gru+attention"; the options are then in `cells`."""
    cells: dict[str, dict[str, Any]] = Field(default_factory=dict)
    block: Choice = Field(default_factory=lambda: Choice(name="none"))
    task: Choice
    seed: Annotated[int, Field(ge=0, lt=2**63), Number]
    engine: Literal["auto", "fused", "eager"]
    threads: Count | None
    test_lengths: list[Count]
    init_from: str | None = None
    model: Model
    optimizer: AnyOptimizer
    scheduler: AnyScheduler = Field(default_factory=Scheduler)
    training: Training
    probe: Probe
    trainer: Trainer
    logger: Logger
    loggers: dict[str, Any] = Field(default_factory=dict)
    callbacks: dict[str, Any] = Field(default_factory=dict)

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
        raise LonglagError(_message(error))

    @property
    def schedule_depends_on_length(self) -> bool:
        """Whether the learning rate at a step would be another under another `max_steps` or `max_epochs`."""
        scheduler = self.scheduler
        return scheduler.steps is None and (isinstance(scheduler, Decay) or 0 < scheduler.warmup < 1)

    def layers(self) -> list[tuple[str, dict[str, Any]]]:
        """The name and options of each layer's cell, from the bottom up."""
        if not self.model.layers:
            return [(self.cell.name, self.cell.options)] * self.model.num_layers
        pattern = [(name, self.cells.get(name, {})) for name in self.model.layers]
        return pattern * max(1, self.model.num_layers // len(pattern))

    def plugins(self) -> list[tuple[str, str]]:
        """The kind and name of each plugin that the run uses."""
        cells = [("cell", name) for name in dict(self.layers())]
        blocks = [] if self.block.name == "none" else [("block", self.block.name)]
        return [*cells, *blocks, ("task", self.task.name)]

    def check_for_training(self) -> None:
        """The checks that import the user's classes, which is why a stored config is spared them."""
        self.trainer.check_options()
        trainer = self.trainer
        if self.schedule_depends_on_length and trainer.max_steps < 0 and not trainer.max_epochs:
            raise LonglagError(
                "This schedule needs a length. Set trainer.max_steps, trainer.max_epochs or scheduler.steps."
            )
        if isinstance(self.optimizer, Target) or isinstance(self.scheduler, Target):
            from torch.optim import Optimizer, lr_scheduler

            for key, base in (("optimizer", Optimizer), ("scheduler", lr_scheduler.LRScheduler)):
                if isinstance(section := getattr(self, key), Target):
                    targets.check(key, section.options, base)
        for name, section in self.callbacks.items():
            targets.check_callback(f"callbacks.{name}", section)
        for name, section in self.loggers.items():
            from pytorch_lightning.loggers import Logger

            targets.check(f"loggers.{name}", section, Logger)

    def flat(self) -> dict[str, Any]:
        """The values by dotted key."""
        return dict(_leaves(self.model_dump()))


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _message(error: Any) -> str:
    """One of pydantic's errors, as a sentence about a dotted key."""
    location = error["loc"]
    # Pydantic puts the member of a union into the location: after the section's name, or after the key.
    path = (
        [*location[:1], *location[2:5]] if location[:1] in [("optimizer",), ("scheduler",)] else location[:2]
    )
    key = ".".join(part for part in path if isinstance(part, str)) or "The config"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] == "union_tag_invalid":
        return f"{key} needs a _target_, or a name out of {error['ctx']['expected_tags'].rpartition(',')[0]}."
    if cause := error.get("ctx", {}).get("error"):
        return f"{key} {cause}"
    if key == "trainer.max_time":
        wanted = "be days:hours:minutes:seconds, such as 00:01:30:00"
    elif error["type"] == "list_type":
        wanted = f"be a list, such as [{error['input']}]"
    else:
        wanted = error["msg"].partition("should ")[2]
    return f"{key} should {wanted}; got {error['input']!r}."
