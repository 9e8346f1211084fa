"""Read a file's bytes as lines of text."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer.utils import identify_sig_or_bom

from forkgym.core.errors import UsageError

MAX_BYTES = 2**30
"""The size limit of one line, a JSON document, or a whole task file. A corpus is streamed."""

_UNREADABLE = re.compile("[\0\udc80-\udcff]")


class EncodingError(UsageError):
    """A file's bytes are not text in the encoding that it is read in."""


@contextmanager
def unzipped(path: Path) -> Iterator[IO[bytes]]:
    """Open a file as bytes, unzipping it if it is gzipped. A failure to read names the file."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield gzip.GzipFile(fileobj=file) if zipped else file  # type: ignore[misc]
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}.") from error


def start_of(file: IO[bytes]) -> bytes:
    """Peek at a file's first bytes without consuming them, since the file may be a pipe."""
    return bytes(file.peek(8)[:8])  # type: ignore[attr-defined]


class _LimitedFile(io.RawIOBase):
    """Counts the bytes that are read from a file, and refuses to read past a limit."""

    def __init__(self, file: IO[bytes], name: str | os.PathLike[str], limit: int) -> None:
        self.bytes_read = 0
        self._file = file
        self._name = name
        self._limit = limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        self.bytes_read += len(data)
        if self.bytes_read > self._limit:
            raise too_large(self._name, self._limit)
        buffer[: len(data)] = data
        return len(data)


def read_lines(
    file: IO[bytes],
    name: str | os.PathLike[str],
    limit: int | None = None,
    encoding: str | None = None,
) -> Iterator[str]:
    """Yield a file's lines as text, with every kind of line ending read as a newline.

    The encoding is what a byte order mark says, or else `encoding`, or else UTF-8. None is guessed,
    since a guess can misread a short file without any sign of it.

    A `limit` is for the bytes of the whole file. Without one, each line is limited by itself.
    """
    marked, _ = identify_sig_or_bom(start_of(file))
    limited = _LimitedFile(file, name, limit or MAX_BYTES)
    source: IO[bytes] = io.BufferedReader(limited)
    if encoding and not marked:
        data = source.read()
        _check_encoding(data, name, encoding)
        source = io.BytesIO(data)
    encoding = marked or encoding or "UTF-8"
    number = 1
    try:
        for line in io.TextIOWrapper(source, encoding, errors="surrogateescape"):
            if _is_unreadable(line):
                raise UnicodeError
            if not limit:
                limited.bytes_read = 0
            # A byte order mark may start each file that was joined into this one.
            yield line.lstrip("\ufeff")
            number += 1
    except UnicodeError:
        shown = encoding.replace("utf_", "UTF-")
        raise EncodingError(
            f"{name}, line {number}: this is not {shown} text. Save the file as UTF-8."
        ) from None


def _check_encoding(data: bytes, name: str | os.PathLike[str], encoding: str) -> None:
    """Refuse an unknown encoding, and one that would garble a UTF-8 file without any error."""
    try:
        "text".encode(encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"Unknown encoding {encoding!r}. Give one of Python's, such as cp1252 or shift_jis."
        ) from None
    if data.isascii() or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        return
    try:
        data.decode("utf-8")
    except UnicodeError:
        return
    raise UsageError(
        f"{name} is UTF-8 text, which encoding = {encoding!r} would garble. Save any other task "
        "file as UTF-8 too, and leave out `encoding`."
    )


def _is_unreadable(line: str) -> bool:
    """Whether a line holds a NUL, or a byte that could not be decoded."""
    if line.isascii():  # the usual case, which needs no regular expression
        return "\0" in line
    return _UNREADABLE.search(line) is not None


def decode_text(data: bytes, name: str | os.PathLike[str]) -> str:
    """Decode bytes as `read_lines` does. `name` is the file's name for error messages."""
    return "".join(read_lines(io.BufferedReader(io.BytesIO(data)), name))


def too_large(name: str | os.PathLike[str], limit: int) -> UsageError:
    """The error for an input that is over a limit of `limit` bytes."""
    return UsageError(f"{name} is over the limit of {limit >> 20} MiB.")
