"""Tool calls in Qwen's XML, where every value is bare text and only the schema knows its type."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.core.messages import ToolCall, ToolSchema, parameters
from forkgym.core.syntax.json_calls import EXAMPLE, describe_schemas
from forkgym.core.syntax.replies import Found

_OPEN = re.compile(r"<tool_call>\s*|(?=<function=)")
_FUNCTION = re.compile(r"<function=([^>\n]*)>")
# A value ends only at a closing tag that the call's next tag follows.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
_CLOSE = re.compile(r"\s*</function>(?:\s*</tool_call>)?")
_GIVE_UP = re.compile(r"</tool_call>|(?=<tool_call>)|\Z")
# In a value, these show that its own closing tag is missing and it has run into what follows.
_OVERRUN = re.compile(r"<parameter=[^<>\n]*>|</(?:function|parameter)>\s*</tool_call>")


class XmlCalls:
    """Qwen's syntax: `<function=NAME>` with `<parameter=KEY>` tags, inside `<tool_call>`."""

    name = "xml"

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        if not (opening := _OPEN.search(text, start)):
            return None
        position, name = opening.end(), ""
        problem = "it must start with <function=NAME>"
        if function := _FUNCTION.match(text, position):
            position, name = function.end(), function[1].strip()
            schema = parameters(tools).get(name, {})
            problem = "each <parameter=NAME> must occur once and be closed, and the function too"
            arguments: dict[str, Any] = {}
            while match := _PARAMETER.match(text, position):
                key = match[1].strip()
                if key in arguments or _OVERRUN.search(match[2]):
                    break
                field = schema.get("properties", {}).get(key, {})
                arguments[key] = _typed(match[2], _types(field, schema))
                position = match.end()
            if closing := _CLOSE.match(text, position):
                call = ToolCall.read(name, arguments, text=text[opening.end() : closing.end()])
                return Found(opening.start(), closing.end(), [call])
        closing = _GIVE_UP.search(text, position)
        assert closing
        call = ToolCall(name, error=problem, text=text[opening.end() : closing.start()])
        return Found(opening.start(), closing.end(), [call])

    def write(self, call: ToolCall) -> str:
        lines = ["<tool_call>", f"<function={call.name}>"]
        for key, value in call.arguments.items():
            shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines += [f"<parameter={key}>", shown, "</parameter>"]
        return "\n".join([*lines, "</function>", "</tool_call>"])

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        return describe_schemas(tools, self.write(EXAMPLE))


def _types(field: Mapping[str, Any], schema: Mapping[str, Any]) -> set[str]:
    if "$ref" in field:
        field = schema.get("$defs", {}).get(field["$ref"].rsplit("/", 1)[-1], {})
    if options := field.get("anyOf") or field.get("oneOf"):
        return {kind for option in options for kind in _types(option, schema)}
    if kind := field.get("type"):
        return {kind} if isinstance(kind, str) else set(kind)
    if any(isinstance(value, str) for value in field.get("enum", ())):
        return {"string"}
    return set()


def _typed(text: str, types: set[str]) -> Any:
    """Convert a parameter's text to a value, guided by the types that its schema allows.

    A value that cannot be read stays text, so that the tool's own check reports it.
    """
    if "string" in types:
        return None if "null" in types and text == "null" else text
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:  # the templates write True and None as Python does
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip()) if types else text
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return text
