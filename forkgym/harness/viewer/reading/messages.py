"""Messages, calls, tools and named values as the page shows them, with keys masked."""

import difflib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.redaction import masked
from forkgym.harness.viewer.reading.code import code_block, diff_block, has_diff
from forkgym.harness.viewer.reading.markdown import markdown
from forkgym.harness.viewer.reading.nodes import Node, source_of
from forkgym.harness.viewer.reading.preformatted import COLOUR_CODE, json_block, plain, preformatted

_LONGEST_RENDERED = 100_000
_MOST_RENDERED_LINES = 3000
_MOST_COMPARED_LINES = 300
_CODE_ARGUMENTS = ("code", "script", "source", "program", "command", "cmd", "sql")
_FILE_ARGUMENTS = ("path", "file", "file_path", "filename", "file_name")
_LANGUAGES = {
    "python": "python",
    "sql": "sql",
    "javascript": "javascript",
    "js": "javascript",
    "bash": "bash",
    "shell": "bash",
    "command": "bash",
    "cmd": "bash",
}
"""The language that a word in the name of a tool or of an argument stands for."""


def shown_message(message: Message, *, is_observation: bool = False) -> dict[str, Any]:
    """A message as JSON data. What an environment or a tool answered is never read as Markdown."""
    is_output = is_observation or message.role == "tool"
    return {
        "role": message.role,
        "name": masked(message.name),
        "is_error": message.is_error,
        "content": output(message.content) if is_output else _rendered(message.content, markdown),
        "reasoning": _rendered(message.reasoning, markdown),
        "calls": [_call(call) for call in message.tool_calls],
        "written": masked(message.text) if message.tool_calls else "",
    }


def output(text: str) -> list[Node]:
    """Render what a program printed."""
    return _rendered(text, lambda safe: [preformatted(safe)])


def _rendered(text: str, render: Callable[[str], list[Node]]) -> list[Node]:
    """Mask a text and render it. A huge one stays plain, as does one that rendering would alter."""
    text = masked(text)  # first, since rendering may cut a key into pieces
    uncoloured = COLOUR_CODE.sub("", text)
    if masked(uncoloured) != uncoloured:  # colour codes stand within a key, as grep puts them
        text = masked(uncoloured)
    if not text:
        return []
    if len(text) <= _LONGEST_RENDERED and text.count("\n") <= _MOST_RENDERED_LINES:
        nodes = render(text)
        if source_of(nodes) == text:
            return nodes
    return [plain(text)]


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = masked(call.arguments)
    return {
        "name": masked(call.name),
        "arguments": [
            [name, _value(value, _language(call, name))] for name, value in arguments.items()
        ],
        "change": _change(arguments),
        "error": masked(call.error),
        "written": masked(call.text),
    }


def shown_fields(fields: Mapping[str, Any]) -> list[tuple[str, list[Node]]]:
    """The names and rendered values of a task's fields or of a turn's details."""
    return [(str(name), _value(value)) for name, value in masked(dict(fields)).items()]


def _value(value: object, language: str | None = None) -> list[Node]:
    """Render JSON data. The page puts quotes around a short text, so that "1" differs from 1."""
    if not isinstance(value, str):
        written = json.dumps(value, ensure_ascii=False, default=repr)
        return _rendered(written, lambda text: [json_block(text)])
    is_one_word = re.fullmatch(r"[\w-]*", value.strip())  # such as the code of a coupon
    if language is not None and not is_one_word:
        return _rendered(value, lambda text: [code_block(text, language)])
    if "\n" in value.strip() or "\x1b" in value or len(value) > _LONGEST_RENDERED:
        return output(value)
    return [["quoted", value]]


def _language(call: ToolCall, name: str) -> str | None:
    """The language of an argument, or the file that it is for. None if it does not hold code."""
    value = call.arguments.get(name)
    if not isinstance(value, str) or has_diff(value):
        return None
    words = re.findall(r"[a-z]+", f"{call.name} {name}".lower())
    named = next((_LANGUAGES[word] for word in words if word in _LANGUAGES), None)
    if name in _CODE_ARGUMENTS:
        return str(call.arguments.get("language") or named or "python").lower()
    if name == "query" and re.match(r"\s*(SELECT|WITH|INSERT|UPDATE|DELETE|CREATE)\s", value):
        return "sql"
    if name == "query" and named == "sql":
        return "sql"
    if "\n" not in value:
        return None
    for key in _FILE_ARGUMENTS:
        if isinstance(path := call.arguments.get(key), str):
            return PurePosixPath(path).name
    return named


def _change(arguments: Mapping[str, Any]) -> list[Node]:
    """The diff that an edit makes, if it has arguments such as `old_text` and `new_text`."""
    for name, old in arguments.items():
        new = arguments.get(name.replace("old", "new", 1))
        if not (name.startswith("old") and isinstance(old, str) and isinstance(new, str)):
            continue
        before, after = old.split("\n"), new.split("\n")
        if 2 < len(before) + len(after) <= _MOST_COMPARED_LINES:
            lines = [*difflib.unified_diff(before, after, lineterm="")]
            changes = [line for line in lines[2:] if not line.startswith("@@")]
            return _rendered("\n".join(changes), lambda text: [diff_block(text)])
    return []


def shown_tool(tool: ToolSchema) -> dict[str, Any]:
    """A tool's name, description and parameters, and its whole schema as JSON."""
    function = _table(masked(tool.get("function", tool)))
    schema = _table(function.get("parameters"))
    required = schema.get("required")
    return {
        "name": str(function.get("name", "")),
        "description": _rendered(str(function.get("description") or ""), markdown),
        "parameters": [
            _parameter(name, _table(about), isinstance(required, list) and name in required)
            for name, about in _table(schema.get("properties")).items()
        ],
        "schema": _value(tool),
    }


def _parameter(name: str, schema: dict[str, Any], is_required: bool) -> dict[str, Any]:
    kind = schema.get("type", "")
    rules = [kind] if isinstance(kind, str) else [json.dumps(kind)]
    for key, value in schema.items():
        if key not in ("type", "description", "title"):
            rules.append(f"{key}: {json.dumps(value, ensure_ascii=False)}")
    rules.append("required" if is_required else "optional")
    return {
        "name": name,
        "rules": ", ".join(filter(None, rules)),
        "description": str(schema.get("description", "")),
    }


def _table(value: object) -> dict[str, Any]:
    """A part of a schema that should be an object. A user's schema may hold anything there."""
    return value if isinstance(value, dict) else {}
