"""Tell whether a process is working in a run's folder, without writing to that folder.

The folder's lock says so for certain, but only where it can be seen. Some shared file systems keep
a lock to one host, and a copy of the folder never has it. So a run also leaves a heartbeat.
"""

import contextlib
import json
import socket
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

LOCK, HEARTBEAT = ".lock", ".heartbeat"
_SECONDS_BETWEEN_BEATS = 15
_SECONDS_UNTIL_STALE = 120
"""Long enough for a file system's cache and for two hosts' clocks to differ a little."""


@dataclass(frozen=True)
class Heartbeat:
    """The last sign of life of a process that has not yet left its folder in an orderly way."""

    host: str
    time: float
    is_copy: bool
    """Whether the process was working in another folder, of which this one is a copy."""

    @property
    def is_alive_elsewhere(self) -> bool:
        """Whether another host is working in the folder. For this host, ask `is_locked`."""
        is_fresh = time.time() - self.time < _SECONDS_UNTIL_STALE
        return is_fresh and not self.is_copy and self.host != socket.gethostname()


@contextlib.contextmanager
def beating(folder: Path) -> Iterator[None]:
    """Keep a heartbeat in a folder whose lock this process holds, and remove it at the end."""
    has_ended = threading.Event()

    def keep_beating() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_BEATS):
            _beat(folder)

    _beat(folder)
    thread = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        with contextlib.suppress(OSError):
            (folder / HEARTBEAT).unlink()


def _beat(folder: Path) -> None:
    draft = folder / f"{HEARTBEAT}.draft"
    with contextlib.suppress(OSError):  # a run must not fail for the sake of its viewer
        beat = {"host": socket.gethostname(), "time": time.time(), "lock": _lock_inode(folder)}
        try:
            draft.write_text(json.dumps(beat))
            draft.replace(folder / HEARTBEAT)
        finally:
            draft.unlink(missing_ok=True)


def last_heartbeat(folder: Path) -> Heartbeat | None:
    """The folder's heartbeat, or None if it has none that can be read."""
    try:
        beat = json.loads((folder / HEARTBEAT).read_bytes())
        is_copy = beat["lock"] != _lock_inode(folder)
        return Heartbeat(str(beat["host"]), float(beat["time"]), is_copy)
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _lock_inode(folder: Path) -> int | None:
    """A number that is the same on all hosts which share the folder, and differs in a copy."""
    try:
        return (folder / LOCK).stat().st_ino
    except FileNotFoundError:
        return None


def is_locked(folder: Path) -> bool:
    """Whether a process holds the folder's lock.

    The only way to ask is to take the lock for a moment, which `claim` waits for. It is taken as a
    shared one, so that two who ask do not take each other for a run. `filelock` cannot do that, and
    would create the file.
    """
    try:
        with (folder / LOCK).open("rb") as file:
            if sys.platform == "win32":
                file.read(1)  # Windows refuses to read a locked byte
                return False
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except OSError as error:
        return sys.platform == "win32" and isinstance(error, PermissionError)
    return False
