"""Ctrl-C, SIGTERM and a cluster's pre-emption signal."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    """A signal asked the process to stop.

    Not a KeyboardInterrupt or a SystemExit, which Lightning would turn into other exit statuses.
    """

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def interrupt(number: int, _: Any = None) -> None:
    raise Interrupted(number)


def set_handlers(handlers: Mapping[signal.Signals, Any]) -> dict[signal.Signals, Any]:
    """Install handlers and return those that they replace. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number, handler in handlers.items()}


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` on Ctrl-C and SIGTERM, unless a launcher has a handler of its own."""
    plain: tuple[Callable[..., Any] | int, ...] = (signal.SIG_DFL, signal.default_int_handler)
    before = set_handlers({number: interrupt for number in STOPS if signal.getsignal(number) in plain})
    try:
        yield
    finally:
        set_handlers(before)
