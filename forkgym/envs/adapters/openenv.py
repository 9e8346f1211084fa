"""`forkgym/OpenEnv-v0`: a client for any OpenEnv server, including `forkgym serve`."""

import contextlib
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveFloat

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import EnvError, UsageError, describe
from forkgym.core.messages import Message, ToolCall, ToolSchema, parameters
from forkgym.core.settings import check_url, checked_options
from forkgym.core.task import Task
from forkgym.envs.adapters.bridge import Bridge
from forkgym.envs.adapters.openenv_dialect import ACT, Dialect, Frame
from forkgym.envs.adapters.openenv_link import Address, Link, Refused
from forkgym.envs.registry import register


@dataclass(eq=False)
class Point:
    """A handle on an episode's state that is saved on the server, for forks to go on from."""

    id: str

    def __deepcopy__(self, memo: object) -> "Point":
        return self  # so that it lives for as long as any copy holds it


@register("forkgym/OpenEnv-v0")
class OpenEnv(Bridge):
    """The environment of an OpenEnv server, or of `forkgym serve`."""

    system_prompt = ""
    timeout = None
    dialect: Dialect | None
    """A third-party server's translator. None for `forkgym serve`, which uses whole messages."""

    @checked_options
    def __init__(
        self,
        *,
        url: str = "",
        token_env: str | None = None,
        system_prompt: str = "",
        observation_field: str | None = None,
        replay: bool = True,
        seconds: PositiveFloat = 300.0,
    ) -> None:
        """Set up a client for a server. No connection is made yet.

        Args:
            url: The server's address, as an HTTP or a WebSocket URL.
            token_env: The name of the environment variable that holds the server's token.
            system_prompt: A system prompt to use in place of the server's.
            observation_field: The field of each observation to show the model. The default is the
                only field, or all fields as JSON. It does not apply to `forkgym serve`.
            replay: Whether to fork by replay. Set it to False, which forbids forks, if steps have
                outside effects. It does not apply to `forkgym serve`.
            seconds: How long to wait for an answer, and for a free session.

        Raises:
            UsageError: If `url` is not a valid address.

        Example:
            env = OpenEnv(url="http://127.0.0.1:8000")
        """
        try:
            check_url(url := re.sub("^ws", "http", url), "env_args.url", "")
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        self.address = Address(url.rstrip("/").removesuffix("/ws"), token_env, seconds)
        self.system_prompt, self.field, self.replay = system_prompt, observation_field, replay
        self.link = Link(self.address)
        self.tools: list[ToolSchema] = []
        self.points: weakref.WeakValueDictionary[str, Point] = weakref.WeakValueDictionary()
        """The points saved on the server that a copy may still go on from."""
        self.saved: set[str] = set()
        """The ids of all the points saved on the server and not yet released."""
        self.resumes: Point | None = None
        """The point that this copy goes on from, until the copy takes its first step."""

    def load_tasks(self) -> Sequence[Mapping[str, Any]]:
        try:
            run_sync(self.setup())
            return [] if self.dialect else run_sync(self.address.page("/tasks"))
        except EnvError as error:
            raise UsageError(str(error)) from None

    def prepare_tasks(self, rows: Sequence[Task]) -> Sequence[Mapping[str, Any]]:
        """Match rows to the tasks of `forkgym serve`. For other servers, keep them as they are."""
        if hasattr(self, "dialect") and (self.dialect or all("key" in row for row in rows)):
            return rows
        served = self.load_tasks()
        if self.dialect:
            return rows
        chosen = []
        for row in rows:
            names = {name: str(row[name]) for name in ("id", "key") if name in row}
            found = [task for task in served if names and names.items() <= task.items()]
            if len(found) != 1:
                raise UsageError(
                    f"{row.origin or row.id}: its `id` must name one of the server's tasks."
                )
            chosen += found
        return chosen

    async def setup(self) -> None:
        with self._reading():
            if own := await self.address.page("/forkgym", optional=True):
                self.max_turns = own["max_turns"]
                self.dialect = None
                self.shared = ("points", "saved")
                self.fork_mode = "copy" if own["forks"] else "none"
            else:
                schemas = await self.address.page("/schema")
                self.dialect = Dialect(schemas["action"], self.field)
                self.fork_mode = "replay" if self.replay else "none"

    async def start(self, task: Task) -> str:
        seed = int(self.np_random.integers(2**31))
        self.drawn, self.resumes = self.np_random.bit_generator.state, None
        with self._reading():
            if not self.dialect:
                wanted = task.get("key", task.id) if task else None
                answer = await self.link.begin("reset", {"seed": seed, "task": wanted})
                self.opening = self._take(answer["metadata"])
                return self.opening[-1].content
            row = {k: v for k, v in task.items() if k not in ("id", "split") and k[:1] != "_"}
            first = self.dialect.text(await self.link.begin("reset", {"seed": seed} | row))
            listed = []
            if self.dialect.lists_tools:
                answer = await self.link.ask("step", {"type": "list_tools"})
                listed = answer["observation"]["tools"]
                # OpenEnv reports a failure here as an observation without tools.
                about = answer.get("metadata") or answer["observation"].get("metadata") or {}
                if about.get("error") and not listed:
                    raise EnvError(f"The server did not list its tools: {about['error']!s:.200}")
            self.tools = self.dialect.tools(listed)
            return first

    async def areset(self, **arguments: Any) -> tuple[str, dict[str, Any]]:
        first, info = await super().areset(**arguments)
        if not self.dialect:
            own = info["messages"][:-1]
            theirs = [m.to_dict() for m in self.opening if not (own and m.role == "system")]
            info["messages"] = own + theirs
        return first, info

    def state_key(self) -> str:
        return super().state_key() if self.dialect else self.key

    async def snapshot(self) -> dict[str, Any]:
        if self.resumes or (self._progress and self._progress.done):
            return {"link": self.resumes}
        if unused := self.saved.difference(self.points):
            self.saved -= unused
            await self.link.ask("release", {"forks": [*unused]})
        point = Point((await self.link.ask("fork", {}))["fork"])
        self.points[point.id] = point
        self.saved.add(point.id)
        return {"link": point}

    async def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.link, self.resumes = Link(self.address), snapshot["link"]

    async def aclose(self) -> None:
        self.resumes = None
        await self.link.close()
        await super().aclose()

    async def close(self) -> None:  # type: ignore[override]
        if self.saved:
            with contextlib.suppress(EnvError):  # they also expire by themselves
                await self.link.begin("release", {"forks": [*self.saved]})
            self.saved.clear()
            await self.link.close()

    def _tool_schemas(self) -> list[ToolSchema]:
        return self.tools

    async def _respond(self, message: Message) -> list[Message]:
        with self._reading():
            if not (dialect := self.dialect):
                return await self._send(message)
            if field := dialect.text_field:
                text, _ = await self._act(dialect, {field: message.content})
                return [Message("user", text)]
            if message.tool_calls:
                return [await self._call(dialect, call) for call in message.tool_calls]
            if not dialect.lists_tools:
                return [Message("user", f"Call the tool {ACT}.")]
            self.end(None)
            return []

    async def _send(self, message: Message) -> list[Message]:
        """Take a step on a `forkgym serve` server, and return the messages that it answers with."""
        if self.resumes:
            await self.link.begin("reset", {"fork": self.resumes.id})
            self.resumes = None
        action: Frame = {"message": message.to_dict()}
        if self.np_random.bit_generator.state != self.drawn:  # this fork was reseeded
            action["seed"] = int(self.np_random.integers(2**31))
            self.drawn = self.np_random.bit_generator.state
        about = (await self.link.ask("step", action))["metadata"]
        for name, amount in about["rewards"].items():
            self.reward(amount, name)
        if rest := about["reward"] - sum(about["rewards"].values()):
            self.reward(rest)
        self.add_details(**about["details"])
        if about["terminated"] or about["truncated"]:
            cut = about["reason"]
            if about["terminated"]:
                self.finish()  # any reason then says why there was no grade
            else:
                cut = cut or "environment"
            self.end(about["success"], cut)
        return self._take(about)

    def _take(self, about: Frame) -> list[Message]:
        """Keep the tools and the state key of a server's answer, and return its messages."""
        self.tools, self.key = about["tools"], str(about["state_key"])
        return [Message.from_dict(message) for message in about["messages"]]

    async def _call(self, dialect: Dialect, call: ToolCall) -> Message:
        names = parameters(self.tools)
        if self._running().answer is not None or call.error:
            cause = call.error or "the episode had ended"
            text, failed = f"Error: this call was not run, because {cause}.", True
        elif call.name not in names:
            text = f"Error: there is no tool {call.name!r}. The tools are: {', '.join(names)}."
            failed = True
        else:
            text, failed = await self._act(dialect, dialect.action(call))
        return Message("tool", text, name=call.name, tool_call_id=call.id, is_error=failed)

    async def _act(self, dialect: Dialect, action: Frame) -> tuple[str, bool]:
        """Send an action, and return the observation and whether it reports the model's mistake."""
        try:
            answer = await self.link.ask("step", action)
        except Refused as refusal:
            if not refusal.is_about(action):
                raise
            return f"Error: {refusal.cause}", True
        problem = answer["observation"].get("error") if dialect.lists_tools else None
        if problem and problem["error_type"] == "transport_error":
            raise EnvError(f"The server could not reach its tool: {problem['message']}")
        if answer.get("reward") is not None:
            self.reward(answer["reward"])
        if answer.get("done"):
            said = answer["observation"] | (answer.get("metadata") or {})
            self.end(said["success"] if isinstance(said.get("success"), bool) else None)
        return dialect.text(answer), bool(problem)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn the errors that a malformed answer causes into an `EnvError`."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise EnvError(
                f"{self.address.url} does not answer as OpenEnv does ({describe(error)})."
            ) from None
