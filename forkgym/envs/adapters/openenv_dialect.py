"""Turn replies into the actions of a third-party OpenEnv server, and its observations into text."""

import json
from dataclasses import dataclass
from typing import Any

from forkgym.core.errors import UsageError, suggest
from forkgym.core.messages import ToolCall, ToolSchema

Frame = dict[str, Any]
ACT = "act"


@dataclass
class Dialect:
    """A translator for one server, whose actions are plain text, MCP calls, or calls of `act`."""

    schema: Frame
    """The JSON Schema of the server's actions."""
    observation_field: str | None

    def __post_init__(self) -> None:
        fields = {k: v for k, v in self.schema.get("properties", {}).items() if k != "metadata"}
        self.schema = self.schema | {"properties": fields}

    @property
    def lists_tools(self) -> bool:
        """Whether the server runs one of OpenEnv's MCP environments."""
        return set(self.schema["properties"]) <= {"type", "tool_name", "arguments"}

    @property
    def text_field(self) -> str | None:
        """The field that takes the model's whole reply, if an action needs just one text field."""
        fields = self.schema["properties"]
        needed = self.schema.get("required") or [*fields]
        if len(needed) != 1:
            return None
        field = fields.get(needed[0], {})
        is_text = field.get("type") == "string" and not field.keys() & {"enum", "const"}
        return needed[0] if is_text and not self.lists_tools else None

    def tools(self, listed: list[Frame]) -> list[ToolSchema]:
        """The tools to offer the model: none, the MCP tools in `listed`, or the one tool `act`."""
        if self.text_field:
            return []
        if not self.lists_tools:
            own = {k: v for k, v in self.schema.items() if k not in ("title", "description")}
            about = self.schema.get("description") or "Take an action."
            listed = [{"name": ACT, "description": about, "input_schema": own}]
        functions = (
            {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]}
            for t in listed
        )
        return [{"type": "function", "function": function} for function in functions]

    def action(self, call: ToolCall) -> Frame:
        if self.lists_tools:
            return {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        return call.arguments

    def text(self, answer: Frame) -> str:
        """Render an observation for the model, without the metadata, which is for the trainer."""
        seen = {k: v for k, v in answer["observation"].items() if k != "metadata"}
        if self.lists_tools and "tool_name" in seen:
            return _result_text(seen)
        if name := self.observation_field:
            if name not in seen:
                raise UsageError(f"The observation has no field {name!r}. {suggest(name, seen)}")
            seen = {name: seen[name]}
        if not seen:
            return ""
        if len(seen) == 1:
            (value,) = seen.values()
            return _as_text(value)
        return _as_text(seen)


def _result_text(seen: Frame) -> str:
    if seen.get("error"):
        return f"Error: {seen['error']['message']}"
    result = seen.get("result")
    if isinstance(result, dict) and isinstance(parts := result.get("content"), list):
        return "\n".join(part.get("text", f"[{part.get('type')}]") for part in parts)
    return _as_text(result)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
