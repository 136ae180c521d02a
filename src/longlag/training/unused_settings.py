"""Settings that a run has no use for. A sweep may give them to all its jobs, so none is an error."""

from collections.abc import Iterator

from longlag.config import Config
from longlag.task import Task
from longlag.training.setup import Setup


def unused_settings(config: Config, setup: Setup) -> Iterator[str]:
    """A sentence for each setting that has no effect on this run."""
    model, task = config.model, config.task.name
    if model.dropout and model.num_layers == 1 and config.block.name == "none":
        yield (
            "model.dropout has no effect: it acts between layers, and there is one. "
            "model.output_dropout acts before the read-out."
        )
    if not setup.model.sizes.symbols:
        for name, neutral in (("embedding_size", None), ("embedding_std", 1), ("embedding_dropout", 0)):
            if getattr(model, name) != neutral:
                yield f"model.{name} has no effect: task {task!r} has no integer inputs to embed."
    if config.training.stop_after_solved is not None and not _has_criterion(setup.task):
        yield f"training.stop_after_solved has no effect: task {task!r} has no criterion for being solved."
    training, steps = config.training, config.trainer.max_steps
    if training.curriculum and 0 < steps <= (needed := len(training.curriculum) * training.curriculum_steps):
        yield (
            f"task.length has no effect on training: the curriculum takes {needed} steps, and the run ends "
            f"at {steps}. Lower training.curriculum_steps."
        )
    if 0 < steps < config.scheduler.warmup:
        yield f"scheduler.warmup={config.scheduler.warmup} outlasts the run, which never has the full rate."
    if config.probe.diagnostics and not config.probe.enabled:
        yield "probe.diagnostics has no effect: probe.enabled is false."


def _has_criterion(task: Task) -> bool:
    """A task without one answers None, whatever the results."""
    return task.solved(dict.fromkeys(["loss", *task.metrics()], 1.0)) is not None
