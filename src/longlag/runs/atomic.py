"""Writes that leave either the old file or the new one, also after a kill or on a full disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.longlag.partial")
    partial.unlink(missing_ok=True)  # if it were a link, writing would change the file behind it
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_tail(path: Path, offset: int, content: bytes) -> None:
    """Replace what follows the first `offset` bytes. These stay whole, but a kill can cut `content` short."""
    try:
        with path.open("r+b") as file:
            file.truncate(offset)
            file.seek(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        os.truncate(path, offset)
        raise
