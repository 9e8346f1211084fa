"""The user's agent: a function or a command that plays one task against a base URL."""

import asyncio
import contextlib
import copy
import inspect
import json
import os
import shutil
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from forkgym.core.concurrency import Worker, uninterrupted
from forkgym.core.crashes import causes_of, error_for
from forkgym.core.errors import CrashError, EnvError, UsageError
from forkgym.core.loading import located
from forkgym.core.task import Task
from forkgym.harness.rollout.capture.server import ANTHROPIC_PATH
from forkgym.harness.rollout.capture.wrong_endpoint import only_own_endpoint

_GRACE_SECONDS = 2.0
_KEPT_BYTES = 2**16
_STDIN, _STDOUT, _STDERR = 0, 1, 2


class CrashAfterRefusal(EnvError):
    """The agent failed, and a refused call may have been the cause."""


class CommandCrash(CrashAfterRefusal, CrashError):
    """The agent's program failed. Its exit status does not tell whether a refusal was the cause."""


def _proxy_exemption() -> dict[str, str]:
    """The variables that keep an agent's calls to its endpoint away from any proxy."""
    exempt = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
    hosts = [host.strip() for host in exempt.split(",") if host.strip()]
    if "*" not in hosts and "127.0.0.1" not in hosts:
        hosts.append("127.0.0.1")
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts))


def _sdk_variables(base_url: str) -> dict[str, str]:
    """The variables that send OpenAI's and Anthropic's SDKs to an episode's endpoint.

    An SDK does not start without a key. The user's own keys stay, since a judge may need them.
    """
    variables = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url)
    variables["ANTHROPIC_BASE_URL"] = base_url + ANTHROPIC_PATH
    if not os.getenv("OPENAI_API_KEY"):
        variables["OPENAI_API_KEY"] = "none"
    if not (os.getenv("ANTHROPIC_API_KEY") or os.getenv("ANTHROPIC_AUTH_TOKEN")):
        variables["ANTHROPIC_API_KEY"] = "none"
    return variables


@dataclass
class Function:
    """Runs an agent that is a Python function of a task and a base URL.

    Each episode has its own thread and event loop, so an agent that blocks holds up no other.
    """

    function: Callable[[Task, str], Any]

    def __post_init__(self) -> None:
        if isinstance(self.function, type):
            raise UsageError("agent is a class. Give an environment with --env.")
        try:
            inspect.signature(self.function).bind("task", "base_url")
        except (TypeError, ValueError):
            raise UsageError(
                "agent must be a function of a task and a base URL, or a command."
            ) from None

    async def __call__(self, task: Task, base_url: str) -> Any:
        # The agent's client runs in this process, and reads these variables when it is made.
        os.environ.update(_proxy_exemption())
        with only_own_endpoint(base_url):
            return await self._play(task, base_url)

    async def _play(self, task: Task, base_url: str) -> Any:
        worker, ended = Worker(), threading.Event()
        cancels: list[Callable[[], object]] = []

        async def awaiting(result: Any) -> Any:
            loop, own = asyncio.get_running_loop(), asyncio.current_task()
            assert own is not None
            cancels.append(lambda: loop.call_soon_threadsafe(own.cancel))
            return await result

        def run() -> Any:
            try:
                result = self.function(copy.deepcopy(task), base_url)
                return asyncio.run(awaiting(result)) if inspect.isawaitable(result) else result
            finally:
                ended.set()

        try:
            return await worker.call(run)
        except Exception as error:
            message = f"The agent failed: {located(error)}"
            if _follows_a_refusal(error):
                raise CrashAfterRefusal(message) from error
            raise error_for(error, message) from error
        finally:
            pending = [] if ended.is_set() else [*cancels]
            for cancel in pending:
                with contextlib.suppress(RuntimeError):  # its loop has just closed
                    cancel()
                await asyncio.to_thread(ended.wait, _GRACE_SECONDS)
            if not ended.is_set():
                worker.abandon()
            worker.stop()


@dataclass
class Command:
    """Runs an agent that is a program.

    The program reads the task as JSON on its input, and prints its reward as its last line.
    """

    words: Sequence[str]

    def __post_init__(self) -> None:
        if not shutil.which(program := self.words[0]):
            hint = ""
            if program.endswith(".py"):
                hint = f"Give {program}:FUNCTION, or the command 'python {program}'."
            raise UsageError(f"agent: there is no program {program!r} to run. {hint}")

    async def __call__(self, task: Task, base_url: str) -> Any:
        variables = os.environ | _proxy_exemption() | _sdk_variables(base_url)
        words = [word.replace("{base_url}", base_url) for word in self.words]
        output = _Output()
        try:
            await uninterrupted(output.start(words, variables))
            output.send(json.dumps(task).encode() + b"\n")
            await output.exited.wait()
        except OSError as error:
            raise EnvError(f"The agent did not start: {error.strerror}.") from None
        finally:
            await uninterrupted(output.stop())
        if output.code:
            ending = f"status {output.code}" if output.code > 0 else f"signal {-output.code}"
            complaint = output.last_line(_STDERR)
            message = f"The agent ended with {ending}: {complaint:.300}"
            if output.code < 0 or output.code == os.EX_TEMPFAIL:
                raise EnvError(message)
            raise CommandCrash(message)
        last_line = output.last_line(_STDOUT)
        try:
            return json.loads(last_line)
        except (ValueError, RecursionError):
            raise CrashError(
                f"The agent must end with its reward as JSON, not {last_line!r:.80}."
            ) from None


class _Output(asyncio.SubprocessProtocol):
    """A child process, with the last bytes of its stdout and stderr.

    Its exit is noticed even while one of its own children still holds those streams open.
    """

    def __init__(self) -> None:
        self.exited, self._drained = asyncio.Event(), asyncio.Event()
        self.code: int | None = None
        self._tails = {_STDOUT: b"", _STDERR: b""}
        self._process: asyncio.SubprocessTransport | None = None

    async def start(self, words: Sequence[str], variables: dict[str, str]) -> None:
        self._process, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: self, *words, env=variables, start_new_session=True
        )

    def send(self, data: bytes) -> None:
        assert self._process is not None
        stdin: Any = self._process.get_pipe_transport(_STDIN)
        if not stdin.is_closing():
            stdin.write(data)
            stdin.close()

    async def stop(self) -> None:
        """Kill the process and its whole process group."""
        if self._process is None:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.get_pid(), signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._drained.wait(), _GRACE_SECONDS)
        self.code = self._process.get_returncode()
        self._process.close()

    def last_line(self, stream: int) -> str:
        return self._tails[stream].decode("utf-8", "replace").strip().rpartition("\n")[2]

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._tails[fd] = (self._tails[fd] + data)[-_KEPT_BYTES:]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()


def _follows_a_refusal(error: BaseException) -> bool:
    """Whether an error or any of its causes has the HTTP status 400 of a refused call."""
    for cause in causes_of(error):
        holders = (cause, getattr(cause, "response", None))
        if any(getattr(h, key, None) == 400 for h in holders for key in ("status_code", "status")):
            return True
    return False
