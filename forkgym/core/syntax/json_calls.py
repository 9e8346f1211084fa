"""Tool calls as JSON: inside `<tool_call>` tags (Hermes, Qwen), or bare (Llama)."""

import json
import re
from collections.abc import Sequence
from typing import Any

from forkgym.core.messages import ToolCall, ToolSchema, parameters
from forkgym.core.syntax.replies import MAX_PARTS, Found

DECODER = json.JSONDecoder(strict=False)  # models put raw newlines inside strings
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']*)""")
_ARGUMENTS = re.compile(r"""["'](?:parameters|arguments)["']""")
_OPEN = re.compile(r"<tool_call>\s*")
_CLOSE = re.compile(r"\s*(</tool_call>|(?=<tool_call>)|\Z)")
_GIVE_UP = re.compile(r"</tool_call>|(?=<tool_call>)|\Z")
_OBJECT = re.compile(
    r"""(?:<\|python_tag\|>\s*)?(?=\{\s*["'](?:name|type|function|parameters|arguments)["'])"""
)
_NEXT_OBJECT = re.compile(r"(?<=[};\n])[^\S\n]*+" + _OBJECT.pattern)


class HermesCalls:
    """The syntax `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` of Hermes and Qwen."""

    name = "hermes"

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        if not (opening := _OPEN.search(text, start)):
            return None
        try:
            # Decoding finds the end, so a closing tag inside a string is part of the string.
            value, end = DECODER.raw_decode(text, opening.end())
            if not (closing := _CLOSE.match(text, end)):
                raise ValueError("there is text after the object")
        except (ValueError, RecursionError) as error:
            closing = _GIVE_UP.search(text, opening.end())
            assert closing
            call = _broken(text[opening.end() : closing.start()], error)
        else:
            call = _read(value, text[opening.end() : end])
        return Found(opening.start(), closing.end(), [call])

    def write(self, call: ToolCall) -> str:
        return f"<tool_call>\n{_dump(call, 'arguments')}\n</tool_call>"

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        return describe_schemas(tools, self.write(EXAMPLE))


class BareCalls:
    """Llama's syntax: a JSON object `{"name": ..., "parameters": {...}}` without tags."""

    name = "json"

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        # A call names a known tool or has arguments. Any other object is part of an answer.
        known = parameters(tools)
        broken = 0  # each costs a pass over the text before it
        while broken < MAX_PARTS and (opening := _OBJECT.search(text, start)):
            try:
                value, start = DECODER.raw_decode(text, opening.end())
            except (ValueError, RecursionError) as error:
                broken += 1
                following = _NEXT_OBJECT.search(text, opening.end() + 1)
                start = following.start() if following else len(text)
                source = text[opening.end() : start].rstrip()
                call = _broken(source, error)
                if call.name in known or (call.name and _ARGUMENTS.search(source)):
                    return Found(opening.start(), start, [call])
            else:
                call, inner = _read(value, text[opening.end() : start]), _unwrapped(value)
                if call.name in known or (call.name and inner.keys() & {"parameters", "arguments"}):
                    return Found(opening.start(), start, [call])
        return None

    def write(self, call: ToolCall) -> str:
        return _dump(call, "parameters")

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        return describe_schemas(tools, self.write(EXAMPLE))


EXAMPLE = ToolCall("tool_name", {"argument": "value"})


def describe_schemas(tools: Sequence[ToolSchema], example: str) -> str:
    """Prompt text that lists the tools' JSON schemas, and shows an `example` of a call."""
    schemas = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
    usage = ["To use a tool, write:", example, "A reply without a call is your final answer."]
    return "\n".join(["Tools:", *schemas, *usage])


def _dump(call: ToolCall, key: str) -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)


def _unwrapped(value: dict[str, Any]) -> dict[str, Any]:
    """Take a call out of `{"function": {...}}`, a shape that models copy from the list of tools."""
    inner = value.get("function")
    return inner if isinstance(inner, dict) and "name" not in value else value


def _read(value: Any, source: str) -> ToolCall:
    if not isinstance(value, dict):
        return ToolCall("", error="it must be an object with a name and arguments", text=source)
    value = _unwrapped(value)
    arguments = value.get("arguments", value.get("parameters"))
    if arguments is None:
        stray = value.keys() - {"name", "type", "arguments", "parameters"}
        if stray:
            error = f"{min(stray)!r} belongs inside its arguments"
            return ToolCall(str(value.get("name", "")), error=error, text=source)
    return ToolCall.read(value.get("name"), arguments, text=source)


def _broken(source: str, error: Exception) -> ToolCall:
    name = _NAME.search(source)
    cause = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
    return ToolCall(name[1] if name else "", error=f"it is not valid JSON: {cause}", text=source)
