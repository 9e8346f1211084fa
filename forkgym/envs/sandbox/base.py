"""The `Sandbox` base class. Its subclasses differ only in how they start Python."""

import abc
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

from forkgym.core.concurrency import run_sync, uninterrupted
from forkgym.core.errors import EnvError, UsageError
from forkgym.envs.node_limits import NodeLimit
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
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_commands = NodeLimit("commands", 2 * (_CORES or 1))
_working: set[tuple[str, ...]] = set()
"""The command lines that have passed `Sandbox.check`."""


def slot() -> AbstractAsyncContextManager[None]:
    """Hold this around a command. Two per core run at once on a node, which bounds their memory."""
    return _commands.place()


class Sandbox(abc.ABC):
    """A runner for commands that a model wrote, each in a fresh folder and under limits.

    A command's failure is reported in its `Result`. Only a failure of the sandbox itself raises.
    To add another kind of sandbox, write a subclass with a `python` method.

    Args:
        limits: The limits on each command. The default is `Limits()`.
        packages: The installed distributions that commands need to import, such as `["numpy"]`.

    Example:
        result = Bubblewrap().run(["python", "-c", code], files={"data.csv": text})
    """

    confined = True
    advice = ""
    """The advice that is added to the error message when the sandbox does not start."""

    def __init__(self, limits: Limits | None = None, packages: Sequence[str] = ()) -> None:
        self.limits = limits or Limits()
        self.packages = (packages,) if isinstance(packages, str) else tuple(packages)

    @abc.abstractmethod
    def python(self, limits: Limits) -> list[str]:
        """Build the host's command line that starts a confined Python.

        That Python should be the first process of its namespace, and have an empty `/tmp` to write
        to.

        Args:
            limits: The limits of the command that is about to run.

        Returns:
            The words of a command line that passes its standard streams on to Python.
        """

    def variables(self) -> Mapping[str, str]:
        """The environment variables with which the command line from `python` is started."""
        return os.environ

    def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = "",
        files: Files | None = None,
        limits: Limits | None = None,
    ) -> Result:
        """Run a command in a new sandbox, and wait for it to end.

        Args:
            command: A list of words, or a string, which is run as a line for `sh`.
            stdin: The command's standard input.
            files: The files that the working folder starts with, by relative path.
            limits: Limits for this command, in place of the sandbox's.

        Returns:
            The command's output and exit code, and the files that it left.

        Raises:
            UsageError: If the sandbox cannot run Python on this machine.
            EnvError: If the sandbox itself fails.
            ValueError: If `command` is an empty list, or a file has a bad path or content.

        Example:
            result = Bubblewrap().run("sort names.txt > sorted.txt", files={"names.txt": text})
            print(result.files["sorted.txt"].text)
        """
        return run_sync(self.arun(command, stdin=stdin, files=files, limits=limits))

    async def arun(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = "",
        files: Files | None = None,
        limits: Limits | None = None,
    ) -> Result:
        """The async form of `run`."""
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
        """Start a command to exchange input and output with, and stop it when the block ends.

        With `collect`, the command's result has the files that it leaves. `clock` chooses what the
        time limit covers.
        """
        words = ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
        if not words:
            raise ValueError("the command is empty")
        limits = limits or self.limits
        process = Process(limits, as_folder(files or {}), self.confined)
        _python, _flag, *program = guest.command("frames", "meter", "confine", "supervisor")
        # -S skips `site`, which is slow, and whose hooks may leave output on the stream.
        supervisor = ["-I", "-S", *program]
        try:
            launch = process.launch([*self.python(limits), *supervisor], self.variables())
            await uninterrupted(launch)
            await process.begin(words, _VARIABLES, collect, clock)
            yield process
        finally:
            await uninterrupted(process.close())

    async def check(self) -> None:
        """Raise a `UsageError` that says what to do if the sandbox cannot run Python here."""
        if sys.platform == "win32":
            raise UsageError("Running a model's code needs Linux. On Windows, use WSL 2.")
        if (key := tuple(self.python(self.limits))) in _working:
            return
        try:
            async with slot():
                if key in _working:
                    return
                trial = ["python", "-P", "-c", "import json"]
                async with self.open(trial, limits=Limits()) as process:
                    result = await process.finish()
            if result.ending:
                raise EnvError(f"Python failed in the sandbox: {result.stderr or result.ending}")
        except EnvError as error:
            raise UsageError(f"{error} {self.advice}".strip()) from None
        _working.add(key)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a sandbox holds no episode state, so forks can share it


class Unconfined(Sandbox):
    """A runner with no isolation, which takes the same arguments as `Sandbox`.

    Code runs with your rights, and can read your files and the hidden tests.

    Example:
        result = Unconfined().run(["python", "-c", "print(6 * 7)"])
    """

    confined = False

    def python(self, limits: Limits) -> list[str]:
        return [sys.executable]

    def variables(self) -> Mapping[str, str]:
        return {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath])}
