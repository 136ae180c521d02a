"""A group: the runs that differ in their seed alone."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from longlag.report.analyse.configs import (
    CELL,
    LENGTH,
    RATE,
    TASK,
    Config,
    defines_problem,
    differing,
    group_by,
)
from longlag.report.read.profiles import Profiles
from longlag.report.read.run import Run


@dataclass(eq=False)
class Group:
    """Runs that differ in their seed alone. `differs` is the part of `config` that sets them apart."""

    config: Config
    runs: list[Run]
    copies: list[Run] = field(default_factory=list)
    differs: Config = field(default_factory=dict)
    name_parts: dict[str, str] = field(default_factory=dict)
    best_lr: bool | None = None
    """Whether it is the best by validation of its learning rates; None where they were not swept."""
    lr_edge: str | None = None
    """For the best rate, "lowest" or "highest" if no rate beyond it has a result."""

    @property
    def cell(self) -> str:
        return str(self.config[CELL])

    @property
    def task(self) -> str:
        return str(self.config[TASK])

    @property
    def name(self) -> str:
        return self.label(lambda _: True)

    @property
    def setting(self) -> str:
        """Its name among the groups of its problem."""
        return self.label(lambda key: not defines_problem(key))

    @property
    def title(self) -> str:
        """The name of its problem."""
        options = self.label(lambda key: defines_problem(key) and key not in (TASK, LENGTH))
        length = "" if self.config.get(LENGTH) is None else f"at length {self.config[LENGTH]}"
        return " ".join(filter(None, (self.task, options, length)))

    def apart_from(self, *keys: str) -> frozenset[tuple[str, Any]]:
        """Equal for groups that differ in `keys` alone."""
        return frozenset(item for item in self.config.items() if item[0] not in keys)

    def label(self, wanted: Callable[[str], bool]) -> str:
        """The part of the name that comes from the wanted keys."""
        return " ".join(word for key, word in self.name_parts.items() if wanted(key))

    @cached_property
    def problem(self) -> frozenset[tuple[str, Any]]:
        """What groups must share for their losses to be comparable."""
        return frozenset(item for item in self.config.items() if defines_problem(item[0]))

    @cached_property
    def solved(self) -> int:
        return sum(run.solved for run in self.runs)

    @cached_property
    def ended(self) -> list[Run]:
        """The runs that say whether the task gets solved. A crash or an interruption does not."""
        return [run for run in self.runs if run.solved or run.status in ("finished", "diverged")]

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def solves(self) -> bool | None:
        """Whether most runs with a result solve the task; None if the other runs could still tip it."""
        if 2 * self.solved > len(self.ended):
            return True
        return False if 2 * (len(self.ended) - self.solved) >= len(self.runs) else None

    @cached_property
    def headline(self) -> str:
        """The metric by which its task is usually judged."""
        for run in self.runs:
            name = str(run.result.get("headline"))
            if f"test/{name}" in run.metrics or len(run.curve(f"val/{name}")[0]):
                return name
        return "loss"

    @property
    def truncate(self) -> float:
        """The number of steps that training sends the gradient back through."""
        return self.runs[0].truncate

    @property
    def trains_on_shorter(self) -> bool:
        """Whether training sees shorter sequences than validation and the probe do."""
        shortest, length = self.config.get("task.min_length"), self.config.get(LENGTH)
        if isinstance(shortest, int) and isinstance(length, int) and shortest < length:
            return True
        return self.config.get("training.curriculum", "[]") != "[]"

    @cached_property
    def val_loss(self) -> float:
        return median(run.val_loss for run in self.runs)

    @cached_property
    def rank(self) -> tuple[float, float]:
        """Sorts the better group first, by validation alone: the share solved, then the median loss."""
        loss = math.inf if math.isnan(self.val_loss) else self.val_loss
        return -self.solved / max(len(self.ended), 1), loss

    @property
    def profiles(self) -> list[Profiles]:
        return [run.profiles for run in self.runs if run.profiles]


def at_best_rates(groups: Iterable[Group]) -> list[Group]:
    """One group for each setting: the best by validation of those that differ only in their rate."""
    rates = group_by(groups, lambda group: group.apart_from(RATE))
    return [min(same, key=lambda group: (not group.ended, group.rank)) for same in rates]


def pooled(groups: Sequence[Group], *swept: str) -> Group:
    """A group that stands for `groups` as one line over `swept`. It keeps what they have in common."""
    changing, first = varying(groups) | set(swept), groups[0]
    parts = first.name_parts.items()
    return Group(
        {key: value for key, value in first.config.items() if key not in changing},
        [run for group in groups for run in group.runs],
        name_parts={
            key: part
            for key, part in parts
            if key not in changing and all(group.name_parts.get(key) == part for group in groups)
        },
    )


def varying(groups: Sequence[Group]) -> set[str]:
    """The keys on which `groups` do not all agree."""
    return differing([group.config for group in groups])


def median(values: Iterable[float]) -> float:
    """The median of the values that are not nan, or nan."""
    known = [value for value in values if not math.isnan(value)]
    return float(np.median(known)) if known else math.nan
