"""From a file's bytes to its lines."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from forkgym.core.errors import UsageError

MAX_BYTES = 2**30
"""Of one line, of a JSON document, and of a whole task file; a corpus is read in a stream."""

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_UNREADABLE = re.compile("[\0\udc80-\udcff]")


@contextmanager
def unzipped(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, gzipped or not. A failure to read them names the file."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield gzip.GzipFile(fileobj=file) if zipped else file  # type: ignore[misc]
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}.") from error


def start_of(file: IO[bytes]) -> bytes:
    """Without consuming it, since the file may be a pipe."""
    return bytes(file.peek(8)[:8])  # type: ignore[attr-defined]


def read_lines(
    file: IO[bytes], name: str | os.PathLike[str], limit: int | None = None
) -> Iterator[str]:
    """UTF-8, or what a byte order mark says, with every line ending as a newline.

    No other encoding is guessed.
    """
    start = start_of(file)
    encoding = next((kind for marks, kind in _MARKS if start.startswith(marks)), "utf-8-sig")
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    number, size = 1, 0
    try:
        while line := text.readline(MAX_BYTES + 1):
            size = len(line) + (size if limit else 0)
            if size > (limit or MAX_BYTES):
                raise too_large(name, limit or MAX_BYTES)
            if "\0" in line or (not line.isascii() and _UNREADABLE.search(line)):
                raise UnicodeError
            yield line.lstrip("\ufeff")  # a mark starts each file that was joined into this one
            number += 1
    except UnicodeError:
        raise UsageError(
            f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
        ) from None


def decode_text(data: bytes, name: str | os.PathLike[str]) -> str:
    return "".join(read_lines(io.BufferedReader(io.BytesIO(data)), name))


def too_large(name: str | os.PathLike[str], limit: int) -> UsageError:
    return UsageError(f"{name} is over the limit of {limit >> 20} MiB.")
