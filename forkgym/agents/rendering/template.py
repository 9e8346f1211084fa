"""A model's chat template, and what rendering a few probes shows about it."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from forkgym.agents.rendering import chat_dicts
from forkgym.agents.settings import Chat
from forkgym.core.errors import TemplateError, UsageError, describe
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.syntax.named import SYNTAXES, syntax_named
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import CallSyntax

ASK = Message("user", "probe_question")
REPLY = Message("assistant", "probe_reply")
CALL = ToolCall("probe_tool", {"probe_key": "probe_value"}, id="probe0001")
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
_UNREAD = {"tool▁calls▁begin": "DeepSeek's", "[TOOL_CALLS]": "Mistral's", "<arg_key>": "GLM's"}


class Template:
    """Renders messages to ids, in which control tokens spelt out by a message stay plain text."""

    def __init__(self, tokenizer: Any, chat: Chat) -> None:
        self.tokenizer = tokenizer
        self._arguments = chat.template_args
        if not tokenizer.chat_template:
            raise UsageError(
                "The model has no chat template. Use an instruct model, or set chat.template."
            )
        source = str(tokenizer.chat_template)
        if "<|channel|>" in source:
            raise UsageError(
                "The model replies in the Harmony syntax of gpt-oss, which forkgym cannot parse. "
                "Evaluate it through a server that can, with --backend openai."
            )
        for name in self._arguments:
            if not re.search(rf"\b{re.escape(name)}\b", source):
                raise UsageError(f"chat.template_args: the template never reads {name!r}.")

        plain = [{"role": m.role, "content": m.content} for m in (ASK, REPLY)]
        tail = self._render(plain, tokenize=False).rpartition(REPLY.content)[2]
        added = {i for i, t in tokenizer.added_tokens_decoder.items() if t.content.strip()}
        closing = [i for i in tokenizer.encode(tail, add_special_tokens=False) if i in added]
        self.end_id: int | None = closing[0] if closing else None
        """The token that closes a reply."""
        system = {"role": "system", "content": "probe_system"}
        self._has_system = system["content"] in self._try([system, *plain])
        self._lists_tools = "probe_description" in self._try(plain, [TOOL])

        self._json_arguments = CALL.name not in self._calls([CALL], json_arguments=False)
        shown = self._calls([CALL], self._json_arguments)
        self._takes_many = bool(self._calls([CALL, CALL], self._json_arguments))
        own = next((s for s in SYNTAXES.values() if self._reads(s, shown)), None)
        self.syntax: CallSyntax = syntax_named(chat.syntax) or own or PYTHON_CALLS
        self.native = self.syntax is own
        """Whether the template writes calls and results, or they are passed to it as text."""
        has_unknown_syntax = CALL.name in shown and not own
        self._unread = shown if has_unknown_syntax and chat.syntax == "auto" else ""
        """The probe call as the template writes it, if forkgym would need to parse it and can't."""

    def ids(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], *, prompt: bool = True
    ) -> list[int]:
        """Encode a conversation, followed by the opening of the next reply if `prompt` is true."""
        options = {"add_generation_prompt": prompt, "sanitize_control_tokens": True}
        wires, listed = self.wires(messages, tools)
        return list(self._render(wires, listed, return_dict=False, **options))

    def wires(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[list[chat_dicts.Wire], Sequence[ToolSchema]]:
        """The messages and the tools as the template is given them."""
        if tools and self._unread:
            whose = next((name for mark, name in _UNREAD.items() if mark in self._unread), "a")
            raise UsageError(
                f"The chat template writes tool calls in {whose} syntax, which forkgym cannot "
                f"parse: {self._unread[-200:]!r}. Set chat.syntax to one of "
                f"{', '.join(SYNTAXES)} to prompt for that instead."
            )
        listed = tools if self.native and self._lists_tools else ()
        if not listed:
            messages = chat_dicts.with_tools_described(messages, tools, self.syntax)
        if not self._has_system:
            messages = [Message("user", m.content) if m.role == "system" else m for m in messages]
        if not self.native:
            return chat_dicts.with_text_calls(messages, self.syntax), listed
        messages = [self._renderable(message) for message in messages]
        return chat_dicts.with_native_calls(messages, json_arguments=self._json_arguments), listed

    def probe(self) -> list[int]:
        """The ids of a short stand-in prompt, whose content does not matter."""
        return self.ids([ASK], ())

    def _reads(self, syntax: CallSyntax, shown: str) -> bool:
        """Whether the template's rendering of the probe call is in this syntax."""
        found = syntax.find(shown, 0, [TOOL])
        if not found or found.calls != [ToolCall(CALL.name, CALL.arguments)]:
            return False
        if syntax.name in ("hermes", "xml"):
            return True
        # A bare call must be the whole reply: inside a wrapper, such as Mistral's, it is not bare.
        plain = self._try(chat_dicts.with_text_calls([ASK, REPLY], syntax), [TOOL])
        _, _, after_question = plain.rpartition(ASK.content)
        opening, _, _ = after_question.partition(REPLY.content)
        return shown[: found.start].strip() == opening.strip()

    def _renderable(self, message: Message) -> Message:
        """Turn a reply's calls into plain text if the template would repair or reject them."""
        calls = message.tool_calls
        if any(call.error for call in calls) or (len(calls) > 1 and not self._takes_many):
            text = chat_dicts.written(message, self.syntax)
            return dataclasses.replace(message, content=text, tool_calls=())
        return message

    def _calls(self, calls: list[ToolCall], json_arguments: bool) -> str:
        """What the template writes for a reply with these calls."""
        messages = [ASK, Message("assistant", tool_calls=tuple(calls))]
        wires = chat_dicts.with_native_calls(messages, json_arguments=json_arguments)
        return self._try(wires, [TOOL]).rpartition(ASK.content)[2]

    def _try(self, wires: list[chat_dicts.Wire], tools: Sequence[ToolSchema] = ()) -> str:
        try:
            return str(self._render(wires, tools, tokenize=False))
        except UsageError:
            return ""

    def _render(
        self, wires: list[chat_dicts.Wire], tools: Sequence[ToolSchema] = (), **how: Any
    ) -> Any:
        try:
            return self.tokenizer.apply_chat_template(
                chat_dicts.encodable(wires),
                chat_dicts.encodable(tools) or None,
                **how,
                **self._arguments,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(f"The chat template failed: {describe(error)}") from error
