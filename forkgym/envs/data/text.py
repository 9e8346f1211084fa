"""Read a file's bytes as lines of text."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from charset_normalizer.utils import identify_sig_or_bom

from forkgym.core.errors import UsageError

MAX_BYTES = 2**30
"""The size limit of one line, a JSON document, or a whole task file. A corpus is streamed."""

_UNREADABLE = re.compile("[\0\udc80-\udcff]")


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


def read_lines(
    file: IO[bytes], name: str | os.PathLike[str], limit: int | None = None
) -> Iterator[str]:
    """Yield a file's lines as text, with every kind of line ending read as a newline.

    The encoding is UTF-8, or what a byte order mark says. No other encoding is guessed, since a
    guess can misread a short file without any sign of it.
    """
    encoding, _ = identify_sig_or_bom(start_of(file))
    text = io.TextIOWrapper(file, encoding or "utf-8", errors="surrogateescape")
    number, size = 1, 0
    try:
        while line := text.readline(MAX_BYTES + 1):
            # A given limit is for the whole file. Without one, each line is limited by itself.
            size = size + len(line) if limit else len(line)
            if size > (limit or MAX_BYTES):
                raise too_large(name, limit or MAX_BYTES)
            if _is_unreadable(line):
                raise UnicodeError
            # A byte order mark may start each file that was joined into this one.
            yield line.lstrip("\ufeff")
            number += 1
    except UnicodeError:
        raise UsageError(
            f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
        ) from None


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
