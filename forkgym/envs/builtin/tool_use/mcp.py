"""`forkgym/MCP-v0`: any MCP server's tools, with the user's tasks and scorer."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import EnvError, UsageError, require, suggest
from forkgym.core.loading import load_object
from forkgym.core.messages import Message, ToolCall, ToolSchema, parameters
from forkgym.core.rewards import Score
from forkgym.core.settings import checked, checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.tool_use.mcp_client import (
    Connection,
    McpServer,
    ServerStoppedError,
    SlowCallError,
    connected,
)
from forkgym.envs.data import fields
from forkgym.envs.data.tasks import load_tasks
from forkgym.envs.registry import register
from forkgym.envs.tool_env import ToolEnv

_SCORER_SECONDS = 600


@register("forkgym/MCP-v0")
class MCP(ToolEnv):
    """Do the task with the tools, then reply with the answer alone."""

    timeout = None  # calls to the server have a separate deadline, `server.timeout`

    @checked_options
    def __init__(
        self,
        *,
        server: Mapping[str, Any] | None = None,
        data: Any = None,
        scorer: str | Callable[..., Any] | None = None,
        tools: Sequence[str] | None = None,
        system_prompt: str | None = None,
        safe_to_fork: bool = False,
    ) -> None:
        """Choose the server, the tasks and the scorer.

        Args:
            server: The fields of `McpServer`, with either a `command` or a `url`.
            data: The source of the tasks. Each row has a `question`, and may list the calls of a
                `setup`, which run before each episode, and of a `solution`, for the oracle.
            scorer: A function `scorer(task, answer, calls, call)`, or `FILE.py:function`. `calls`
                lists the model's calls, and `call(name, arguments)` reaches any of the server's
                tools. Without a scorer, the final answer must equal the row's `answer`, apart
                from case, spacing, quotes or bold marks around it, and full stops at the end.
            tools: The names of the tools to offer. By default all are offered.
            system_prompt: A prompt to use in place of the default one.
            safe_to_fork: Whether the tools only read, so that episodes can fork and run at the
                same time. Otherwise they run one at a time, since they share the server's state.

        Raises:
            UsageError: If the `[mcp]` extra is missing, or an option is not valid.

        Example:
            env = MCP(server={"command": ["python", "server.py"]}, data="tasks.jsonl")
        """
        require("mcp", "MCP", "mcp")
        self.server = checked(McpServer, server or {}, "env_args.server")
        if data is not None:
            self._family.source = data
        if isinstance(scorer, str) and ":" not in scorer:
            raise UsageError(f"env_args.scorer must be FILE.py:function, not {scorer!r}.")
        self.scorer = load_object(scorer) if isinstance(scorer, str) else scorer
        self.wanted = tools
        self.system_prompt = self.system_prompt if system_prompt is None else system_prompt
        self.fork_mode = "copy" if safe_to_fork else "none"
        self.exclusive = not safe_to_fork

    def load_tasks(self) -> Iterable[Mapping[str, Any]]:
        if self._family.source is None:
            raise UsageError("MCP has no tasks of its own. Give --data.")
        return load_tasks(self._family.source)

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        def read(row: Task) -> dict[str, Any]:
            # The other fields stay, for the user's scorer.
            task = {key: value for key, value in row.items() if key not in ("id", "split")}
            task["question"] = fields.needed(row, "question", "prompt", "instruction")
            needs_answer = self.scorer is None
            if needs_answer or fields.first(row, "answer") is not None:
                # A scorer gets the answer as it is. The built-in comparison needs text.
                task["answer"] = row["answer"] if self.scorer else fields.needed(row, "answer")
            for key in ("setup", "solution"):
                calls = fields.records(fields.first(row, key))
                task[key] = [
                    {"name": c["name"], "arguments": dict(c.get("arguments", {}))} for c in calls
                ]
            return task

        return fields.convert(rows, read)

    async def start(self, task: Task) -> str:
        self.calls: list[dict[str, Any]] = []
        self.has_overrun = False
        """Whether a call of the model's timed out, and so may still be troubling the server."""
        if self.exclusive:
            async with connected(self.server) as connection:
                await connection.settle()
                # With no setup to reset the state, only a new server is rid of earlier changes.
                if connection.may_have_changed and not task["setup"]:
                    await connection.close()
        async with connected(self.server) as connection:
            known = parameters(connection.tools)
            for name in self.wanted or ():
                if name not in known:
                    raise UsageError(f"The MCP server has no tool {name!r}. {suggest(name, known)}")
            wanted = known if self.wanted is None else self.wanted
            self.offered = [tool for tool in connection.tools if tool["function"]["name"] in wanted]
            await self._set_up(connection)
        return str(task["question"])

    async def _set_up(self, connection: Connection) -> None:
        """Run the task's `setup` calls, and note that this connection has had them."""
        for call in self.task["setup"]:
            text, failed = await connection.call(**call, only_reads=not self.exclusive)
            if failed:
                raise EnvError(f"The task's own call of {call['name']} failed: {text:.300}")
        self.connection_number = connection.number

    def _tool_schemas(self) -> list[ToolSchema]:
        return self.offered

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        if call.name not in (known := parameters(self.offered)):
            return f"there is no tool {call.name!r}. The tools are: {', '.join(known)}.", True
        try:
            text, failed = await self._call(call.name, call.arguments)
        except SlowCallError:
            self.has_overrun = self.exclusive  # else the call was cancelled, and only read
            text, failed = "it took too long.", True
        except EnvError as error:
            if not (isinstance(error, ServerStoppedError) or self.has_overrun):
                raise
            # A failure and not an error, or a policy could learn to crash its way out of a task.
            self._running().cut = "server_stopped"
            text, failed = "the server stopped.", True
        self.calls.append(
            {"name": call.name, "arguments": call.arguments, "result": text, "failed": failed}
        )
        return text, failed

    async def _call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Call a tool. If it raises for a slow or a stopped server, this call was the cause."""
        if self.exclusive:
            async with connected(self.server) as connection:
                if connection.number != self.connection_number:
                    raise EnvError("The MCP server was started again during the episode.")
                return await self._call_alone(connection, name, arguments)
        with contextlib.suppress(SlowCallError, ServerStoppedError):
            async with connected(self.server) as connection:
                if connection.number != self.connection_number:
                    await self._set_up(connection)
                return await connection.call(name, arguments, only_reads=True)
        # Another episode's call may have been the cause. The tools only read, so try again alone.
        while True:
            async with connected(self.server, spare=True) as spare, spare.alone:
                if not spare.failure:  # the call before this one may have stopped it
                    await self._set_up(spare)
                    return await self._call_alone(spare, name, arguments)

    async def _call_alone(
        self, connection: Connection, name: str, arguments: dict[str, Any]
    ) -> tuple[str, bool]:
        if self.server.command:  # a server that had stopped before must not count against this call
            await connection.check()
        return await connection.call(name, arguments, only_reads=not self.exclusive)

    async def _scorers_call(self, name: str, arguments: dict[str, Any] | None = None) -> str:
        """Call any of the server's tools for the scorer.

        A refusal may follow from the state that the model left, so it is raised as a `RuntimeError`
        of the scorer's, and not as an `EnvError`.
        """
        text, failed = await self._call(name, arguments or {})
        if failed:
            raise RuntimeError(f"The scorer's call of {name} failed: {text:.300}")
        return text

    async def score(self, answer: str) -> Score:
        if self.scorer is None:
            return float(_normalized(answer) == _normalized(self.task["answer"]))
        is_async = inspect.iscoroutinefunction(self.scorer)
        ask = self._scorers_call
        call = ask if is_async else lambda *given: run_sync(ask(*given))
        inputs = (self.task, answer, self.calls, call)
        try:
            score: Score = await self._worker.call(self.scorer, *inputs, timeout=_SCORER_SECONDS)
        except EnvError:
            if not self.has_overrun:
                raise
            return 0.0  # the model's call still holds up the server
        return score

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Reply with the task's `solution` calls, and then with its `answer`."""
        if not task["solution"] and "answer" not in task:
            raise NotImplementedError("the task has neither a solution nor an answer")
        if task["solution"] and messages[-1].role != "tool":
            return Message("assistant", tool_calls=tuple(ToolCall(**c) for c in task["solution"]))
        return Message("assistant", str(task.get("answer", "Done.")))


def _normalized(answer: str) -> str:
    text = " ".join(answer.casefold().split()).rstrip(".")
    wrapped = re.fullmatch(r"""(\*\*|[`"'])(.+)\1""", text)
    return wrapped[2].rstrip(".") if wrapped else text
