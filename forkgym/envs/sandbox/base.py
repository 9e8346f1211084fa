"""What all sandboxes share. One differs from another only in how it starts Python."""

import abc
import asyncio
import os
import sys
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from forkgym.core.concurrency import run_sync, uninterrupted
from forkgym.core.errors import EnvError, UsageError
from forkgym.envs.sandbox import guest
from forkgym.envs.sandbox.files import Files, as_folder
from forkgym.envs.sandbox.process import Clock, Limits, Process, Result

_VARIABLES = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONNOUSERSITE": "1",
    # Thread pools and their arenas would use up the limits on processes and memory.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",
}
_slots: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]
_slots = weakref.WeakKeyDictionary()
_working: set[tuple[str, ...]] = set()


def slot() -> asyncio.Semaphore:
    """Bounds the commands that run at once, and so their memory, to two for each core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(2 * (cores or 1)))


class Sandbox(abc.ABC):
    """Runs commands that a model wrote, each in a fresh folder and under limits.

        result = Bubblewrap().run(["python", "-c", code], files={"data.csv": text})

    What a command does is in its `Result`. Only a failure of the sandbox itself raises.
    """

    confined = True
    advice = ""
    """What to tell a user for whom it does not start."""

    def __init__(self, limits: Limits | None = None, packages: Sequence[str] = ()) -> None:
        """`packages` are the installed distributions that commands need to import."""
        self.limits = limits or Limits()
        self.packages = (packages,) if isinstance(packages, str) else tuple(packages)

    @abc.abstractmethod
    def python(self, limits: Limits) -> list[str]:
        """The host's command line for a confined Python, with its standard streams passed on.

        It should be the first process of its namespace and have an empty `/tmp` to write to.
        """

    def variables(self) -> Mapping[str, str]:
        """The environment of that command line."""
        return os.environ

    def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = "",
        files: Files | None = None,
        limits: Limits | None = None,
    ) -> Result:
        """A string is a line for the shell. `files` are what the working folder starts with."""
        return run_sync(self.arun(command, stdin=stdin, files=files, limits=limits))

    async def arun(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = "",
        files: Files | None = None,
        limits: Limits | None = None,
    ) -> Result:
        await self.check()
        async with slot(), self.open(command, files=files, limits=limits, collect=True) as process:
            process.send(stdin.encode("utf-8", "replace") if isinstance(stdin, str) else stdin)
            return await process.finish()

    @asynccontextmanager
    async def open(
        self,
        command: str | Sequence[str],
        *,
        files: Files | None = None,
        limits: Limits | None = None,
        collect: bool = False,
        clock: Clock = "run",
    ) -> AsyncIterator[Process]:
        """A command to talk to. With `collect`, its result has the files that it leaves."""
        words = ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
        if not words:
            raise ValueError("the command is empty")
        limits = limits or self.limits
        process = Process(limits, as_folder(files or {}), self.confined)
        # Without `site`, which is slow, and whose hooks may leave output on the stream.
        supervisor = ["-I", "-S", *guest.command("frames", "meter", "confine", "supervisor")[2:]]
        try:
            launch = process.launch([*self.python(limits), *supervisor], self.variables())
            await uninterrupted(launch)
            await process.begin(words, _VARIABLES, collect, clock)
            yield process
        finally:
            await uninterrupted(process.close())

    async def check(self) -> None:
        """Raise a `UsageError` that says what to do if it cannot run Python here."""
        if sys.platform == "win32":
            raise UsageError("Running a model's code needs Linux. On Windows, use WSL 2.")
        if (key := tuple(self.python(self.limits))) in _working:
            return
        try:
            async with slot():
                if key in _working:
                    return
                async with self.open(
                    ["python", "-P", "-c", "import json"], limits=Limits()
                ) as process:
                    result = await process.finish()
            if result.ending:
                raise EnvError(f"Python failed in the sandbox: {result.stderr or result.ending}")
        except EnvError as error:
            raise UsageError(f"{error} {self.advice}".strip()) from None
        _working.add(key)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it holds no state of an episode


class Unconfined(Sandbox):
    """No sandbox: code runs with your rights, and can read your files and the hidden tests."""

    confined = False

    def python(self, limits: Limits) -> list[str]:
        return [sys.executable]

    def variables(self) -> Mapping[str, str]:
        return {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath])}
