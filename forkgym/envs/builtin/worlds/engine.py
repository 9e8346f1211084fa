"""A world's engine, in a process that is reused while it works and ended when it does not.

The engines keep their state in globals, and can hang where Python cannot stop them.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import weakref
from asyncio.subprocess import DEVNULL, PIPE, Process
from pathlib import Path
from typing import Any

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import CrashError, EnvError, UsageError
from forkgym.envs import resource_pool
from forkgym.envs.sandbox.base import slot

SECONDS = 120.0
"""The default deadline for one call to an engine."""
_SECONDS_TO_END = 5


class Engine:
    """A client that calls the methods of the class `name` in `host.py`, in another process.

    It holds that process from `begin` until `release`.
    """

    def __init__(self, name: str, seconds: float = SECONDS) -> None:
        self.name, self.seconds = name, seconds
        self._host: _Host | None = None
        self._opening: tuple[Any, ...] = ()
        self._commands: list[str] = []

    async def begin(self, method: str, *arguments: Any) -> Any:
        """Make a call that does not depend on earlier ones, so that any process can take it."""
        self._opening, self._commands = (method, *arguments), []
        async with slot():  # waiting for a core does not count towards the deadline
            self._host = self._host or resource_pool.take((_Host, self.name))
            if self._host:
                with contextlib.suppress(EnvError):  # it may have died while it was idle
                    return await self._ask(method, *arguments)
            self._host = await _Host.start(self.name)
            return await self._ask(method, *arguments)

    async def step(self, command: str) -> Any:
        """Send a command to the game that `begin` started.

        Raises:
            CrashError: If this command also breaks a new engine, and so is the model's doing.
            EnvError: If the engine has failed for any other reason.
        """
        try:
            return await self._step(command)
        except EnvError as error:
            failure = str(error)
        if await self._fails_again(command):
            raise CrashError(failure)
        raise EnvError(failure)

    async def _fails_again(self, command: str) -> bool:
        """Whether a new engine plays the game so far, and then fails on this command too."""
        earlier = self._commands
        try:
            await self.begin(*self._opening)
            for each in earlier:
                await self._step(each)
        except EnvError:
            return False
        try:
            await self._step(command)
        except EnvError:
            return True
        return False

    async def _step(self, command: str) -> Any:
        async with slot():
            moment = await self._ask("step", command)
        self._commands.append(command)
        return moment

    def release(self) -> None:
        """Hand the process back to the pool, for a later episode to reuse."""
        if self._host:
            resource_pool.keep((_Host, self.name), self._host, self._host.end)
            self._host = None

    async def _ask(self, *call: Any) -> Any:
        host, self._host = self._host, None
        assert host is not None
        try:
            answer = await host.ask(call, self.seconds)
            if "refusal" in answer:
                raise UsageError(f"{self.name}: {answer['refusal']}")
            if "error" in answer:
                # Never a DeadlineError, which would end the episode as the agent's failure.
                raise EnvError(f"{self.name}'s engine failed: {answer['error']:.500}")
        except BaseException:
            # End the process on cancellation too, or the next call would read this call's answer.
            await uninterrupted(host.end())
            raise
        self._host = host
        return answer["value"]


async def ask_once(name: str, method: str, *arguments: Any, seconds: float = SECONDS) -> Any:
    """Make one call to the engine `name` outside any episode, and release its process."""
    engine = Engine(name, seconds)
    try:
        return await engine.begin(method, *arguments)
    finally:
        engine.release()


class _Host:
    """A running `host.py` process, which answers each line of JSON with another."""

    def __init__(self, process: Process) -> None:
        self._process = process
        # This ends the process of an environment that is never closed, or a spare outside a run.
        weakref.finalize(self, _signal, process, signal.SIGTERM)

    @classmethod
    async def start(cls, name: str) -> "_Host":
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", Path(__file__).with_name("host.py"), name),
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                env=os.environ | {"PYTHONHASHSEED": "0"},  # the engines iterate over sets
                start_new_session=True,
                limit=2**26,
            )
        except OSError as error:
            raise EnvError(f"{name}'s engine did not start: {error}.") from None
        return cls(process)

    async def ask(self, call: object, seconds: float) -> dict[str, Any]:
        calls, answers = self._process.stdin, self._process.stdout
        assert calls is not None and answers is not None
        try:
            async with asyncio.timeout(seconds):
                calls.write(json.dumps(call).encode() + b"\n")
                return dict(json.loads(await answers.readuntil()))
        except TimeoutError:
            return {"error": f"it gave no answer in {seconds:g} s (see engine_seconds)."}
        except (asyncio.IncompleteReadError, OSError):
            return {"error": "its process ended."}

    async def end(self) -> None:
        _signal(self._process, signal.SIGTERM)
        try:
            await asyncio.wait_for(self._process.wait(), _SECONDS_TO_END)
        except TimeoutError:
            _signal(self._process, signal.SIGKILL)
            await self._process.wait()


def _signal(process: Process, number: int) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
