"""Ctrl-C, SIGTERM and a cluster's pre-emption signal."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)

requested_stops: list[int] = []
"""The signals that have asked this process to stop. Their exception alone is not enough: Python drops one
that is raised in a finaliser, as during garbage collection, and a library may catch it."""


class Interrupted(BaseException):
    """A signal asked the process to stop.

    Not a KeyboardInterrupt or a SystemExit, which Lightning would turn into other exit statuses.
    """

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def interrupt(number: int, _: Any = None) -> None:
    requested_stops.append(number)
    raise Interrupted(number)


def stop_if_requested() -> None:
    if requested_stops:
        raise Interrupted(requested_stops[0])


def set_handlers(handlers: Mapping[signal.Signals, Any]) -> dict[signal.Signals, Any]:
    """Install handlers and return those that they replace. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number, handler in handlers.items()}


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` on Ctrl-C and SIGTERM, unless a launcher has a handler of its own.

    If that exception gets lost, it is raised again when such a block next begins or ends.
    """
    outermost = interrupt not in map(signal.getsignal, STOPS)
    plain: tuple[Callable[..., Any] | int, ...] = (signal.SIG_DFL, signal.default_int_handler)
    before = set_handlers({number: interrupt for number in STOPS if signal.getsignal(number) in plain})
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if isinstance(lost.exc_value, Interrupted) else report(lost)
    try:
        stop_if_requested()
        yield
        stop_if_requested()
    finally:
        sys.unraisablehook = report
        set_handlers(before)
        if outermost:
            requested_stops.clear()
