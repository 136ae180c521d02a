"""The learning rate over time: a linear warm-up, and then one of torch's schedulers."""

import math
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from longlag.config import targets
from longlag.config.optimization import AnyScheduler, Decay, Plateau, TargetScheduler
from longlag.errors import LonglagError, unknown

SHAPES = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}
"""From 1 down to 0, as the progress goes from 0 to 1."""


class Schedule:
    """Raises each rate to the scheduler's first one in `warmup` steps. The scheduler starts after that.

    torch's SequentialLR would do the same, but not for ReduceLROnPlateau.
    """

    def __init__(self, section: AnyScheduler, optimizer: Optimizer, run_steps: int) -> None:
        steps, warmup = section.steps or run_steps, section.warmup
        self.section, self.optimizer = section, optimizer
        self.warmup = warmup if isinstance(warmup, int) else round(warmup * steps)
        self.scheduler = _scheduler(section, optimizer, steps - self.warmup)
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self.steps_done = 0
        self._warm_up()

    def step(self) -> None:
        """Set the rates of the next update. Lightning calls this after each one."""
        self.steps_done += 1
        if self.steps_done <= self.warmup:
            self._warm_up()
        elif not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def validated(self, metrics: Mapping[str, Any]) -> None:
        """Show a validation's result to a scheduler that waits for a plateau."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            assert isinstance(self.section, Plateau | TargetScheduler)
            if self.section.monitor not in metrics:
                raise unknown("scheduler.monitor", self.section.monitor, metrics)
            if self.steps_done > self.warmup:
                self.scheduler.step(float(metrics[self.section.monitor]))

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.scheduler.load_state_dict(state["scheduler"])

    def _warm_up(self) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * min((self.steps_done + 1) / max(self.warmup, 1), 1)


def _scheduler(section: AnyScheduler, optimizer: Optimizer, steps: int) -> LRScheduler:
    """What follows the warm-up, for `steps` steps."""
    if isinstance(section, TargetScheduler):
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        scheduler = targets.instantiate("scheduler", section.options, optimizer)
        initial = {float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups}
        if len(initial) < len(set(rates)):  # as OneCycleLR and CyclicLR do, when given one number
            names = ", ".join(group["name"] for group in optimizer.param_groups)
            raise LonglagError(
                f"{section.name} replaces the rates of optimizer.groups with its own. "
                f"Give it a list with a rate for each group, in this order: {names}."
            )
        return scheduler
    if isinstance(section, Plateau):
        options = section.model_dump(exclude={"name", "warmup", "steps", "monitor"})
        return ReduceLROnPlateau(optimizer, **options)
    if isinstance(section, Decay):
        shape, final = SHAPES[section.name], section.final_factor
        return LambdaLR(optimizer, lambda step: final + (1 - final) * shape(min(step / max(steps, 1), 1)))
    return LambdaLR(optimizer, lambda _: 1.0)
