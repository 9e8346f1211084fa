"""Read Anthropic's content blocks and tools, as an agent sends them or a file of chats holds them.

Whatever cannot be read raises `ValueError`.
"""

import json
from collections.abc import Mapping
from typing import Any

from forkgym.core.messages import Message, ToolCall, ToolSchema

Block = Mapping[str, Any]


def read_message(role: object, content: object) -> list[Message]:
    """Read one of Anthropic's messages. A user's becomes its tool results, and then its text."""
    if role == "assistant":
        return [_reply(_blocks(content))]
    if role == "system":
        return [Message("system", read_text(content))]
    if role != "user":
        raise ValueError(f"a message's role must be user, assistant or system, not {role!r:.40}")
    blocks = _blocks(content)
    results = [_result(block) for block in blocks if block.get("type") == "tool_result"]
    others = [block for block in blocks if block.get("type") != "tool_result"]
    if results and not others:
        return results
    return [*results, Message("user", read_text(others))]


def read_text(content: object) -> str:
    """Read content that may hold only text. Each block starts a new line."""
    return "\n".join(_text_of(block) for block in _blocks(content))


def read_tool(tool: Mapping[str, Any]) -> ToolSchema:
    """Read a tool's definition. Its `input_examples` are added to its description."""
    if tool.get("type") not in (None, "custom"):
        raise ValueError(f"only tools with an input_schema are supported, not {tool['type']!r:.60}")
    if not isinstance(tool.get("input_schema"), dict):
        raise ValueError("a tool needs an input_schema")
    function: dict[str, Any] = {"name": _string(tool, "name")}
    lines = [_string(tool, "description")] if tool.get("description") else []
    for example in tool.get("input_examples") or ():
        lines.append(f"Example input: {json.dumps(example, ensure_ascii=False)}")
    if lines:
        function["description"] = "\n".join(lines)
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _reply(blocks: list[Block]) -> Message:
    text, thoughts, calls = "", [], []
    previous_kind = None
    for block in blocks:
        kind = block.get("type")
        if kind == "thinking":
            thoughts.append(read_text(block.get("thinking") or ""))
        elif kind == "tool_use":
            id = _string(block, "id")
            calls.append(ToolCall.read(block.get("name"), block.get("input"), id=id))
        elif text and previous_kind != "text":
            text += "\n" + _text_of(block)
        else:  # citations split a sentence into several blocks
            text += _text_of(block)
        previous_kind = kind
    return Message("assistant", text, tuple(calls), "\n".join(filter(None, thoughts)))


def _result(block: Block) -> Message:
    if block.get("status") == "running":
        raise ValueError("the result of a tool that is still running is not supported")
    text = read_text(block.get("content") or "")
    is_error = bool(block.get("is_error")) or block.get("status") == "failed"
    # A chat template has no place for the flag, so the text must say that the call failed.
    if is_error and not text.lstrip().lower().startswith("error"):
        text = f"Error: {text}"
    return Message("tool", text, tool_call_id=_string(block, "tool_use_id"), is_error=is_error)


def _blocks(content: object) -> list[Block]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        raise ValueError(f"content must be text or a list of blocks, not {content!r:.60}")
    return content


def _text_of(block: Block) -> str:
    if block.get("type") != "text":
        raise ValueError(f"a message holds something other than text: {block.get('type')!r:.60}")
    return _string(block, "text")


def _string(holder: Mapping[str, Any], key: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str):
        raise ValueError(f"`{key}` must be text, not {value!r:.60}")
    return value
