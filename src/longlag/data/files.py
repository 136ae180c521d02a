"""The files behind a path, be it one file, a folder or an archive. Archives are read in memory."""

import codecs
import gzip
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import BytesIO, FileIO
from pathlib import Path, PurePosixPath
from typing import IO

from longlag.data.code_pages import check_western
from longlag.data.notes import note
from longlag.errors import LonglagError

MAX_BYTES = 2**30
"""The most that one data set may hold, unpacked."""
MAX_FILES = 1_000_000
OFFICE_SUFFIXES = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers", ".parquet", ".doc", ".docx", ".rtf", ".pdf")


@dataclass(frozen=True)
class File:
    """One file. `name` is for messages, and `parts` its path below the folder or archive that was named."""

    name: str
    parts: tuple[str, ...]
    size: int
    open: Callable[[], IO[bytes]]
    encoding: str | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.parts[-1].removesuffix(".gz")).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.parts[-1].lower().removesuffix(".gz")).suffix

    @property
    def is_note(self) -> bool:
        """Whether it is one of the notes that come with a data set."""
        return not {"readme", "license", "licence"}.isdisjoint(self.parts[-1].lower().split("."))

    def read(self) -> bytes:
        """The content, unpacked if it is gzipped."""
        with _readable(self.name):
            with self.open() as stream:
                data = stream.read()
            if data.startswith(b"\x1f\x8b"):
                data = _unpacked(gzip.GzipFile(fileobj=BytesIO(data)), self.name)
        return data

    def text(self) -> str:
        """The content as composed Unicode with `\\n` line ends."""
        from bs4.dammit import UnicodeDammit

        if not (data := self.read()):
            return ""
        if self.suffix in OFFICE_SUFFIXES or data.startswith((b"PK\x03\x04", b"{\\rtf")):
            raise LonglagError(
                f"{self} is not plain text. Save a table as CSV or .xlsx, and a document as .txt."
            )
        named = [self.encoding] if self.encoding else []
        decoded = UnicodeDammit(data, user_encodings=[*named, "utf-8", "windows-1252"])
        text = decoded.unicode_markup
        # Beyond these, the library would guess, or put marks in place of what it cannot read.
        if text is None or "\0" in text or len(decoded.tried_encodings) > 2 - len(named):
            raise LonglagError(
                f"{self} is not text in {self.encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
                "Save it as UTF-8, or name its encoding as task.encoding."
            )
        if not named and decoded.original_encoding == "windows-1252":
            check_western(self.name, text)
        return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def list_files(path: Path, suffixes: Collection[str] | None, encoding: str | None = None) -> list[File]:
    """The file at `path`, or the visible files with one of `suffixes` in a folder or archive, by name."""
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise LonglagError(f"Unknown encoding {encoding!r}. Use Python's name, such as cp1251.") from None
    if not path.exists():
        raise LonglagError(f"{path} does not exist (the working directory is {Path.cwd()}).")
    with _readable(str(path)):
        if not path.is_dir() and not path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz")):
            if not path.is_file():
                raise LonglagError(f"{path} is not a regular file. Save the data to one first.")
            check_size(path, path.stat().st_size)
            return [File(str(path), (path.name,), path.stat().st_size, partial(FileIO, path), encoding)]
        found, others, total = [], [], 0
        for count, (parts, size, opener) in enumerate(_walk(path) if path.is_dir() else _members(path)):
            if count >= MAX_FILES:
                raise LonglagError(f"{path} holds over {MAX_FILES:,} files, which is the limit.")
            file = File(f"{path}/{'/'.join(parts)}", parts, size, opener, encoding)
            if any(map(_hidden, parts)):
                continue
            if suffixes is None or file.suffix in suffixes:
                check_size(path, total := total + size)
                found.append(file)
            else:
                others.append(file)
    wanted = " or ".join(filter(None, suffixes or ["data"]))
    if not found:
        hint = f" If you mean {others[0]}, name it." if len(others) == 1 else ""
        raise LonglagError(f"{path} holds no {wanted} file.{hint}")
    leave_out(others, f"it is not a {wanted} file")
    return sorted(found, key=lambda file: file.parts)


def leave_out(files: Sequence[File], reason: str) -> None:
    """Tell the user of files that are not read. Notes need no mention."""
    if names := [file.name for file in files if not file.is_note]:
        note(min(names), f"not read, as {reason}", len(names))


Entry = tuple[tuple[str, ...], int, Callable[[], IO[bytes]]]


def _walk(root: Path) -> Iterator[Entry]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not _hidden(name)]
        here = Path(folder)
        parts = here.relative_to(root).parts
        for name in names:
            if not _hidden(name) and not (here / name).is_fifo():
                yield (*parts, name), (here / name).stat().st_size, partial(FileIO, here / name)


def _members(path: Path) -> Iterator[Entry]:
    check_size(path, path.stat().st_size)
    if path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(BytesIO(path.read_bytes()))
        for info in archive.infolist():
            if not info.is_dir():
                yield PurePosixPath(info.filename).parts, info.file_size, partial(archive.open, info)
        return
    # A compressed tar file can only be read from front to back.
    with tarfile.open(path) as tar:
        for member in tar:
            check_size(path, member.offset + member.size)
            if member.isfile() and (stream := tar.extractfile(member)):
                yield PurePosixPath(member.name).parts, member.size, partial(BytesIO, stream.read())


def _hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _unpacked(stream: gzip.GzipFile, name: str) -> bytes:
    data = BytesIO()
    while chunk := stream.read(2**22):
        data.write(chunk)
        check_size(name, data.tell())
    return data.getvalue()


def check_size(name: object, size: int) -> None:
    if size > MAX_BYTES:
        raise LonglagError(f"{name} holds over {MAX_BYTES:,} bytes, which is the limit. Use a part of it.")


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise LonglagError(f"Cannot read {name}: {str(error).splitlines()[0]}") from None
