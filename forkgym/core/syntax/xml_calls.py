"""Tool calls in Qwen's XML, where every value is bare text and only the schema knows its type."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from forkgym.core.messages import ToolCall, ToolSchema, parameters
from forkgym.core.syntax import schemas
from forkgym.core.syntax.json_calls import EXAMPLE, describe_schemas
from forkgym.core.syntax.replies import Found, name_pattern
from forkgym.core.syntax.schemas import Schema

_OPEN = re.compile(r"<tool_call>\s*|(?=<function=)")
_USUAL_NAME = r"[^>\n]*"
# A value ends only at a closing tag that the call's next tag follows.
_VALUE = r"\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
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
        known = parameters(tools)
        function_tag = re.compile(f"<function=({name_pattern(_USUAL_NAME, known)})>")
        if function := function_tag.match(text, position):
            position = function.end()
            name = function[1] if function[1] in known else function[1].strip()
            schema = known.get(name, {})
            fields = schemas.properties(schema)
            keys = name_pattern(_USUAL_NAME, fields)
            parameter = re.compile(rf"\s*<parameter=({keys})>{_VALUE}", re.DOTALL)
            problem = "each <parameter=NAME> must occur once and be closed, and the function too"
            arguments: dict[str, Any] = {}
            while match := parameter.match(text, position):
                key = match[1] if match[1] in fields else match[1].strip()
                if key in arguments or _OVERRUN.search(match[2]):
                    break
                field = fields[key] if key in fields else _unnamed_field(schema)
                arguments[key] = _typed(match[2], field, schema)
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


def _unnamed_field(schema: Schema) -> Schema:
    """The schema of a parameter that a tool's schema does not list by name."""
    options = []
    for part in schemas.parts(schema, schema):
        options += part.get("patternProperties", {}).values()
        options.append(part.get("additionalProperties", False))
    return {"anyOf": options}


def _typed(text: str, field: Schema, root: Schema) -> Any:
    """Convert a parameter's text to a value, guided by the types that its schema allows.

    A value that cannot be read stays text, so that the tool's own check reports it.
    """
    types = schemas.types(field, root)
    if types == {"string"} or text in schemas.listed_values(field, root):
        return text
    value = _parsed(text, may_be_python=bool(types))
    if "string" not in types:
        return value
    # Text and other types are allowed. Take another only where nothing is lost, as 1.10's zero is.
    kind = schemas.type_of(value)
    if kind == "string" or kind not in types:
        return text
    return value if kind in ("array", "object", "boolean") or json.dumps(value) == text else text


def _parsed(text: str, *, may_be_python: bool) -> Any:
    """The value that a text spells in JSON or as a Python literal, or else the text itself."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:  # the templates write True and None as Python does
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip()) if may_be_python else text
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return text
