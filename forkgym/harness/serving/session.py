"""One client's episodes: a frame in, a frame out."""

import contextlib
import json
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError, UsageError, describe
from forkgym.core.messages import Message, ToolCall, observation_text
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import parse_reply
from forkgym.core.task import Task
from forkgym.envs.data.splits import with_role
from forkgym.envs.data.tasks import find_task
from forkgym.envs.driver import Driver, StepResult
from forkgym.envs.forking import saving
from forkgym.envs.forking.seeds import reseed
from forkgym.harness.serving.saved_forks import Point, Points
from forkgym.harness.tasksets.taskset import TaskSet

Frame = dict[str, Any]
Seed = Annotated[int | None, Field(ge=0, strict=True)]
_CLOSE_BYTES = 200


class Refusal(Exception):
    """A frame cannot be carried out. The arguments are OpenEnv's error code and a message."""


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Reset(_Data):
    seed: Seed = None
    episode_id: str | None = Field(None, max_length=255)
    # Never a row, whose fields could name the server's files.
    task: str | Annotated[int, Field(strict=True)] | None = None
    fork: str | None = None


class Action(_Data):
    """A reply: its text, with calls written as in Python, or an assistant's message."""

    type: Literal["reply", "list_tools", "call_tool"] = "reply"
    message: str | dict[str, Any] | None = None
    tool_name: str = ""
    arguments: dict[str, Any] = Field(default_factory=dict)
    seed: Seed = None
    metadata: dict[str, Any] = Field(default_factory=dict)


class _Release(_Data):
    forks: list[str]


class SharedState:
    """What all sessions share: the task set and the saved forks."""

    def __init__(self, taskset: TaskSet, max_forks: int) -> None:
        self.taskset, self.max_forks = taskset, max_forks
        self.points = Points()
        self._by_key = {task.fingerprint: task for task in taskset.tasks}
        self._usual = with_role(taskset.tasks, "train") or taskset.tasks

    def task(self, wanted: str | int | None, seed: int) -> Task | None:
        """The task that a client names or, if it names none, the one that the seed picks."""
        if wanted is None:
            return self._usual[seed % len(self._usual)] if self._usual else None
        try:
            return self._by_key.get(str(wanted)) or find_task(self.taskset.tasks, wanted)
        except UsageError as error:
            raise Refusal("VALIDATION_ERROR", str(error)) from None


class Session:
    """One client's state on the server: its running episode and the forks that it has saved."""

    def __init__(self, shared: SharedState) -> None:
        self.said_goodbye = False
        self._shared = shared
        self._driver: Driver | None = None
        self._is_running = False
        self._episode: str | None = None
        self._steps = 0
        self._points: list[str] = []

    async def answer(self, text: str | bytes) -> Frame:
        """Carry out one frame and return the reply.

        Any failure becomes an error frame, so no frame can end more than its own episode.
        """
        for point in filter(None, map(self._shared.points.get, self._points)):
            point.used = time.monotonic()
        try:
            return await self._dispatch(*read_frame(text))
        except Refusal as refusal:
            return error(*refusal.args)
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            return error("VALIDATION_ERROR", f"{where}: {problem['msg']}")
        except Exception as failure:
            return error("EXECUTION_ERROR", describe(failure))

    async def close(self) -> None:
        """End the episode, and release the session's forks unless the client sent `close`.

        After an orderly close the forks stay, for the client's other sessions.
        """
        await self._end_episode()
        if not self.said_goodbye:
            await self._shared.points.release(self._points)

    async def _dispatch(self, kind: object, data: Frame) -> Frame:
        match kind:
            case "reset":
                return _frame("observation", await self._reset(_Reset.model_validate(data)))
            case "step":
                return _frame("observation", await self._step(Action.model_validate(data)))
            case "state":
                state = {"episode_id": self._episode, "step_count": self._steps}
                return _frame("state", state | {"done": not self._is_running})
            case "mcp":
                return _frame(
                    "mcp", {"jsonrpc": "2.0", "id": data.get("id")} | await self._rpc(data)
                )
            case "fork":
                return _frame("fork", {"fork": await uninterrupted(self._fork())})
            case "release":
                await uninterrupted(
                    self._shared.points.release(_Release.model_validate(data).forks)
                )
                return _frame("release", {})
        raise Refusal("UNKNOWN_TYPE", f"Unknown message type: {kind!r:.80}")

    async def _reset(self, asked: _Reset) -> Frame:
        shared = self._shared
        seed = secrets.randbits(31) if asked.seed is None else asked.seed
        task = shared.task(asked.task, seed)
        point = shared.points.get(asked.fork or "")
        if asked.fork is not None and point is None:
            raise Refusal("SESSION_ERROR", "That fork was released, or was idle for too long.")
        await self._end_episode()
        if point:
            await uninterrupted(self._resume(point, asked.seed))
        else:
            self._driver, self._steps = Driver(await shared.taskset.new_env()), 0
            await self._driver.reset(seed, task)
        self._episode, self._is_running = asked.episode_id or secrets.token_hex(8), True
        _, outcome = self._live()
        return _observation(outcome, {"text": observation_text(outcome.messages[-1:])}, None)

    async def _resume(self, point: Point, seed: int | None) -> None:
        point.used, self._steps = time.monotonic(), point.steps
        self._driver = Driver(await point.saved.open(seed), point.outcome)

    async def _step(self, action: Action) -> Frame:
        driver, before = self._live()
        if action.type == "list_tools":
            tools = [_listed(tool, "input_schema") for tool in before.tools]
            return {"observation": {"tools": tools}, "reward": None, "done": False}
        message = _message(action, before)
        if action.seed is not None:
            reseed(driver.env, action.seed)
        self._is_running = False
        outcome = await driver.step(message)
        self._steps += 1
        self._is_running = not (outcome.terminated or outcome.truncated)
        text = observation_text(outcome.messages)
        seen: Frame = {"text": text}
        if action.type == "call_tool":
            failed = any(message.is_error for message in outcome.messages)
            problem = {"error_type": "execution_error", "message": text} if failed else None
            seen |= {"tool_name": action.tool_name, "result": text, "error": problem}
        return _observation(outcome, seen, outcome.reward)

    async def _rpc(self, call: Frame) -> Frame:
        if self._episode is None:  # a client of tools alone knows no reset
            await self._reset(_Reset())
        if call.get("method") == "tools/list":
            _, outcome = self._live()
            return {"result": {"tools": [_listed(tool, "inputSchema") for tool in outcome.tools]}}
        given = call.get("params")
        if call.get("method") != "tools/call" or not isinstance(given, dict):
            return {"error": {"code": -32601, "message": "Use tools/list, or tools/call."}}
        own = {"tool_name": given.get("name"), "arguments": given.get("arguments") or {}}
        seen = (await self._step(Action(type="call_tool", **own)))["observation"]
        if seen["error"]:
            return {"error": {"code": -32603, "message": seen["text"]}}
        return {
            "result": {"content": [{"type": "text", "text": seen["text"]}], "data": seen["text"]}
        }

    async def _fork(self) -> str:
        driver, outcome = self._live()
        points = self._shared.points
        if len(points) >= self._shared.max_forks:
            raise Refusal("CAPACITY_REACHED", f"The server holds {len(points)} forks already.")
        id = points.add(Point(await saving.save(driver.env), outcome, self._steps))
        still_saved = [earlier for earlier in self._points if earlier in points]
        self._points = [*still_saved, id]
        return id

    def _live(self) -> tuple[Driver, StepResult]:
        if not (self._is_running and self._driver and self._driver.last):
            raise Refusal("SESSION_ERROR", "No episode is running: reset first.")
        return self._driver, self._driver.last

    async def _end_episode(self) -> None:
        driver, self._driver, self._is_running = self._driver, None, False
        if driver:
            with contextlib.suppress(ForkgymError):
                await uninterrupted(driver.close())


def error(code: str, message: str) -> Frame:
    """An error frame with one of OpenEnv's codes."""
    return _frame("error", {"message": message, "code": code})


def is_close(text: str | bytes) -> bool:
    """Whether this is the frame with which a client ends its session."""
    with contextlib.suppress(Refusal):
        return len(text) < _CLOSE_BYTES and read_frame(text)[0] == "close"
    return False


def _frame(kind: str, data: Frame) -> Frame:
    return {"type": kind, "data": data}


def read_frame(text: str | bytes) -> tuple[object, Frame]:
    """Parse a frame into its type and its data, or raise `Refusal`."""
    try:
        frame = json.loads(text)
        json.dumps(frame, allow_nan=False)
    except (ValueError, RecursionError) as problem:
        raise Refusal("INVALID_JSON", f"Invalid JSON: {problem}") from None
    if not (isinstance(frame, dict) and isinstance(data := frame.get("data") or {}, dict)):
        raise Refusal(
            "VALIDATION_ERROR", "A frame is an object with a type, and an object as data."
        )
    return frame.get("type"), data


def _message(action: Action, before: StepResult) -> Message:
    if action.type == "call_tool":
        return Message("assistant", tool_calls=(ToolCall.read(action.tool_name, action.arguments),))
    if action.message is None:
        raise Refusal("VALIDATION_ERROR", "A step needs a message.")
    if isinstance(action.message, str):
        return parse_reply(action.message, PYTHON_CALLS, before.tools)
    try:
        return Message.from_dict(action.message | {"role": "assistant"})
    except (ValueError, TypeError, AttributeError) as problem:
        raise Refusal("VALIDATION_ERROR", f"message: {problem}") from None


def _observation(outcome: StepResult, seen: Frame, reward: float | None) -> Frame:
    metadata = vars(outcome) | {"messages": [message.to_dict() for message in outcome.messages]}
    done = outcome.terminated or outcome.truncated
    return {"observation": seen, "reward": reward, "done": done, "metadata": metadata}


def _listed(tool: Frame, schema_key: str) -> Frame:
    own = tool.get("function", tool)
    schema = own.get("parameters") or {"type": "object"}
    return {"name": own["name"], "description": own.get("description", ""), schema_key: schema}
