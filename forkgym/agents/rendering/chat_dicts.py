"""Messages as the dicts that chat templates and chat endpoints take."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forkgym.core.messages import Message, ToolCall, ToolSchema, well_formed
from forkgym.core.syntax.framed_calls import NAMING_ID
from forkgym.core.syntax.replies import CallSyntax, write_reply
from forkgym.core.task import digest

Wire = dict[str, Any]


@dataclass(frozen=True)
class WireForm:
    """The points on which chat templates differ in the dicts that they take."""

    json_arguments: bool = False
    """Whether a call's arguments are JSON text, and not a mapping."""
    reasoning_key: str = "reasoning_content"
    names_in_ids: bool = False
    """Whether the template writes only a call's id, which must therefore hold the tool's name."""
    short_ids: bool = False
    """Whether an id must be nine letters or digits, as in some of Mistral's templates."""
    null_content: bool = False
    """Whether a reply that has only calls has null as its content, and not empty text."""
    content_parts: bool = False
    """Whether content is a list of parts, as some templates of models that see images need."""


PLAIN_FORM = WireForm()


def with_text_calls(messages: Sequence[Message], syntax: CallSyntax) -> list[Wire]:
    """Convert messages for a model that knows no tool role.

    Calls become part of the reply's text, and their results become user messages.
    """
    return _tidy(
        [
            {"role": "user" if m.role == "tool" else m.role, "content": written(m, syntax)}
            for m in messages
        ]
    )


def with_native_calls(messages: Sequence[Message], *, json_arguments: bool) -> list[Wire]:
    """Convert messages to dicts with OpenAI's `tool_calls` and `tool` role.

    `json_arguments` writes a call's arguments as JSON text, as endpoints want. Most templates want
    a mapping.
    """
    wires: list[Wire] = []
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        wire: Wire = {"role": message.role, "content": message.content}
        if message.reasoning:
            wire["reasoning_content"] = message.reasoning
        if message.tool_calls:
            # Some servers insist that an id is nine letters or digits.
            unanswered = [c.id or f"c{number:05}{i:03}" for i, c in enumerate(message.tool_calls)]
            wire["tool_calls"] = [
                {"id": id, "type": "function", "function": _function(call, json_arguments)}
                for id, call in zip(unanswered, message.tool_calls, strict=True)
            ]
        elif message.role == "tool":
            expected = unanswered.pop(0) if unanswered else ""
            wire |= {"name": message.name, "tool_call_id": message.tool_call_id or expected}
        wires.append(wire)
    return _tidy(wires)


def for_template(messages: Sequence[Message], form: WireForm) -> list[Wire]:
    """Convert messages to dicts with native calls, in the form that a chat template takes."""
    wires = with_native_calls(messages, json_arguments=form.json_arguments)
    for wire in wires:
        if "reasoning_content" in wire:
            wire[form.reasoning_key] = wire.pop("reasoning_content")
        if form.short_ids:
            _shorten_ids(wire)
        if form.null_content and "tool_calls" in wire:
            wire["content"] = wire["content"] or None
    if form.names_in_ids:
        _put_names_in_ids(wires)
    return with_content_parts(wires) if form.content_parts else wires


def with_content_parts(wires: list[Wire]) -> list[Wire]:
    """The dicts with each one's content as a list of one part."""
    return [wire | {"content": [{"type": "text", "text": wire["content"] or ""}]} for wire in wires]


def with_tools_described(
    messages: Sequence[Message], tools: Sequence[ToolSchema], syntax: CallSyntax
) -> list[Message]:
    """The messages with a description of the tools added to the system prompt."""
    if not tools:
        return list(messages)
    description = syntax.describe(tools)
    if messages and messages[0].role == "system":
        return [Message("system", messages[0].content + "\n" + description), *messages[1:]]
    return [Message("system", description), *messages]


def written(message: Message, syntax: CallSyntax) -> str:
    """The message's text with its calls in it."""
    return message.text or write_reply(message, syntax)


def encodable(value: Any) -> Any:
    """A copy of JSON-like data with lone surrogates replaced, at any depth."""
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encodable(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value


def _function(call: ToolCall, json_arguments: bool) -> Wire:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if json_arguments else call.arguments
    return {"name": call.name or "unnamed", "arguments": arguments}


def _shorten_ids(wire: Wire) -> None:
    def shortened(id: str) -> str:
        return id if re.fullmatch("[A-Za-z0-9]{9}", id) else digest(id)[:9]

    for call in wire.get("tool_calls", ()):
        call["id"] = shortened(call["id"])
    if "tool_call_id" in wire:
        wire["tool_call_id"] = shortened(wire["tool_call_id"])


def _put_names_in_ids(wires: list[Wire]) -> None:
    """Give each call and its result an id that names the tool. The model's own ids are kept."""
    new_ids: dict[str, str] = {}
    numbers: dict[str, int] = {}
    for wire in wires:
        for call in wire.get("tool_calls", ()):
            id, named = call["id"], f"functions.{call['function']['name']}:"
            number = numbers.setdefault(id, len(numbers))
            is_own = NAMING_ID.fullmatch(id) and id.startswith(named)
            call["id"] = new_ids[id] = id if is_own else f"{named}{number}"
        if wire["role"] == "tool":
            wire["tool_call_id"] = new_ids.get(wire["tool_call_id"], wire["tool_call_id"])


def _tidy(wires: list[Wire]) -> list[Wire]:
    """Turn later system messages into user messages, and merge consecutive user messages.

    Many templates allow a system message only first, and no two user messages in a row.
    """
    tidy: list[Wire] = []
    for wire in wires:
        if wire["role"] == "system" and tidy:
            wire["role"] = "user"
        if tidy and tidy[-1]["role"] == wire["role"] == "user":
            tidy[-1]["content"] += "\n" + wire["content"]
        else:
            tidy.append(wire)
    return tidy
