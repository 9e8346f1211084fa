"""A model's chat template, as a function from messages to token ids."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from forkgym.agents.rendering import chat_dicts
from forkgym.agents.rendering.dialect import dialect_of
from forkgym.agents.rendering.probes import ASK, Prober
from forkgym.agents.rendering.turn_ends import turn_ends
from forkgym.agents.settings import Chat
from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.syntax.named import SYNTAXES, syntax_named
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import CallSyntax


class Template:
    """Renders messages to ids, in which control tokens spelt out by a message stay plain text."""

    def __init__(self, tokenizer: Any, chat: Chat) -> None:
        self.tokenizer = tokenizer
        if not tokenizer.chat_template:
            raise UsageError(
                "The model has no chat template. Use an instruct model, or set chat.template."
            )
        for name in chat.template_args:
            if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
                raise UsageError(f"chat.template_args: the template never reads {name!r}.")
        self.dialect = dialect_of(Prober(tokenizer, chat.template_args))
        self.layout = self.dialect.layout
        own = self.dialect.syntax
        named = None if own and chat.syntax == own.name else syntax_named(chat.syntax)
        self.syntax: CallSyntax = named or own or PYTHON_CALLS
        self.native = self.syntax is own
        """Whether the template writes calls and results, or they are passed to it as text."""
        self.ends = turn_ends(self.dialect.prober, with_calls=self.native)
        self.refusal = ""
        """Why the model cannot be given tools, or "" if it can."""
        if self.dialect.flaw and not named:
            self.refusal = (
                f"The chat template {self.dialect.flaw}. Set chat.syntax to one of "
                f"{', '.join(SYNTAXES)} to prompt for that instead, or to a class of your own."
            )

    def writes(self, calls: Sequence[ToolCall]) -> bool:
        """Whether the template itself writes these calls of one reply."""
        is_too_many = len(calls) > 1 and not self.dialect.shows_two_calls
        return self.native and not is_too_many and not any(call.error for call in calls)

    def end_of(self, reply: Message) -> int | None:
        """The token with which the model ends this reply."""
        return self.ends.calls if reply.tool_calls else self.ends.answer

    def ids(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], *, prompt: bool = True
    ) -> list[int]:
        """Encode a conversation, followed by the opening of the next reply if `prompt` is true."""
        options = {"add_generation_prompt": prompt, "sanitize_control_tokens": True}
        wires, listed = self.wires(messages, tools)
        return list(self.dialect.prober.render(wires, listed, return_dict=False, **options))

    def wires(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[list[chat_dicts.Wire], Sequence[ToolSchema]]:
        """The messages and the tools as the template is given them."""
        if tools and self.refusal:
            raise UsageError(self.refusal)
        listed = tools if self.native and self.dialect.lists_tools else ()
        if not listed:
            messages = chat_dicts.with_tools_described(messages, tools, self.syntax)
        if not self.dialect.has_system:
            messages = [Message("user", m.content) if m.role == "system" else m for m in messages]
        if not self.dialect.takes_empty_reply:
            messages = [_not_empty(message) for message in messages]
        form = self.dialect.prober.form
        if self.native:
            return chat_dicts.for_template(self._renderable(messages), form), listed
        wires = chat_dicts.with_text_calls(messages, self.syntax)
        return chat_dicts.with_content_parts(wires) if form.content_parts else wires, listed

    def probe(self) -> list[int]:
        """The ids of a short stand-in prompt, whose content does not matter."""
        return self.ids([ASK], ())

    def _renderable(self, messages: Sequence[Message]) -> list[Message]:
        """The messages in a shape that the template neither repairs, rejects nor drops."""
        fitted: list[Message] = []
        takes_results = self.dialect.shows_lone_results
        for message in messages:
            if message.role == "assistant":
                reply = self._renderable_reply(message)
                takes_results = bool(reply.tool_calls) or self.dialect.shows_lone_results
                fitted.append(reply)
            elif message.role == "tool" and not takes_results:
                fitted.append(Message("user", message.content))
            elif self._joins_a_result(message, fitted):
                text = f"{fitted[-1].content}\n{message.content}"
                fitted[-1] = dataclasses.replace(fitted[-1], content=text)
            else:
                fitted.append(message)
        return fitted

    def _joins_a_result(self, message: Message, earlier: Sequence[Message]) -> bool:
        """Whether a message follows a tool's result, where the template would refuse it."""
        follows_a_result = bool(earlier) and earlier[-1].role == "tool" and message.role != "tool"
        return follows_a_result and not self.dialect.takes_user_after_result

    def _renderable_reply(self, reply: Message) -> Message:
        calls = reply.tool_calls
        if not self.writes(calls):
            text = chat_dicts.written(reply, self.syntax)
            return dataclasses.replace(reply, content=text, tool_calls=())
        if calls and not self.dialect.takes_remarks:
            return dataclasses.replace(reply, content="")
        return reply


def _not_empty(message: Message) -> Message:
    is_empty = message.role == "assistant" and not (message.content.strip() or message.tool_calls)
    return dataclasses.replace(message, content="[empty]") if is_empty else message
