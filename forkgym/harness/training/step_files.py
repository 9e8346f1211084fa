"""Append trees and rows to a run's files, without holding up its episodes or its GPUs."""

import asyncio
import contextlib
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from forkgym.core import tree_format
from forkgym.core.concurrency import taking_turns
from forkgym.core.tree import Tree
from forkgym.harness.runs import atomic

_BYTES_A_WRITE = 2**26
_FIRST_PAUSE_SECONDS = 1.0
_PAUSE_OVER_WORK = 9


class Unwritten:
    """Trees that have yet to be appended to a file, in their order."""

    def __init__(self, path: Path, trees: Sequence[Tree]) -> None:
        self._path, self._trees = path, deque(trees)

    async def write(self) -> None:
        """Append all that are left.

        They are encoded on the event loop, a few at a time. On a thread, that would keep the loop
        waiting for Python's interpreter lock after each of its system calls.
        """
        lines, size = [], 0
        async for tree in taking_turns(self._trees):
            lines.append(tree_format.encode(tree))
            size += len(lines[-1])
            if size >= _BYTES_A_WRITE:
                await asyncio.to_thread(atomic.append, self._path, lines)
                lines, size = [], 0
        await asyncio.to_thread(atomic.append, self._path, lines)
        self._trees.clear()

    @contextlib.asynccontextmanager
    async def written_meanwhile(self) -> AsyncIterator[None]:
        """Append trees for as long as this context lasts, in which they must not change.

        That takes a tenth of the time at most, since the model's thread needs the interpreter lock
        to keep its GPU supplied with work.
        """
        has_ended = asyncio.Event()
        writing = asyncio.create_task(self._write_slowly(has_ended))
        try:
            yield
        finally:
            has_ended.set()
            await writing

    async def _write_slowly(self, has_ended: asyncio.Event) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while self._trees:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(has_ended.wait(), pause)
            if has_ended.is_set():
                return
            began = time.monotonic()
            line = tree_format.encode(self._trees.popleft())
            pause = _PAUSE_OVER_WORK * (time.monotonic() - began)
            await asyncio.to_thread(atomic.append, self._path, [line])


async def append_row(path: Path, row: Mapping[str, Any]) -> None:
    await asyncio.to_thread(atomic.append, path, [json.dumps(row).encode()])
