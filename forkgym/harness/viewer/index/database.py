"""Where a run's index is kept, and how it is opened."""

import contextlib
import functools
import os
import shutil
import socket
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from forkgym.core.cache import cache_folder
from forkgym.core.errors import UsageError
from forkgym.core.task import digest

_VERSION = 3
"""Raise this when the same tree would be indexed differently. A new schema counts by itself."""
_OLDEST_SQLITE = (3, 34)
"""The first version that can index trigrams."""
_DAYS_KEPT = 14
_SMALL_BYTES, _SPARE_BYTES = 10**8, 5 * 10**9
_SECONDS_FOR_ANOTHER_WRITER = 60
_SCHEMA = resources.files(__package__).joinpath("schema.sql").read_text("utf-8")


def prepare(run_folder: Path, tag_fields: Sequence[str]) -> Path:
    """The path of a run's index, which is made if there is none or it is damaged."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise UsageError(
            f"The viewer needs SQLite 3.34 or later, and this Python has {sqlite3.sqlite_version}. "
            "A Python from uv or conda-forge brings a later one."
        )
    # Two hosts may share a home folder, and SQLite's write-ahead log works only within one.
    name = digest(_VERSION, _SCHEMA, socket.gethostname(), str(run_folder.resolve()), tag_fields)
    path = _home(cache_folder("viewer")) / f"{name}.sqlite"
    try:
        _create(path)
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        remove(path)
        _create(path)
    path.touch()
    return path


def connect(path: Path, *, creates: bool = False) -> sqlite3.Connection:
    """Open an index. The caller begins each transaction, and lets one thread use it at a time."""
    db = sqlite3.connect(
        f"{path.as_uri()}?mode={'rwc' if creates else 'rw'}",
        uri=True,
        timeout=_SECONDS_FOR_ANOTHER_WRITER,
        isolation_level=None,
        check_same_thread=False,
    )
    db.row_factory = sqlite3.Row
    db.execute("PRAGMA foreign_keys = ON")
    db.execute("PRAGMA synchronous = NORMAL")
    return db


@contextlib.contextmanager
def transaction(path: Path, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
    """Yield a connection that sees one state of the index. Its changes are kept whole or not."""
    with removed_if_damaged(path), contextlib.closing(connect(path)) as db, db:
        db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        yield db


@contextlib.contextmanager
def removed_if_damaged(path: Path) -> Iterator[None]:
    """Delete an index that proves to be damaged, so that the next question makes it again."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        remove(path)
        raise UsageError("The run's index was damaged, and will be made again.") from error


def inode(path: Path) -> int | None:
    """A number that changes when an index that is open is deleted or made again."""
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def check_room(path: Path) -> None:
    """Refuse to let a large index fill its disk, which a run may need for its next checkpoint."""
    if path.stat().st_size > _SMALL_BYTES and shutil.disk_usage(path).free < _SPARE_BYTES:
        raise UsageError(
            f"less than {_SPARE_BYTES // 10**9} GB is free at {path.parent}. Make room, or set "
            "$FORKGYM_CACHE to a folder on a larger disk"
        )


def is_damage(error: sqlite3.Error) -> bool:
    """Whether an error means that the index must be made again, unlike that of a full disk."""
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "no such table" in str(error)


def remove(path: Path) -> None:
    """Delete an index with its log."""
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _create(path: Path) -> None:
    with contextlib.closing(connect(path, creates=True)) as db:
        if db.execute("PRAGMA user_version").fetchone()[0]:
            return
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = 1; COMMIT;")


def _home(folder: Path) -> Path:
    """The folder of all indexes, which is made if it is missing.

    Only the user may enter it, since it holds the runs' text. Where the cache cannot be written,
    the indexes last as long as the process.
    """
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return Path(_temporary_home().name)
    _remove_unused(folder)
    return folder


@functools.cache
def _remove_unused(folder: Path) -> None:
    """Once in a process, delete the indexes that have not been opened for long."""
    for path in folder.glob("*.sqlite"):
        with contextlib.suppress(FileNotFoundError):  # another viewer was first
            if time.time() - path.stat().st_mtime > _DAYS_KEPT * 24 * 3600:
                remove(path)


@functools.cache
def _temporary_home() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="forkgym-viewer-")
