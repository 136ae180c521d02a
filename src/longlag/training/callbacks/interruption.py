"""The callback that saves a run before a signal stops it."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch

from longlag.training.signals import STOPS, interrupt, requested_stops, set_handlers

# submitit requeues a job from its handler of SIGUSR2, and lets SIGTERM pass.
SIGNALS = (*STOPS, *([signal.SIGUSR2] if hasattr(signal, "SIGUSR2") else []))


class SaveOnSignal(pl.Callback):
    """Holds a signal back until the step is whole, saves, and then hands it to the handler that it was for.

    A second Ctrl-C does not wait.
    """

    def __init__(self, save: Callable[[pl.Trainer], None]) -> None:
        self.save = save
        self._handlers: dict[Any, Any] = {}
        self._held: list[int] = []

    @contextmanager
    def holding(self) -> Iterator[None]:
        handled = [number for number in SIGNALS if callable(signal.getsignal(number))]
        self._handlers = set_handlers(dict.fromkeys(handled, self._hold))
        self._held += requested_stops
        try:
            yield
        finally:
            set_handlers(self._handlers)
            # If training raised, no step will hand these on, and a sweep must stop all the same.
            requested_stops.extend(
                n for n, handler in self._handlers.items() if handler is interrupt and n in self._held
            )

    def on_train_start(self, *_: Any) -> None:
        # Lightning has just added a handler of its own, which would stop the run unsaved.
        set_handlers(dict.fromkeys(self._handlers, self._hold))

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, __: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        if trainer.world_size > 1:
            number = torch.tensor(max(self._held, default=0), device=trainer.strategy.root_device)
            torch.distributed.all_reduce(number, torch.distributed.ReduceOp.MAX)
            self._held = self._held or ([int(number)] if number else [])
        if self._held:
            self.save(trainer)
            self.hand_on()

    def hand_on(self) -> None:
        while self._held:
            number = self._held.pop(0)
            self._handlers.get(number, interrupt)(number, None)

    def _hold(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and number in self._held:
            interrupt(number)
        self._held.append(number)
