"""What the report knows of one run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml

from longlag.report.read.profiles import Profiles
from longlag.runs.format import (
    CONFIG,
    METRICS,
)

T = TypeVar("T")

OUTCOMES = ("finished", "diverged", "failed", "unfinished", "unreadable")
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError, pa.ArrowException)
"""What reading a damaged file raises."""


@dataclass(eq=False)
class Run:
    """One run's directory. `config` and `result` have dotted keys; `damage` has a line for each bad file."""

    path: Path
    status: str = "not started"
    config: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    curves: pd.DataFrame | None = None
    profiles: Profiles | None = None
    typed: dict[str, str] = field(default_factory=dict)
    """The keys and values on the command line that made it."""
    versions: dict[str, str | None] = field(default_factory=dict)
    """Labels of the code of its `cell`, `task` and `training`, and of its `data`. Equal means the same."""
    damage: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        """The status as one of `OUTCOMES`."""
        return self.status if self.status in OUTCOMES else "unfinished"

    @property
    def seed(self) -> Any:
        return self.config.get("seed", self.result.get("seed"))

    @property
    def metrics(self) -> dict[str, float]:
        entries = (key.partition("metrics.") for key in self.result)
        return {name: self.number(f"metrics.{name}") for before, _, name in entries if not before}

    @property
    def solved(self) -> bool:
        return not math.isnan(self.number("solved_at_step"))

    @property
    def val_loss(self) -> float:
        """The best validation loss; infinity if the run diverged, and nan if it has not ended."""
        if self.status != "finished":
            return math.inf if self.status == "diverged" else math.nan
        values = self.curve("val/loss")[1]
        return self.metrics.get("val/loss", float(values.min()) if len(values) else math.nan)

    @property
    def truncate(self) -> float:
        """The number of steps that training sends the gradient back through."""
        steps = self.config.get("training.truncate")
        return steps if isinstance(steps, int) else math.inf

    def number(self, key: str) -> float:
        """A number of result.json, or nan."""
        return _number(self.result.get(key))

    def curve(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which `key` was logged as a finite number, and those numbers."""
        return self._finite_curves.get(key, (np.empty(0), np.empty(0)))

    @cached_property
    def _finite_curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        if self.curves is None:
            return {}
        steps, columns = self.curves["step"].to_numpy(), self.curves.to_numpy().T
        named = zip(self.curves.columns, columns, np.isfinite(columns), strict=True)
        return {key: (steps[finite], values[finite]) for key, values, finite in named}

    def read(self, name: str, reader: Callable[[Path], T]) -> T | None:
        """What `reader` makes of one of the run's files; None if it is absent or damaged."""
        try:
            return reader(self.path / name)
        except FileNotFoundError:
            if self.status == "finished" and name in (CONFIG, METRICS):
                self.damage.append(f"{name} is missing")
        except DAMAGE as error:
            reason = str(error).replace(str(self.path / name), "it").strip().partition("\n")[0][:160]
            self.damage.append(f"{name} cannot be read: {reason}")
        return None


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan
