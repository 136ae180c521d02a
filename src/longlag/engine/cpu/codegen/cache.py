"""Compiled code on disk, by content. An entry that is damaged or cannot be written only costs time."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs


def directory() -> Path:
    return Path(os.environ.get("LONGLAG_CACHE") or platformdirs.user_cache_dir("longlag")) / "kernels"


@functools.cache
def source_digest(folder: Path) -> str:
    """Changes whenever a Python file of the folder does."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, or else those that `build` makes."""
    name = hashlib.sha256(key.encode()).hexdigest()
    path = directory() / name

    def seal(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == seal(stored[32:]):
            return stored[32:]
    content = build()
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(seal(content) + content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return content
