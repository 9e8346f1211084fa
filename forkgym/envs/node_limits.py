"""Limits on heavy work, such as sandboxed commands, that hold for all a run's processes on a node.

If each of a node's Ray workers had the whole limit to itself, they would overload the node, and a
test that then ran out of time would count as the model's failure.

Each place under a limit is a lock on one byte of an empty file. The system frees the locks of a
process that dies. A run of a single process needs no file.
"""

import asyncio
import contextlib
import functools
import os
import random
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from forkgym.core.errors import UsageError
from forkgym.core.task import derive_seed

_LONGEST_PAUSE_SECONDS = 0.04
_BYTES = 2**62
_jitter = random.Random()
"""Apart from the global generator, which an environment may have seeded."""
_run: str | None = None
_held: set[int] = set()
"""The bytes that this process has locked. The system would grant it these a second time."""
_locking = threading.Lock()


@contextlib.contextmanager
def shared_by(run: str) -> Iterator[None]:
    """Inside this context, share all limits with the node's other processes that name this run."""
    global _run
    before = _run
    if sys.platform != "win32":  # it has no such locks
        _lock_file()
        _run = run
    try:
        yield
    finally:
        _run = before


class NodeLimit:
    """Lets only `size` pieces of one kind of work run at once.

    Async code holds a `place`, and blocking code a `blocking_place`. A limit is used in one way.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._threads, self._first_thread = threading.Semaphore(size), threading.Lock()
        self._tasks: weakref.WeakKeyDictionary[
            asyncio.AbstractEventLoop, tuple[asyncio.Semaphore, asyncio.Lock]
        ] = weakref.WeakKeyDictionary()

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Wait for a place, and hold it inside this context."""
        loop = asyncio.get_running_loop()
        if loop not in self._tasks:
            self._tasks[loop] = asyncio.Semaphore(self._size), asyncio.Lock()
        own_places, first_in_line = self._tasks[loop]
        async with own_places:
            with contextlib.ExitStack() as held:
                async with first_in_line:
                    while not self._try_to_take(held):
                        await asyncio.sleep(_pause())
                yield

    @contextlib.contextmanager
    def blocking_place(self) -> Iterator[None]:
        """The blocking form of `place`."""
        with self._threads, contextlib.ExitStack() as held:
            with self._first_thread:
                while not self._try_to_take(held):
                    time.sleep(_pause())
            yield

    def _try_to_take(self, held: contextlib.ExitStack) -> bool:
        """Take one of the node's places, if any is free, until `held` is closed."""
        if _run is None:
            return True
        first = derive_seed(_run, self._name) % _BYTES
        for byte in range(first, first + self._size):
            if _try_to_lock(byte):
                held.callback(_unlock, byte)
                return True
        return False


def _pause() -> float:
    return _jitter.uniform(0, _LONGEST_PAUSE_SECONDS)


def _try_to_lock(byte: int) -> bool:
    import fcntl  # not on Windows, where this module is imported too

    with _locking:
        if byte in _held:
            return False
        try:
            fcntl.lockf(_lock_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):  # systems differ in which they raise
            return False
        _held.add(byte)
        return True


def _unlock(byte: int) -> None:
    import fcntl

    with _locking:
        fcntl.lockf(_lock_file(), fcntl.LOCK_UN, 1, byte)
        _held.remove(byte)


@functools.cache
def _lock_file() -> int:
    """Open the user's lock file for good, since closing it would free all this process's locks.

    It is not in the cache folder, which several nodes may share.
    """
    path = Path(tempfile.gettempdir(), f"forkgym-limits-{os.getuid()}")
    advice = "Remove it, or set TMPDIR to a folder of your own on each node."
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise UsageError(f"Cannot open {path} ({error.strerror}). {advice}") from None
    if os.fstat(descriptor).st_uid != os.getuid():
        os.close(descriptor)
        raise UsageError(f"{path} belongs to another user. {advice}")
    return descriptor
