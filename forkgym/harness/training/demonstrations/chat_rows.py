"""Read the columns of a row that holds a chat.

Whatever cannot be learnt as it is meant raises `ValueError`.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from forkgym.core.messages import Message, ToolSchema, parameters
from forkgym.core.task import Task
from forkgym.envs.data.fields import nested
from forkgym.harness.rollout.capture import anthropic_blocks
from forkgym.harness.training.demonstrations.chat_messages import (
    MEDIA_KEYS,
    REASONING_KEYS,
    Said,
    inline_reasoning,
    read_messages,
    with_tool_names,
)
from forkgym.harness.training.demonstrations.loss_flags import ROW_FLAGS

_CHATS = ("messages", "conversations", "conversation")
_SYSTEM_PROMPTS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_REPLIES = ("completion", "chosen", "response", "output")
_REFUSED = (*MEDIA_KEYS, "documents", "history")
_ALWAYS_READ = ("id", "split", "chat_template_kwargs", "enable_thinking", *ROW_FLAGS)
_STARTS_BLOCKS = re.compile(r"""\s*\[\s*{\s*["'](type|text|cache_control)["']""")
_STARTS_MESSAGES = re.compile(
    r"""\s*\[\s*{\s*["'](role|content|from["']:\s*["'](system|human|gpt))["']"""
)


class ChatRow:
    """The `tools` of a row, and what is `said` in its chat."""

    def __init__(self, row: Task) -> None:
        self._row = row
        self._read_columns = {row.spelling(name) for name in _ALWAYS_READ}
        self._unread_keys: set[str] = set()
        for name in _REFUSED:
            if not _is_empty(row.get(name)):
                raise ValueError(f"a row's `{name}` cannot be learnt from. Only its messages can")
        self.tools = _read_tools(self._column(*_TOOLS))
        self.said = with_tool_names(self._with_system_prompt(self._messages()))

    def unread(self) -> set[str]:
        """The names of the row's columns, and of its messages' keys, that had no effect."""
        filled = {name for name, value in self._row.items() if not _is_empty(value)}
        return (filled - self._read_columns) | self._unread_keys

    def _column(self, *names: str) -> Any:
        """The value of the first of these columns that is filled, or None."""
        for name in names:
            if not _is_empty(value := self._row.get(name)):
                self._read_columns.add(self._row.spelling(name))
                return value
        return None

    def _messages(self) -> list[Said]:
        row = self._row
        if (chat := self._column(*_CHATS)) is not None:
            said = self._read(chat, role=None)
            ends_with_a_reply = bool(said) and said[-1].message.role == "assistant"
            for name in () if ends_with_a_reply else _REPLIES:
                if not _is_empty(row.get(name)):
                    raise ValueError(f"its last reply is in `{name}`. Add that to its messages")
            return self._with_reasoning(said, is_completion=False)
        if row.get("prompt") is None or row.get("completion") is None:
            raise ValueError(
                "a chat needs `messages`, `conversations`, or `prompt` and `completion`. "
                f"It has: {', '.join(row)}"
            )
        self._read_columns |= {row.spelling("prompt"), row.spelling("completion")}
        prompt = [Said(each.message, False) for each in self._read(row["prompt"], "user")]
        completion = self._read(row["completion"], "assistant")
        return self._with_reasoning(prompt + completion, is_completion=True)

    def _read(self, value: Any, role: str | None) -> list[Said]:
        """Read a column of messages. With a `role`, text or a number is one message."""
        if isinstance(value, str) and (not role or _STARTS_MESSAGES.match(value)):
            value = _parsed(value, "messages")
        if role and isinstance(value, str | int | float):
            value = [{"role": role, "content": str(value) if isinstance(value, bool) else value}]
        if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
            # Hugging Face stores a `Sequence` of objects as an object of lists.
            cells = zip(*value.values(), strict=True)
            value = [dict(zip(value, each, strict=True)) for each in cells]
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise ValueError("messages must be a list of objects with a role and a content")
        return read_messages(value, has_tools=bool(self.tools), unread=self._unread_keys)

    def _with_system_prompt(self, said: list[Said]) -> list[Said]:
        given = self._column(*_SYSTEM_PROMPTS)
        if given is None:
            return said
        if isinstance(given, str) and _STARTS_BLOCKS.match(given):
            given = _parsed(given, "system blocks")
        if isinstance(given, list) and all("type" in block for block in given):
            opening = [Said(Message("system", anthropic_blocks.read_text(given)), False)]
        else:
            opening = self._read(given, "system")
        own = [message.content for message, _ in said if message.role == "system"]
        if not own:
            return opening + said
        if not all(message.content.strip() in "\n".join(own) for message, _ in opening):
            raise ValueError("its system column and its system message differ. Keep one")
        return said

    def _with_reasoning(self, said: list[Said], *, is_completion: bool) -> list[Said]:
        """Give a `completion` the reasoning that stands in a column beside it."""
        for name in REASONING_KEYS:
            text = self._row.get(name)
            if not isinstance(text, str) or re.fullmatch(r"\s*[A-Za-z]*\s*", text):
                continue  # one word, such as "on" or "high", is a label
            self._read_columns.add(self._row.spelling(name))
            replies = [place for place, each in enumerate(said) if each.is_learnt]
            learnt = [said[place].message for place in replies]
            if any(text.strip() in reply.reasoning + reply.content for reply in learnt):
                continue
            has_its_own = any(reply.reasoning or inline_reasoning(reply) for reply in learnt)
            if not is_completion or len(learnt) != 1 or has_its_own:
                raise ValueError(f"a row's `{name}` must be moved into the reply that it is for")
            said[replies[0]] = Said(dataclasses.replace(learnt[0], reasoning=text), True)
        return said


def template_arguments(row: Task) -> dict[str, Any]:
    """The arguments of the chat template for which a row was made."""
    arguments = row.get("chat_template_kwargs") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments, "chat_template_kwargs")
    if not _is_empty(thinking := row.get("enable_thinking")):
        return dict(arguments, enable_thinking=str(thinking).lower() in ("true", "1"))
    return dict(arguments)


def _read_tools(value: Any) -> list[ToolSchema]:
    listed = _parsed(value, "tools") if isinstance(value, str) else value or []
    if not isinstance(listed, list):
        raise ValueError("tools must be a list of JSON Schemas")
    tools = [_tool(_parsed(each, "tools") if isinstance(each, str) else each) for each in listed]
    for schema in parameters(tools).values():
        if not all(isinstance(each, dict) for each in schema.get("properties", {}).values()):
            raise ValueError("each of a tool's properties needs a schema")
    return tools


def _tool(given: Mapping[str, Any]) -> ToolSchema:
    """Read a tool in Anthropic's form, in OpenAI's, or as the bare function."""
    if "input_schema" in given:
        return anthropic_blocks.read_tool(given)
    if given.get("type") not in (None, "function"):
        raise ValueError(f"only function tools are supported, not {given['type']!r:.60}")
    tool = dict(given)
    if "function" not in tool:
        function = {key: value for key, value in given.items() if key != "type"}
        tool = {"type": "function", "function": function}
    if not isinstance(tool["function"].get("name"), str):
        raise ValueError("each tool needs a name")
    return tool


def _parsed(cell: str, name: str) -> Any:
    """Parse a table's cell, which holds JSON, or a list or an object as Python prints it."""
    value = nested(cell)
    if not isinstance(value, str):
        return value
    try:
        return json.loads(cell)
    except ValueError as error:
        raise ValueError(f"its {name} are not valid JSON: {error}") from None


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return value is None or value == []
