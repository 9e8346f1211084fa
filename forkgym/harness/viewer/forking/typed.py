"""A typed reply: the form in which the page offers it, and the message that the form makes."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall, ToolSchema, parameters
from forkgym.core.redaction import masked_result
from forkgym.core.sampling import Request
from forkgym.core.settings import Settings
from forkgym.core.syntax import schemas
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.unparsed import read_content, syntax_left_in
from forkgym.core.tree import Turn


class TypedArgument(Settings):
    """One argument of a call. It is text throughout, since JavaScript rounds long integers."""

    name: str
    text: str = ""
    is_json: bool = False
    """Whether `text` is JSON. Otherwise it is the value itself, so code needs no escapes."""
    is_required: bool = False
    """Whether an empty `text` is an empty string, and not an argument that is left out."""


class TypedCall(Settings):
    name: str
    arguments: tuple[TypedArgument, ...] = ()


class TypedReply(Settings):
    reasoning: str = ""
    text: str = ""
    calls: tuple[TypedCall, ...] = ()

    @classmethod
    def like(cls, reply: Message | None, tools: Sequence[ToolSchema]) -> "TypedReply":
        """The form, filled in with a stored reply. A call that was broken stays text."""
        if reply is None:
            return cls()
        schema_of = parameters(tools)
        whole = [call for call in reply.tool_calls if not call.error]
        broken = [call.text for call in reply.tool_calls if call.error]
        return cls(
            reasoning=reply.reasoning,
            text="\n".join(filter(None, [reply.content, *broken])),
            calls=tuple(_filled(call, schema_of.get(call.name, {})) for call in whole),
        )

    def message(self) -> Message:
        """The reply, without any of the user's keys. Raises `UsageError` if it cannot be read."""
        if not (self.text.strip() or self.calls):
            raise UsageError("The reply is empty. Type a text, or add a call.")
        calls = tuple(_read_call(call) for call in self.calls)
        reasoning = _without_keys(self.reasoning.strip())
        return Message("assistant", _without_keys(self.text), calls, reasoning)


def blank_calls(tools: Sequence[ToolSchema]) -> list[TypedCall]:
    """An empty call of each tool."""
    return [_filled(ToolCall(name), schema) for name, schema in parameters(tools).items()]


def _filled(call: ToolCall, schema: schemas.Schema) -> TypedCall:
    """A call's own arguments, and then an empty field for each other one of its tool."""
    arguments = []
    for name, value in call.arguments.items():
        # A browser's text box would turn a carriage return into a newline.
        is_json = not isinstance(value, str) or "\r" in value
        text = json.dumps(value, ensure_ascii=False) if is_json else value
        is_required = value == "" or name in schemas.required(schema)
        arguments.append(
            TypedArgument(name=name, text=text, is_json=is_json, is_required=is_required)
        )
    for name, field in schemas.properties(schema).items():
        if name not in call.arguments:
            is_json = schemas.types(field, schema) - {"null"} != {"string"}
            is_required = name in schemas.required(schema)
            arguments.append(TypedArgument(name=name, is_json=is_json, is_required=is_required))
    return TypedCall(name=call.name, arguments=tuple(arguments))


def _read_call(typed: TypedCall) -> ToolCall:
    arguments: dict[str, Any] = {}
    for argument in typed.arguments:
        text = _without_keys(argument.text)
        if argument.is_json and text.strip():
            try:
                arguments[argument.name] = json.loads(text, strict=False)
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"In the call of {typed.name}, {argument.name} must be JSON, such as 3, true, "
                    f'"text" or [1, 2]: {error}.'
                ) from None
        elif not argument.is_json and (text or argument.is_required):
            arguments[argument.name] = text
    call = ToolCall.read(typed.name, arguments)
    if call.error:
        raise UsageError(f"The call of {typed.name} cannot be made: {call.error}.")
    return call


def _without_keys(text: str) -> str:
    return masked_result(Message("user", text)).content


class TypedPolicy:
    """Says the reply that a request gives. It has no tokens, and so needs no model."""

    async def act(self, request: Request) -> Turn:
        reply, tools = request.reply, request.tools
        assert reply is not None
        # Calls may also be typed into the text, as a model or a player of `forkgym play` would.
        syntax = syntax_left_in(reply.content, tools)
        read = read_content(reply.content, syntax or PYTHON_CALLS, tools)
        names_tools = all(call.name in parameters(tools) for call in read.tool_calls)
        if not (syntax or names_tools):  # an answer may be code
            read = read_content(reply.content, None, tools)
        message = dataclasses.replace(
            read,
            tool_calls=(*read.tool_calls, *reply.tool_calls),
            reasoning="\n".join(filter(None, [reply.reasoning, read.reasoning])),
            text="",
        )
        return Turn(message=message)
