"""Notes on what a reader filled in or passed over: one line for each kind, however many files it concerns."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)
_gathered: ContextVar[dict[str, tuple[str, int]] | None] = ContextVar("notes", default=None)


def note(place: object, what: str, count: int = 1) -> None:
    """Say that `what` holds at `count` places, of which `place` is the first."""
    if (gathered := _gathered.get()) is None:
        log.warning("%s: %s%s.", place, what, f" ({count:,} in all)" * (count > 1))
    else:
        first, before = gathered.get(what, (str(place), 0))
        gathered[what] = first, before + count


@contextmanager
def gathering_notes() -> Iterator[None]:
    """Hold notes back until a reader is done. If it fails, its error is all that the user needs."""
    gathered: dict[str, tuple[str, int]] = {}
    token = _gathered.set(gathered)
    try:
        yield
    finally:
        _gathered.reset(token)
    for what, (place, count) in gathered.items():
        note(place, what, count)
