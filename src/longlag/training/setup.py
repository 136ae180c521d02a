"""From a config to a task and a fresh model, with the checks that can be made before training."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longlag.cell import describe
from longlag.config import Config
from longlag.errors import LonglagError
from longlag.models.model import SequenceModel, Sizes, width_for_budget
from longlag.registry import make_task
from longlag.task import Batch, Split, Task


class Setup(NamedTuple):
    """What a run trains and tests."""

    task: Task
    tests: dict[str, Task]
    """The task at each tested length, by the prefix of its results."""
    model: SequenceModel
    curriculum: list[Task]
    """The task at each length of `training.curriculum`."""


def set_up(config: Config, task: Task | None = None) -> Setup:
    if task is None:
        task = make_task(config.task.name, **config.task.options)
    batch = task.batch("train", config.seed, 0)
    _check_batch(task, batch)
    if config.trainer.max_epochs and task.epoch_batches() is None:
        raise LonglagError(f"Task {config.task.name!r} has no epochs. Set trainer.max_steps instead.")
    tests = {"test": task} | {f"test/length_{n}": task.at_length(n) for n in config.test_lengths}
    if config.training.curriculum and task.epoch_batches() is not None:
        raise LonglagError(
            f"training.curriculum needs a task that generates its data; {config.task.name!r} reads its own."
        )
    curriculum = [task.at_length(length) for length in config.training.curriculum]
    sizes = Sizes(task.input_size, task.output_size, not batch.inputs.is_floating_point(), 0)
    if config.model.parameter_budget:
        width = width_for_budget(
            lambda n: build_model(config, sizes._replace(hidden_size=n)), config.model.parameter_budget
        )
    elif config.model.hidden_size:
        width = config.model.hidden_size
    else:
        raise LonglagError("Set model.hidden_size or model.parameter_budget.")
    random.seed(config.seed)
    np.random.seed(config.seed % 2**32)
    torch.manual_seed(config.seed)
    model = build_model(config, sizes._replace(hidden_size=width))
    # A first training batch can be too short to show where the task is scored, and never continues another.
    places: list[tuple[Split, int]] = [("train", 0), ("train", 1), ("val", 0)]
    examples = (task.batch(split, config.seed, step) for split, step in places)
    model.check_fits(examples, truncated=bool(config.training.truncate))
    if (bias := task.output_bias()) is not None:
        model.readout.bias.detach().copy_(bias)
    return Setup(task, tests, model, curriculum)


def build_model(config: Config, sizes: Sizes) -> SequenceModel:
    """A model with fresh weights, as the config describes it."""
    options = config.model.model_dump(exclude={"hidden_size", "parameter_budget", "num_layers", "layers"})
    block = None if config.block.name == "none" else (config.block.name, config.block.options)
    return SequenceModel(sizes, config.layers(), block=block, engine=config.engine, **options)


@contextmanager
def cpu_settings(threads: int | None = None) -> Iterator[None]:
    """Use so many threads, and read subnormal numbers as zero: a vanishing gradient is full of them.

    Threads inherit that mode when they start, so enter this before any other work in torch.
    """
    threads_before, flushed_before = torch.get_num_threads(), torch.tensor(1e-40).mul(1).item() == 0
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads or threads_before)
    try:
        yield
    finally:
        torch.set_num_threads(threads_before)
        torch.set_flush_denormal(flushed_before)


def _check_batch(task: Task, batch: Batch) -> None:
    def expect(holds: object, what: str, got: object) -> None:
        if not holds:
            kind = f" ({got.dtype})" if isinstance(got, Tensor) else ""
            raise LonglagError(f"{type(task).__name__}.batch must return {what}, got {describe(got)}{kind}.")

    expect(isinstance(batch, Batch), "a longlag.Batch", batch)
    for name in ("inputs", "targets", "mask"):
        expect(isinstance(getattr(batch, name), Tensor), f"{name} as a tensor", getattr(batch, name))
    inputs, size = batch.inputs, task.input_size
    if inputs.is_floating_point():
        expect(inputs.shape[2:] == (size,), f"float inputs of shape [batch, time, {size}]", inputs)
    else:
        fits = inputs.dim() == 2 and 0 <= int(inputs.min()) <= int(inputs.max()) < size
        expect(fits, f"integer inputs from 0 to {size - 1}, of shape [batch, time]", inputs)
    rows, time = shape = inputs.shape[:2]
    expect(batch.targets.shape[:2] == shape, f"targets of shape [{rows}, {time}, ...]", batch.targets)
    mask = batch.mask
    expect(mask.shape == shape and mask.dtype == torch.bool, f"a boolean mask, [{rows}, {time}]", mask)
    expect(mask.any(1).all(), "a mask with a scored step in every row", mask)
