"""One command in a sandbox, as forkgym sees it."""

import asyncio
import contextlib
import marshal
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from forkgym.core.errors import EnvError
from forkgym.core.settings import Settings
from forkgym.envs.sandbox.files import File, Folder, next_time
from forkgym.envs.sandbox.guest import frames
from forkgym.envs.sandbox.guest.meter import PATIENCE

_GRACE_SECONDS = 10
_START_SECONDS = 120

Clock = Literal["run", "lines", "line"]
"""What `limits.seconds` covers. `lines` and `line` are for a command that says one line and then
one for each that it is sent: they cover all its answers, or each, and never its wait for forkgym.
"""


class Limits(Settings):
    """For one command, with all the processes that it starts."""

    seconds: float = Field(10, gt=0)
    """Time spent waiting for a busy core is not counted."""
    memory_mb: int = Field(1024, ge=64)
    processes: int = Field(32, ge=1)
    """At one time. Threads count too."""
    disk_mb: int = Field(64, ge=1, le=1024)
    """For any file, and for all together."""
    output_kb: int = Field(1024, ge=1)


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    exit_code: int
    """Negative for a signal."""
    stopped: str | None
    """The limit that ended it: `time`, `memory`, `processes`, `disk` or `output`."""
    files: Folder
    """The working folder afterwards. If the command was stopped, as it was before."""

    @property
    def ending(self) -> str:
        """In words for a model; empty if all went well."""
        if self.stopped:
            return f"stopped: over the {self.stopped} limit"
        return f"exit code {self.exit_code}" if self.exit_code else ""


class Process:
    """A running command. Its output is read as it is asked for."""

    def __init__(self, limits: Limits, files: Folder, confined: bool) -> None:
        self._limits, self._before, self._confined = limits, files, confined
        self._launcher: asyncio.subprocess.Process | None = None
        self._output = {frames.OUTPUT: bytearray(), frames.ERRORS: bytearray()}
        self._after: Folder = {}
        self._clock = next_time(files)
        self._collect = self._ready = False
        self._header = b""
        self._exit: tuple[int, str] | None = None

    async def launch(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, it has no terminal to type into.
            self._launcher = await asyncio.create_subprocess_exec(
                *command,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            raise EnvError(f"The sandbox did not start: {command[0]}: {error.strerror}.") from None

    async def begin(
        self, command: list[str], variables: Mapping[str, str], collect: bool, clock: Clock
    ) -> None:
        limits, self._collect = self._limits, collect
        job = {
            "command": command,
            "variables": dict(variables),
            "files": {name: tuple(file) for name, file in self._before.items()},
            "collect": collect,
            "clock": clock,
            "limits": {
                "seconds": limits.seconds,
                "memory": limits.memory_mb << 20,
                "processes": limits.processes,
                "disk": limits.disk_mb << 20,
                "output": limits.output_kb << 10,
            },
        }
        self._write(frames.JOB, marshal.dumps(job, 4))
        await self._advance()

    def send(self, data: bytes) -> None:
        """To its standard input."""
        self._write(frames.INPUT, data)

    async def read_line(self) -> bytes | None:
        """The next line of its standard output; None once it has ended."""
        buffer, searched = self._output[frames.OUTPUT], 0
        while (end := buffer.find(b"\n", searched)) < 0:
            if self._exit:
                return None
            searched = len(buffer)
            await self._advance()
        line = bytes(buffer[:end])
        del buffer[: end + 1]
        return line

    async def ask(self, line: bytes) -> bytes | None:
        self.send(line + b"\n")
        return await self.read_line()

    async def finish(self) -> Result:
        """Close its input, and wait for its end."""
        self._write(frames.END_INPUT)
        while not self._exit:
            await self._advance()
        code, stopped = self._exit
        stdout, stderr = (data.decode("utf-8", "replace") for data in self._output.values())
        files = self._after if self._collect and not stopped else self._before
        return Result(stdout, stderr, code, stopped or None, files)

    async def close(self) -> None:
        """Stop it. When this returns, none of its processes is left."""
        if (launcher := self._launcher) is None:
            return
        self._write(frames.STOP)
        self._launcher = None
        assert launcher.stdin is not None
        launcher.stdin.close()
        try:
            await asyncio.wait_for(launcher.communicate(), _GRACE_SECONDS)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
            await launcher.communicate()

    def _write(self, kind: bytes, body: bytes = b"") -> None:
        if (stdin := self._launcher and self._launcher.stdin) and not stdin.is_closing():
            stdin.write(frames.frame(kind, body))

    async def _frame(self) -> tuple[bytes, bytes]:
        assert self._launcher and self._launcher.stdout
        self._header = self._header or await self._launcher.stdout.readexactly(frames.HEADER.size)
        kind, size = frames.HEADER.unpack(self._header)
        body, self._header = await self._launcher.stdout.readexactly(size), b""
        return kind, body

    async def _advance(self) -> None:
        assert self._launcher and self._launcher.stderr
        try:
            try:
                async with asyncio.timeout(max(self._limits.seconds * PATIENCE, _START_SECONDS)):
                    kind, body = await self._frame()
            except TimeoutError:  # it may have been this process that stood still
                kind, body = await asyncio.wait_for(self._frame(), _GRACE_SECONDS)
        except TimeoutError:
            if not self._ready:
                raise EnvError(f"The sandbox did not start in {_START_SECONDS} s.") from None
            self._exit, self._collect = (-9, "time"), False
        except asyncio.IncompleteReadError:
            if self._ready and not self._confined:  # there the command can end its supervisor
                self._exit, self._collect = (-9, ""), False
                return
            said = (await self._launcher.stderr.read()).decode(errors="replace").strip()
            cause = said.splitlines()[-1] if said else "it was ended from outside"
            raise EnvError(f"The sandbox failed: {cause.rstrip('.')}.") from None
        else:
            self._take(kind, body)

    def _take(self, kind: bytes, body: bytes) -> None:
        if kind in self._output:
            self._output[kind] += body
        elif kind == frames.READY:
            self._ready = True
        elif kind == frames.FILE:
            mode, name, data = body.split(b"\0", 2)
            self._after[os.fsdecode(name)] = File(data, int(mode), self._clock)
        elif kind == frames.SAME_FILE:
            self._after[os.fsdecode(body)] = self._before[os.fsdecode(body)]
        elif kind == frames.EXIT:
            code, _, stopped = body.decode().partition(" ")
            self._exit = (int(code), stopped)
