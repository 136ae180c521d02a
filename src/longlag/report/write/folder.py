"""Puts a command's files into a folder that may hold the user's own, and replaces only what longlag wrote."""

import base64
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from longlag.errors import LonglagError
from longlag.report.text import listed
from longlag.runs.atomic import replacing

RECORD = ".longlag-written"
"""A line for each version of a file that longlag has put in the folder: its SHA-256 and its name."""

_PAGE_MARK = b'img-src data:; style-src \'unsafe-inline\'">\n<link rel="icon" href="data:,">'
# How the tables that longlag writes begin, by name.
_TABLE_STARTS = {
    r"summary\.csv": rb"group,cell,task,[^\n]*,log10_gradient_after,horizon,decay_per_step\r\n",
    r"summary\.tex": rb"% Written by longlag report\.",
    r"scalars\.json": rb'\{\n  "gradient_flow/decay_per_step": ',
    r"curves\.parquet": rb"(?s)PAR1.*gradient_flow/unit",
    r".*\.predictions\.csv": (
        rb"(run,)?(source,(prediction,probability(,label)?(,text)?|loss,next_notes|"
        rb"bits_per_character,next_character)|made_at,last_value,forecast,actual)\r\n"
    ),
}


def write_files(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """Write `files` by their names relative to `folder`. None removes the file of an earlier call.

    If any would replace a file that longlag did not write, or that was edited since, nothing is written.
    """
    try:
        record = _read_record(folder)
        present = [name for name in files if os.path.lexists(folder / name)]
        ours = {name for name in present if _is_ours(folder, name, record)}
        if taken := [name for name in present if name not in ours and files[name] is not None]:
            raise LonglagError(
                f"{folder} has {listed(taken)}, which longlag did not write or which changed since. Nothing "
                f"was written. Move {'it' if len(taken) == 1 else 'them'}, or name another folder with --out."
            )
        new = {name: content for name, content in files.items() if content is not None}
        folder.mkdir(parents=True, exist_ok=True)
        # The record only grows, and comes first, so that a kill or a second report leaves no file unknown.
        kept = {_entry(name, (folder / name).read_bytes()) for name in ours}
        entries = kept | {_entry(name, content) for name, content in new.items()}
        if added := sorted(entries - record):
            with (folder / RECORD).open("a", encoding="utf-8") as file:
                file.write("\n" + "\n".join(added))
        for name, content in new.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with replacing(folder / name) as partial:
                partial.write_bytes(content)
        for name in ours - new.keys():
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise LonglagError(
            f"Cannot write in {folder}: {error.strerror or error}. Name another folder with --out."
        ) from error


def _read_record(folder: Path) -> set[str]:
    path = folder / RECORD
    return set(path.read_text("utf-8", "replace").splitlines()) if path.exists() else set()


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()} {name!a}"


def _is_ours(folder: Path, name: str, record: set[str]) -> bool:
    path = folder / name
    if not path.is_file():
        return False
    if any(line.endswith(f" {name!a}") for line in record):
        return _entry(name, path.read_bytes()) in record
    return _looks_ours(folder, path)


def _looks_ours(folder: Path, path: Path) -> bool:
    """Judges by content a file that is not on record: version 0.1.0 kept none, and a copy may lose it."""
    content = path.read_bytes()
    if path.suffix == ".html":
        return _PAGE_MARK in content[:1000]
    if path.suffix == ".png":  # each figure is also embedded in its page
        embedded = b'src="data:image/png;base64,%s"' % base64.b64encode(content)
        pages = (page for page in folder.glob("*.html") if page.is_file() and _looks_ours(folder, page))
        return any(embedded in page.read_bytes() for page in pages)
    if path.suffix == ".pdf":  # matplotlib dates a PDF unless it is told not to, as longlag does
        png = path.with_suffix(".png")
        undated = b"/Creator (Matplotlib" in content and b"/CreationDate" not in content
        return undated and png.is_file() and _looks_ours(folder, png)
    return any(
        re.fullmatch(name, path.name) and re.match(start, content) for name, start in _TABLE_STARTS.items()
    )
