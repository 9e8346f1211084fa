"""Tool calls in Qwen's XML, where every value is bare text and only the schema knows its type."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forkgym.core.messages import ToolCall, ToolSchema, parameters
from forkgym.core.syntax import bare_values, schemas
from forkgym.core.syntax.json_calls import EXAMPLE, describe_schemas
from forkgym.core.syntax.replies import Found, name_pattern

_OPEN = re.compile(r"<tool_call>\s*|(?=<function=)")
_USUAL_NAME = r"[^>\n]*"
# A value ends only at a closing tag that the call's next tag follows.
_VALUE = r"\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
_CLOSE = re.compile(r"\s*</function>(?:\s*</tool_call>)?")
_GIVE_UP = re.compile(r"</tool_call>|(?=<tool_call>)|\Z")
# In a value, these show that its own closing tag is missing and it has run into what follows.
_OVERRUN = re.compile(r"<parameter=[^<>\n]*>|</(?:function|parameter)>\s*</tool_call>")


@dataclass
class XmlCalls:
    """Qwen's syntax: `<function=NAME>` with `<parameter=KEY>` tags, inside `<tool_call>`."""

    null: str = "null"
    """How a null is spelt. Some of Qwen's templates write `None`."""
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
                arguments[key] = bare_values.read(match[2], key, schema, self.null)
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
            shown = bare_values.write(value, self.null)
            lines += [f"<parameter={key}>", shown, "</parameter>"]
        return "\n".join([*lines, "</function>", "</tool_call>"])

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        return describe_schemas(tools, self.write(EXAMPLE))
