"""Chat messages and tool calls, the same for every model and environment."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from forkgym.core.task import digest

Role = Literal["system", "user", "assistant", "tool"]
ToolSchema = dict[str, Any]
"""A tool's description in OpenAI's form.

That is `{"type": "function", "function": {"name", "description", "parameters"}}`.
"""

MAX_NESTING = 64
_strict_json = json.JSONEncoder(allow_nan=False).encode


@dataclass(frozen=True)
class ToolCall:
    """One tool call as the model wrote it. A call that could not be read is kept, with an `error`.

    Example:
        call = ToolCall("search", {"query": "Oslo"})
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    error: str | None = None
    text: str = ""
    """The source of a call that has an error."""

    @classmethod
    def read(cls, name: object, arguments: object, *, id: str = "", text: str = "") -> "ToolCall":
        """Build a call from untrusted parts, such as a model's output.

        Args:
            name: The tool's name.
            arguments: A mapping, its JSON text, or None for no arguments.
            id: The id by which the call's result refers to it.
            text: The call as it was written, which is kept if the call cannot be read.

        Returns:
            The call. A bad name or bad arguments set its `error`, and raise nothing.
        """
        source = text or (arguments if isinstance(arguments, str) else "")
        if not isinstance(name, str) or not name:
            return cls("", id=id, error="the call has no tool name", text=source)
        try:
            if isinstance(arguments, str):
                arguments = json.loads(arguments.strip() or "{}", strict=False)
            if not isinstance(arguments, Mapping | None):
                raise ValueError("they must be an object of names and values")
            return cls(name, _plain(dict(arguments or {})), id)
        except (ValueError, TypeError, RecursionError) as error:
            return cls(name, id=id, error=f"its arguments could not be read: {error}", text=source)


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    """Copy arguments as JSON data of limited depth, so that any call can be stored and shown."""
    plain: dict[str, Any] = json.loads(_strict_json(arguments))
    level: list[Any] = [plain]
    for _ in range(MAX_NESTING):
        nested = (v.values() if isinstance(v, dict) else v for v in level)
        level = [v for values in nested for v in values if isinstance(v, dict | list)]
        if not level:
            return plain
    raise ValueError(f"they are nested more than {MAX_NESTING} deep")


@dataclass(frozen=True)
class ProviderData:
    """What a hosted model needs back with its reply, such as thinking blocks and signatures."""

    provider: str
    """A hash of the API, the address and the model that gave it. No other is sent it."""
    reply: str
    """A hash of the text and the calls that it came with."""
    json: str
    """The data, as JSON text in the provider's own form."""


@dataclass(frozen=True)
class Message:
    """One chat message. An assistant's `content` leaves out its reasoning and its calls.

    Example:
        question = Message("user", "How cold is Oslo?")
        reply = Message("assistant", tool_calls=(ToolCall("weather", {"city": "Oslo"}),))
    """

    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    text: str = ""
    """The reply with its calls in place, if the model wrote the calls as text."""
    name: str = ""
    """The tool that a result comes from."""
    tool_call_id: str = ""
    is_error: bool = False
    provider_data: ProviderData | None = field(default=None, repr=False, compare=False)
    """Trees store it. `to_dict` and `from_dict` leave it out, since their dicts go to strangers."""

    def to_dict(self) -> dict[str, Any]:
        """The message as plain data, without its empty fields other than `content`."""
        data = {key: value for key, value in vars(self).items() if value or key == "content"}
        data.pop("provider_data", None)
        if self.tool_calls:
            data["tool_calls"] = [
                {k: v for k, v in vars(call).items() if v or k in ("name", "arguments")}
                for call in self.tool_calls
            ]
        return data

    @classmethod
    def from_dict(cls, data: "Mapping[str, Any] | Message") -> "Message":
        """Read a message from plain data.

        Args:
            data: A dict in `to_dict`'s form or in OpenAI's, where the content may be null and a
                call's arguments a string. A `Message` is returned as it is.

        Raises:
            ValueError: If the role is unknown, or a field that should hold text does not.
        """
        if isinstance(data, Message):
            return data
        if data.get("role") not in get_args(Role):
            raise ValueError(f"a message's role must be one of {get_args(Role)}: {data!r:.200}")
        content = data.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        return cls(
            role=data["role"],
            content=_text(content, "content"),
            tool_calls=tuple(_call_from_dict(call) for call in data.get("tool_calls") or ()),
            reasoning=_text(data.get("reasoning") or data.get("reasoning_content"), "reasoning"),
            text=_text(data.get("text"), "text"),
            name=_text(data.get("name"), "name"),
            tool_call_id=_id(data.get("tool_call_id")),
            is_error=bool(data.get("is_error")),
        )


def _call_from_dict(data: Mapping[str, Any] | ToolCall) -> ToolCall:
    if isinstance(data, ToolCall):
        return data
    if data.get("error"):
        name, error, text = (_text(data.get(key), key) for key in ("name", "error", "text"))
        return ToolCall(name, id=_id(data.get("id")), error=error, text=text)
    function = data.get("function") or data
    return ToolCall.read(function.get("name"), function.get("arguments"), id=_id(data.get("id")))


def _text(value: object, name: str) -> str:
    if not value:
        return ""
    if not isinstance(value, str):
        raise ValueError(f"a message's {name} must be text: {value!r:.200}")
    return value


def _id(value: object) -> str:
    """Read a call's id as text. Some servers and data sets give a number."""
    return _text(str(value) if type(value) is int else value, "id")


def joined(opening: Sequence[Message], advice: Sequence[Message]) -> tuple[Message, ...]:
    """Concatenate two lists of messages, merging two user messages that meet at the join.

    Some chat templates refuse two user messages in a row.
    """
    if not (opening and advice and opening[-1].role == advice[0].role == "user"):
        return (*opening, *advice)
    both = Message("user", f"{opening[-1].content}\n\n{advice[0].content}")
    return (*opening[:-1], both, *advice[1:])


def in_call_order(messages: Sequence[Message]) -> list[int]:
    """The messages' indices, with each run of tool results in the order of the calls before it.

    Agents and data sets pair a result with its call by id. Most chat templates show no ids.
    """
    order: list[int] = []
    ids: list[str] = []
    indices = range(len(messages))
    for are_results, run in itertools.groupby(indices, key=lambda i: messages[i].role == "tool"):
        places = [*run]
        if not are_results:
            ids = [call.id for call in messages[places[-1]].tool_calls]
        elif all(messages[i].tool_call_id in ids for i in places):
            places.sort(key=lambda i: ids.index(messages[i].tool_call_id))
        order += places
    return order


def observation_text(messages: Iterable[Message]) -> str:
    """Gymnasium's text observation for what an environment said."""
    return "\n".join(message.content for message in messages)


def parameters(tools: Iterable[ToolSchema]) -> dict[str, dict[str, Any]]:
    """The JSON Schema of each tool's arguments, by tool name."""
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: function.get("parameters") or {} for function in functions}


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON escapes can make and no encoder accepts."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def clipped(text: str, limit: int) -> str:
    """Cut the middle out of a text that is longer than `limit` characters.

    The start and the end are kept, since that is where an error usually is.
    """
    if len(text) <= limit:
        return text
    half = limit // 2
    start, end = text[:half], text[len(text) - half :]
    return f"{start}\n[{len(text) - 2 * half} characters left out]\n{end}"


def exchange(name: str, arguments: dict[str, Any], result: str) -> tuple[Message, Message]:
    """The two messages of a tool call and its result, for a worked example."""
    call = ToolCall(name, arguments, id=f"example_{digest(name, arguments)}")
    return (
        Message("assistant", tool_calls=(call,)),
        Message("tool", result, name=name, tool_call_id=call.id),
    )
