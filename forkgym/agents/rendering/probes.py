"""Stand-in conversations, whose renderings show how a chat template writes each thing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forkgym.agents.rendering import chat_dicts
from forkgym.agents.rendering.chat_dicts import Wire, WireForm
from forkgym.core.errors import TemplateError, UsageError, describe
from forkgym.core.messages import Message, ToolCall, ToolSchema

ASK = Message("user", "probe_question")
ASK_AGAIN = Message("user", "probe_again")
REPLY = Message("assistant", "probe_reply")
THOUGHT = "probe_thought"
CALL = ToolCall("probe_tool", {"probe_key": "probe_value"}, id="probe0001")
OTHER_CALL = ToolCall("other_tool", {"probe_key": "probe_value"}, id="probe0002")
CALLING = Message("assistant", tool_calls=(CALL,))
RESULT = Message("tool", "probe_result", name=CALL.name, tool_call_id=CALL.id)
TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": CALL.name,
        "description": "probe_description",
        "parameters": {
            "type": "object",
            "properties": {"probe_key": {"type": "string", "description": "Any text."}},
            "required": ["probe_key"],
        },
    },
}


@dataclass(frozen=True)
class Prober:
    """Renders conversations with a tokenizer's chat template."""

    tokenizer: Any
    arguments: Mapping[str, Any]
    """The template's variables."""
    form: WireForm = chat_dicts.PLAIN_FORM

    def with_form(self, **changes: Any) -> "Prober":
        """The same prober, with some fields of its form changed."""
        return replace(self, form=replace(self.form, **changes))

    def render(self, wires: list[Wire], tools: Sequence[ToolSchema] = (), **how: Any) -> Any:
        """Apply the template. `how` holds further arguments of `apply_chat_template`."""
        try:
            return self.tokenizer.apply_chat_template(
                chat_dicts.encodable(wires),
                chat_dicts.encodable(tools) or None,
                **how,
                **self.arguments,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(f"The chat template failed: {describe(error)}") from error

    def text(
        self, *messages: Message, tools: Sequence[ToolSchema] = (), prompt: bool = False
    ) -> str:
        """The text of a conversation, or "" if the template refuses it."""
        wires = chat_dicts.for_template(messages, self.form)
        try:
            return str(self.render(wires, tools, tokenize=False, add_generation_prompt=prompt))
        except UsageError:
            return ""

    def after_question(self, *messages: Message, prompt: bool = False) -> str:
        """What follows the stand-in question when these messages do, or "" if they are refused."""
        text = self.text(ASK, *messages, tools=[TOOL], prompt=prompt)
        # A template that has no tools may refuse them.
        return (text or self.text(ASK, *messages, prompt=prompt)).rpartition(ASK.content)[2]


def between(text: str, before: str, after: str) -> str:
    """The text from the first `before` to the next `after`, or "" if either is missing."""
    inner, found, _ = text.partition(before)[2].partition(after)
    return inner if found else ""
